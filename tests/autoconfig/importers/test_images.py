"""`init --from`, on configs that train on images."""

import json
from pathlib import Path

import pytest
import yaml

from finetune.data.column_roles import settled_sources
from finetune.data.items import read_items
from finetune.data.problems import Causes
from finetune.data.sources.source import sources_of
from tests.autoconfig.importers.originals import (
    AXOLOTL,
    FACTORY,
    OUT,
    TORCHTUNE,
    TRL,
    changed,
    convert,
    converted,
)
from tests.support import tiny, vision

LANGUAGE_ONLY = r"model.language_model.layers.[\d]+.self_attn.(q|v)_proj"
WITH_TRL = TRL | {"dataset_name": "seen.jsonl", "lora_target_modules": "all-linear"}
WITH_AXOLOTL = AXOLOTL | {
    "datasets": [{"path": "seen.jsonl", "type": "chat_template"}],
    "processor_type": "AutoProcessor",
    "skip_prepare_dataset": True,
    "sequence_len": 8,
}
WITH_FACTORY = FACTORY | {"dataset": "scans", "dataset_dir": ".", "template": "qwen3_vl_nothink"}
WITH_TORCHTUNE = TORCHTUNE | {
    "dataset": {
        "_component_": "torchtune.datasets.multimodal.vqa_dataset",
        "source": "json",
        "data_files": "questions.jsonl",
        "column_map": {"input": "asked", "output": "said", "image": "scan"},
    },
    "collate_fn": "torchtune.data.padded_collate_tiled_images_and_mask",
}
AS_A_CHAT = {
    "_component_": "torchtune.datasets.multimodal.multimodal_chat_dataset",
    "source": "json",
    "data_files": "llava.jsonl",
    "image_dir": ".",
    "image_tag": "<image>",
}


@pytest.fixture(autouse=True)
def folder_with_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    vision.noise(0).save("a.png")
    turns = [{"from": "human", "value": "<image>what"}, {"from": "gpt", "value": "dots"}]
    files = {
        "seen.jsonl": vision.record("what", "dots", "a.png"),
        "sub/seen.jsonl": vision.record("what", "dots", "a.png"),
        "scans.jsonl": {"conversations": turns, "scan": ["a.png"]},
        "llava.jsonl": {"conversations": turns, "image": "a.png"},
        "questions.jsonl": {"asked": "what", "said": "dots", "scan": "a.png"},
    }
    for name, record in files.items():
        tiny.write_jsonl(Path(name), [record] * 8)
    scans = {"formatting": "sharegpt", "columns": {"messages": "conversations", "images": "scan"}}
    Path("dataset_info.json").write_text(
        json.dumps({"scans": scans | {"file_name": "scans.jsonl"}})
    )


@pytest.mark.parametrize(
    "original, adapts_tower, processor_kwargs",
    [
        (WITH_TRL, True, {}),
        (WITH_TRL | {"lora_target_modules": LANGUAGE_ONLY}, False, {}),
        (WITH_TRL | {"lora_target_modules": ["q_proj"]}, False, {}),
        (WITH_AXOLOTL | {"processor_kwargs": {"max_pixels": 900}}, True, {"max_pixels": 900}),
        (WITH_AXOLOTL | {"freeze_mm_modules": True}, False, {}),
        (WITH_FACTORY, False, {"max_pixels": 768 * 768}),
        (
            WITH_FACTORY | {"image_max_pixels": 900, "freeze_vision_tower": False},
            True,
            {"max_pixels": 900},
        ),
        (
            WITH_FACTORY | {"template": "gemma3", "image_do_pan_and_scan": True},
            False,
            {"do_pan_and_scan": True},
        ),
        (
            changed(WITH_TORCHTUNE, "model", decoder_trainable="lora", encoder_trainable="lora"),
            True,
            {},
        ),
        (WITH_TORCHTUNE | {"dataset": AS_A_CHAT}, False, {}),
    ],
)
def test_the_images_are_read_and_their_settings_are_kept(original, adapts_tower, processor_kwargs):
    config = converted(original)
    assert (config.lora.vision, config.processor_kwargs) == (adapts_tower, processor_kwargs)
    (source,) = settled_sources(sources_of(config.data, with_eval=False))
    question, answer = next(read_items(source, Causes())).content.messages
    assert (question.content, answer.content) == ("<image>what", "dots")
    assert [image.location for image in question.images] == [str(Path("a.png").absolute())]
    assert config.seq_len > 8 and config.data.too_long != "skip"


@pytest.mark.parametrize(
    "original, key",
    [
        (WITH_TRL | {"use_peft": False}, "use_peft"),
        (WITH_TRL | {"dataset_name": "sub/seen.jsonl"}, "dataset_name"),
        (WITH_AXOLOTL | {"image_size": 512}, "image_size"),
        (WITH_AXOLOTL | {"processor_type": "VoxtralProcessor"}, "processor_type"),
        (WITH_FACTORY | {"template": "gemma3", "image_max_pixels": 900}, "image_max_pixels"),
        (WITH_FACTORY | {"freeze_multi_modal_projector": False}, "freeze_multi_modal_projector"),
        (
            WITH_FACTORY | {"finetuning_type": "full", "freeze_vision_tower": False},
            "freeze_vision_tower",
        ),
        (changed(WITH_TORCHTUNE, "model", decoder_trainable="frozen"), "model.decoder_trainable"),
        (changed(WITH_TORCHTUNE, "model", fusion_trainable="full"), "model.fusion_trainable"),
        (WITH_TORCHTUNE | {"dataset": AS_A_CHAT | {"image_tag": "<img>"}}, "dataset.image_tag"),
        (
            WITH_TORCHTUNE | {"dataset": {"_component_": "llava_instruct_dataset"}},
            "dataset.image_dir",
        ),
    ],
)
def test_what_cannot_be_followed_is_named(original, key):
    assert convert(original) == 3
    assert list(yaml.safe_load(OUT.read_text())["unsupported"]) == [key]


def test_images_in_another_folder_are_not_mistaken_for_those_beside_the_data():
    vision.noise(1).save("sub/a.png")
    assert convert(WITH_FACTORY | {"media_dir": "sub"}) == 3
    assert list(yaml.safe_load(OUT.read_text())["unsupported"]) == ["media_dir"]


def test_image_settings_have_no_effect_on_text():
    index = {"text": {"file_name": "llava.jsonl", "formatting": "sharegpt"}}
    Path("dataset_info.json").write_text(json.dumps(index))
    keys = {"dataset": "text", "image_max_pixels": 900, "freeze_vision_tower": False}
    config = converted(WITH_FACTORY | keys)
    assert (config.lora.vision, config.processor_kwargs) == (False, {})
    assert config.data.ignore_fields == ["image"]
