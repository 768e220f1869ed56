"""Architectures that the code was not written for: each is exact, or refused."""

import pytest

from finetune.errors import UserError
from tests.support import vision
from tests.support.image_runs import assert_as_in_peft, image_config
from tests.support.launch import assert_never_began, run
from tests.support.stock import HEADS

pytestmark = pytest.mark.slow

LLAVA = dict(
    model="LlavaForConditionalGeneration",
    config=dict(
        text_config=dict(HEADS, model_type="llama"),
        vision_config=dict(
            vision.TOWER, model_type="clip_vision_model", image_size=8, patch_size=4
        ),
    ),
    template="qwen3_vl",
    tokens=dict(image_token="<|image_pad|>"),
    ids=dict(image_token_index="image_token"),
)
CLIP = dict(size=dict(shortest_edge=8), crop_size=dict(height=8, width=8))
PATCHES = dict(
    patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
)
GRIDS = dict(image_grid_pinpoints=[[8, 16], [16, 8], [16, 16]])
FAMILIES = {
    "llava": LLAVA
    | dict(processor=("LlavaProcessor", PATCHES), images=("CLIPImageProcessorPil", CLIP)),
    "llava_next": LLAVA
    | dict(
        model="LlavaNextForConditionalGeneration",
        config=LLAVA["config"] | GRIDS,
        processor=("LlavaNextProcessor", PATCHES),
        images=("LlavaNextImageProcessorPil", CLIP | GRIDS),
    ),
    "qwen2_5_vl": vision.QWEN
    | dict(
        model="Qwen2_5_VLForConditionalGeneration",
        config=dict(
            text_config=dict(
                HEADS, rope_parameters=dict(rope_type="default", mrope_section=[4, 2, 2])
            ),
            vision_config=dict(vision.QWEN_TOWER, window_size=16, fullatt_block_indexes=[1]),
        ),
        template="qwen3_vl",
        processor=("Qwen2_5_VLProcessor", {}),
    ),
}


@pytest.fixture(autouse=True)
def more_families(monkeypatch):
    for kind, family in FAMILIES.items():
        monkeypatch.setitem(vision.FAMILIES, kind, family)


@pytest.mark.parametrize(
    "kind, trains",
    [("llava", True), ("llava_next", False), ("qwen2_5_vl", False), ("qwen2_5_vl", True)],
)
def test_the_loss_every_gradient_and_the_exports(zoo, tmp_path, kind, trains):
    config = image_config(zoo, tmp_path / "run", kind, lora__vision=trains)
    run(config)
    assert_as_in_peft(config)


def test_a_tower_that_reads_its_wrappers_parameter_is_not_adapted(zoo, tmp_path):
    with pytest.raises(UserError, match=r"lora.vision does not work .* model\.image_newline"):
        run(image_config(zoo, tmp_path / "run", "llava_next", lora__vision=True))
    assert_never_began(tmp_path / "run")
