"""Runs with images on two ranks, against transformers and PEFT with each sample alone."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support import vision
from tests.support.against_peft import load_stock
from tests.support.image_runs import (
    IMAGES,
    assert_as_in_peft,
    image_config,
    merged_after_step_1,
    records_file,
    records_in,
    stock_loss_of,
)
from tests.support.launch import (
    assert_same_tensors,
    facts,
    gradients,
    metric,
    run_cases,
    run_file,
)

SIX = ("qwen3_5", "qwen3_vl", "gemma3", "gemma4", "mistral3", "idefics3")
TRAINED = {"lora__vision": True}
STOCK = {"backbone": "transformers"}
TRUNKS = {"pass_size": 12}
CHECKPOINTING = {"checkpoint": True, "parallel": {"reshard": True}}
CONTEXT = {"parallel": {"context": 2}}
ONE_IMAGE = TRAINED | CHECKPOINTING | {"rows": [0, 6]}
# name: model, keys
QUICK = {
    **{f"{kind}-frozen": (kind, {}) for kind in SIX},
    **{f"{kind}-trained": (kind, TRAINED) for kind in SIX},
    "qwen3_vl-trained-trunks": ("qwen3_vl", TRAINED | TRUNKS | CHECKPOINTING),
    # The first blocks have no adapter before their keys, or none at all.
    "mlp-trunks": ("idefics3", TRAINED | TRUNKS | {"lora__targets": ["down_proj"]}),
    "one-image-attention": ("qwen3_5-deep", ONE_IMAGE | {"lora__targets": ["q_proj", "v_proj"]}),
    "gemma3-context-trunks": ("gemma3", CONTEXT | TRUNKS),
}
EXACT = QUICK | {
    **{f"{kind}-trunks": (kind, TRUNKS) for kind in SIX},
    "gemma3-transformers": ("gemma3", STOCK),
    "mistral3-transformers": ("mistral3", STOCK),
    "ministral3": ("ministral3", {}),
    "qwen3_5-trained-trunks": ("qwen3_5", TRAINED | TRUNKS),
    "gemma4-trained-trunks": ("gemma4", TRAINED | TRUNKS | CHECKPOINTING),
    "gemma3-checkpointing": ("gemma3", CHECKPOINTING),
    "mistral3-context": ("mistral3", CONTEXT),
    "replicate": ("idefics3", TRAINED | {"parallel": {"replicate": 2}}),
    "dora": ("gemma3", TRAINED | {"lora__dora": True}),
    "embeddings": ("mistral3", {"lora__train_embeddings": True}),
    "embeddings-trained": ("qwen3_vl", TRAINED | {"lora__train_embeddings": True}),
    "unshared": ("qwen3_vl", TRAINED | TRUNKS | {"share_prefixes": False}),
    "packs": ("gemma3", {"records_per_step": None, "seq_len": 256}),
    "one-image": ("qwen3_vl", ONE_IMAGE),
    "one-image-frozen": ("gemma3", {"rows": [0, 6]}),
}
ROUNDED = {
    "bfloat16": ("gemma3", {"dtype": "bfloat16"}),
    "bfloat16-trained": ("qwen3_5", TRAINED | {"dtype": "bfloat16"}),
    "bfloat16-files": ("gemma4", TRAINED | {"dtype": "bfloat16", "files": torch.bfloat16}),
}
# These compute in float32, and their exports are rounded as the base is.
NARROW_FILES = {
    "narrow-files": ("gemma3", {"files": torch.bfloat16}),
    "narrow-files-trained": ("gemma4", TRAINED | {"files": torch.bfloat16}),
}
QUANTIZED = {
    "int8": ("mistral3", {"quantize": "int8"}),
    "nf4-trained": ("qwen3_vl", TRAINED | {"quantize": "nf4"}),
}
FULL = {"lora__enable": False, "optim__lr": 3e-4}
DROPOUT = TRAINED | TRUNKS | {"lora__dropout": 0.3}
OTHERS = {
    "prompts": ("gemma3", {"data__train_on_prompts": True} | TRUNKS),
    "full": ("qwen3_vl", FULL),
    "full-native": ("gemma3", FULL),
    "dropout": ("idefics3", DROPOUT),
    "dropout-recomputed": ("idefics3", DROPOUT | {"checkpoint": True}),
}
CASES = EXACT | ROUNDED | NARROW_FILES | QUANTIZED | OTHERS


@pytest.fixture(scope="module")
def runs(zoo, tmp_path_factory, request):
    """Returns the config of each selected case, after one launch has trained them all."""
    root = tmp_path_factory.mktemp("parity")
    selected = [
        name
        for item in request.session.items
        if item.module is request.module
        for name in item.callspec.params["name"].split()
    ]

    def config(name):
        kind, keys = CASES[name]
        keys = dict(keys)
        model = vision.saved(zoo, kind, keys.pop("files", torch.float32))
        data = records_file(zoo)
        if rows := keys.pop("rows", None):
            lines = [json.dumps(records_in(data)[row]) + "\n" for row in rows]
            data = data.with_name(f"{name}.jsonl")
            data.write_text("".join(lines))
        return image_config(zoo, root / name, data=data, model=model, watch_tower=True, **keys)

    configs = {name: config(name) for name in selected}
    run_cases(2, list(configs.values()))
    return configs


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in EXACT]
)
def test_the_loss_every_gradient_and_the_exports(runs, name):
    config = runs[name]
    run_dir = config["run_dir"]
    kind, keys = CASES[name]
    assert_as_in_peft(config)

    is_native = kind in ("gemma3", "mistral3") and not keys.keys() & {"lora__vision", "backbone"}
    assert (run_file(run_dir)["identity"]["backbone"] == "native") == is_native
    moved = [key for key, each in gradients(run_dir).items() if key[0] == "2" and each.any()]
    assert any("vis" in key for key in moved) == ("lora__vision" in keys)
    inputs = metric(run_dir, "tokens")[1] - len(records_in(config["data"]["instruct_data"]))
    if name == "unshared":
        assert metric(run_dir, "computed_tokens")[1] >= inputs
    elif "rows" not in keys:
        assert metric(run_dir, "computed_tokens")[1] < 0.9 * inputs
    if name.endswith("trunks"):
        assert max(facts(run_dir, 0)["trunks"]) > 0

    by_rank = [list(map(tuple, facts(run_dir, rank)["tower"])) for rank in range(2)]
    seen = by_rank[0] + by_rank[1]
    if "lora__vision" not in keys:  # an earlier case may have filled the cache
        assert len(seen) == len({image for step, image in seen if step == 0})
    elif "rows" in keys:
        assert sorted([step for step, _ in own] for own in by_rank) == [[], [1, 2]]
    else:
        assert all(len(own) == len(set(own)) for own in by_rank)
        assert len(set(seen)) == 2 * IMAGES


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ROUNDED, *QUANTIZED, "full-native"])
def test_the_merged_export_has_the_trained_loss(runs, name):
    config = runs[name]
    first, second = metric(config["run_dir"])
    tolerance = 0.02 if name in ROUNDED else 2e-5
    assert first - second > 5 * tolerance
    with torch.no_grad():
        want = stock_loss_of(config)(merged_after_step_1(config)).item()
    assert second == pytest.approx(want, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full"])
def test_full_fine_tuning_trains_all_but_the_tower(runs, name):
    config = runs[name]
    model = load_stock(config["model_id_or_path"])
    stock_loss_of(config)(model).backward()
    want = {f"1/{key}": each.grad for key, each in model.named_parameters() if "visual" not in key}
    got = {key: each for key, each in gradients(config["run_dir"]).items() if key[0] == "1"}
    assert_same_tensors(got, want)
    towers = [each.model.visual.state_dict() for each in (merged_after_step_1(config), model)]
    assert_same_tensors(*towers, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW_FILES)
def test_files_in_bfloat16_compute_in_float32(runs, name):
    config = runs[name]
    first, second = metric(config["run_dir"])
    loss_of = stock_loss_of(config)
    with torch.no_grad():
        base, merged = load_stock(config["model_id_or_path"]), merged_after_step_1(config)
        assert first == pytest.approx(loss_of(base).item(), abs=2e-5)
        assert second == pytest.approx(loss_of(merged).item(), abs=0.01 * (first - second))


def loss_on_all_text(model, config):
    processor = vision.stock_processor(Path(config["model_id_or_path"]))
    data = Path(config["data"]["instruct_data"])
    losses = []
    for record in records_in(data):
        *messages, answer = record["messages"]
        images = [Image.open(data.parent / name) for name in record["images"]]
        inputs = vision.stock_inputs(processor, messages, images, answer)
        del inputs["labels"]
        labels = inputs["input_ids"][0, 1:]
        by_token = F.cross_entropy(model(**inputs).logits[0, :-1], labels, reduction="none")
        losses.append(by_token[labels != model.config.image_token_id])
    return torch.cat(losses).mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prompts"])
def test_training_on_prompts_leaves_out_the_images_tokens(runs, name):
    assert_as_in_peft(runs[name], partial(loss_on_all_text, config=runs[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dropout dropout-recomputed"])
def test_a_recomputed_tower_drops_the_same_inputs(runs, name):
    plain, recomputed = (runs[each] for each in name.split())
    assert_same_tensors(gradients(recomputed["run_dir"]), gradients(plain["run_dir"]))
    with torch.no_grad():
        without_dropout = stock_loss_of(plain)(merged_after_step_1(plain)).item()
    assert abs(metric(plain["run_dir"])[1] - without_dropout) > 1e-3
