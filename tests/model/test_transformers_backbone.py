"""Models on the transformers backbone train as they do in PEFT, which takes each sample alone."""

import json

import pytest
from safetensors.torch import load_file

from finetune.config.parsing import config_from
from finetune.weights.opening import open_base
from model.batch import forest
from tests.support import stock
from tests.support.against_peft import RUN_SETTINGS, compare, samples_of_step
from tests.support.launch import run_cases

IN_CI = ["qwen3_5_moe", "gemma4", "gpt_oss", "nemotron_h", "deepseek_v3", "mistral3", "gpt2"]
SLOW = [
    *["qwen3_5", "qwen3_vl", "gemma4-moe", "ministral3", "phi3", "glm4_moe", "lfm2", "olmo3"],
    *["smollm3", "granite", "phi", "laguna"],
]
ALONE = ["jamba", "llama4"]
SLOW_ALONE = ["deepseek_v4"]


def trained_on_two_ranks(zoo, folder, kinds):
    configs = {}
    for kind in kinds:
        config = zoo.config(folder / kind, stock.saved(zoo, kind), no_eval=True)
        configs[kind] = config | RUN_SETTINGS
    run_cases(2, [config | {"quiet": True} for config in configs.values()])
    return {kind: config_from(config) for kind, config in configs.items()}


@pytest.fixture(scope="module")
def runs(zoo, tmp_path_factory):
    return trained_on_two_ranks(zoo, tmp_path_factory.mktemp("stock"), IN_CI + ALONE)


@pytest.fixture(scope="module")
def slow_runs(zoo, tmp_path_factory):
    return trained_on_two_ranks(zoo, tmp_path_factory.mktemp("stock"), SLOW + SLOW_ALONE)


def assert_as_in_peft(config, shares_prefixes):
    errors = compare(config, ranks=2)
    assert errors.loss < 1e-5 and errors.merged_loss < 1e-5, errors
    assert errors.gradient < 5e-4, errors
    assert errors.adapter_effect > 1e-3, errors

    backbone = open_base(config.model_id_or_path).backbone
    assert backbone.shares_prefixes == backbone.packs_samples == shares_prefixes
    assert backbone.caches == shares_prefixes
    samples = samples_of_step(2, config, ranks=2)
    assert len(forest(samples[:2], share=True)) < len(forest(samples[:2]))

    # The towers too, and each expert where the base has them apart.
    base = load_file(f"{config.model_id_or_path}/model.safetensors")
    merged = load_file(f"{config.run_dir}/merged/model.safetensors")
    assert {name: own.shape for name, own in merged.items()} == {
        name: own.shape for name, own in base.items()
    }


@pytest.mark.parametrize("kind", IN_CI + ALONE)
def test_two_ranks_train_as_peft_does(runs, kind):
    assert_as_in_peft(runs[kind], shares_prefixes=kind not in ALONE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SLOW + SLOW_ALONE)
def test_two_ranks_train_the_other_types_as_peft_does(slow_runs, kind):
    assert_as_in_peft(slow_runs[kind], shares_prefixes=kind not in SLOW_ALONE)


def adapted(config):
    with open(f"{config.run_dir}/checkpoints/checkpoint_000002/peft/adapter_config.json") as file:
        settings = json.load(file)
    return settings["target_modules"] + settings.get("target_parameters", [])


def test_by_default_every_linear_is_adapted_but_routers_and_what_peft_refuses(runs):
    qwen = {
        name.removeprefix("model.language_model.layers.") for name in adapted(runs["qwen3_5_moe"])
    }
    assert {name.removeprefix("0.") for name in qwen if name.startswith("0.")} == {
        *[f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "a", "b")],
        "linear_attn.out_proj",
        "mlp.experts.gate_up_proj",
        "mlp.experts.down_proj",
        *[f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")],
    }
    assert all(name[0].isdigit() for name in qwen)
    nemotron = adapted(runs["nemotron_h"])
    assert [name for name in nemotron if ".0." in name] == ["model.layers.0.mixer.in_proj"]
    assert "model.layers.0.feed_forward.experts.gate_up_proj" in adapted(runs["llama4"])
    assert not [
        name for name in adapted(runs["llama4"]) + adapted(runs["jamba"]) if "router" in name
    ]
