"""`plan` on models of today, at their real sizes. Only their configs are needed."""

import re

import pytest
import torch
import transformers

from tests.support.launch import ROOT
from utils import plan

S, A, L = "sliding_attention", "full_attention", "linear_attention"
QWEN = dict(
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=64,
    num_attention_heads=24,
    linear_num_value_heads=48,
    layer_types=[L, L, L, A] * 16,
)
GEMMA = dict(
    hidden_size=2816,
    intermediate_size=2112,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_global_key_value_heads=2,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    enable_moe_block=True,
    num_experts=128,
    top_k_experts=8,
    moe_intermediate_size=704,
    layer_types=[S, S, S, S, S, A] * 5,
)
# Each example, with its model's class and sizes, its billions of parameters, and its devices.
EXAMPLES = {
    "qwen3.5-27b": (
        "Qwen3_5ForConditionalGeneration",
        dict(text_config=QWEN, vision_config=dict(out_hidden_size=5120)),
        27,
        ["--devices", "2", "--memory", "80"],
    ),
    "gemma-4-26b": (
        "Gemma4ForConditionalGeneration",
        dict(text_config=GEMMA, vision_config={}),
        25,
        ["--devices", "2", "--memory", "80"],
    ),
    "gpt-oss-20b": (
        "GptOssForCausalLM",
        dict(num_hidden_layers=24, num_local_experts=32),
        21,
        ["--devices", "1", "--memory", "80"],
    ),
}


@pytest.mark.parametrize(
    "example", ["qwen3.5-27b", "gpt-oss-20b", pytest.param("gemma-4-26b", marks=pytest.mark.slow)]
)
@pytest.mark.extended
def test_an_example_fits_its_devices_and_counts_as_transformers_does(tmp_path, capsys, example):
    name, sizes, billions, devices = EXAMPLES[example]
    model_class = getattr(transformers, name)
    config = model_class.config_class(**sizes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        count = model_class(config).num_parameters()
    assert round(count / 1e9) == billions

    arguments = [f"{ROOT}/example_configs/{example}.yaml", "--model_id_or_path", str(tmp_path)]
    assert plan.main([*arguments, *devices]) == 0
    said = capsys.readouterr()
    counts = re.search(r"([\d,]+) trainable of ([\d,]+)", said.out).groups()
    trainable, total = (int(number.replace(",", "")) for number in counts)
    assert total - trainable == count
    assert ("pip install flash-linear-attention" in said.err) == (example == "qwen3.5-27b")
    assert plan.main([*arguments, "--devices", "1", "--memory", "24"]) == 1
