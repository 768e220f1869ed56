"""`plan` on models of today, at their real sizes. Only their configs are needed."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.large_models import DEEPSEEK_V3, MIXTRAL_8X22B
from finetune.config.parsing import load_config
from finetune.planning.sizes import Sizes
from finetune.weights.config_json import read_hf_config
from model.backbone import BuildOptions
from model.blueprint import Blueprint
from model.hf import stock
from model.hf.backbone import HfBackbone
from model.hf.findings import Findings, pattern
from model.lora import LoraArgs
from model.native.backbone import NativeBackbone
from model.parameters import describe
from model.rows import Rows
from tests.support.launch import ROOT, execute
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
    "qwen3.5-27b-128k": (
        "Qwen3_5ForConditionalGeneration",
        dict(text_config=QWEN, vision_config=dict(out_hidden_size=5120)),
        27,
        ["--devices", "8", "--memory", "80"],
    ),
    "mixtral-8x22b": (
        "MixtralForCausalLM",
        MIXTRAL_8X22B,
        141,
        ["--devices", "64", "--memory", "80"],
    ),
    "deepseek-v3": (
        "DeepseekV3ForCausalLM",
        DEEPSEEK_V3,
        671,
        ["--devices", "64", "--memory", "80"],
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
    "example",
    [
        "qwen3.5-27b",
        "qwen3.5-27b-128k",
        "gpt-oss-20b",
        "deepseek-v3",
        pytest.param("mixtral-8x22b", marks=pytest.mark.slow),
        pytest.param("gemma-4-26b", marks=pytest.mark.slow),
    ],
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
    assert ("pip install flash-linear-attention" in said.err) == example.startswith("qwen3.5")
    layout = load_config(Path(arguments[0])).parallel
    if layout.expert * layout.context == 1:
        assert plan.main([*arguments, "--devices", "1", "--memory", "24"]) == 1
        return
    assert "this layout\n" in said.out and "recommended" not in said.out  # it is the best one
    assert plan.main([*arguments, *devices[:3], "16"]) == 1


@pytest.mark.parametrize(
    "settings",
    [
        dict(model_type="qwen3_moe", num_hidden_layers=5, num_experts=8, mlp_only_layers=[1]),
        dict(model_type="deepseek_v3", num_hidden_layers=6, n_routed_experts=16, n_group=4),
        dict(model_type="gemma4_text", num_hidden_layers=24, num_kv_shared_layers=12),
    ],
    ids=lambda settings: settings["model_type"],
)
def test_a_plan_counts_from_a_few_blocks_what_the_whole_network_holds(settings):
    config = transformers.AutoConfig.for_model(**settings).to_dict()
    if settings["model_type"] == "qwen3_moe":
        backbone = NativeBackbone(read_hf_config(config, Path())[1])
        with torch.device("meta"):
            network = backbone.build(torch.float32, BuildOptions())
        built = describe(network, network.blocks())
        assert list(backbone.parameters.items()) == list(built.items())
    else:
        names = stock.language_model(config, torch.float32).named_modules()
        linears = {pattern(name) for name, module in names if type(module) is torch.nn.Linear}
        backbone = HfBackbone(config, Findings(sorted(linears), read=[]))
    stored_wider = next(name for name, info in backbone.projections.items() if info.layer == 3)
    lora = LoraArgs(rank=4, scaling=1.5)
    for blueprint in (
        Blueprint(backbone, torch.float32, lora, stored_as={stored_wider: torch.float32}),
        Blueprint(backbone, torch.bfloat16, lora, Rows((range(7),)), quantize="int8"),
    ):
        sizes = Sizes.of(blueprint)
        assert len(blueprint.outline.layers) < backbone.n_layers
        infos = blueprint.parameters.values()
        for trains, blocks in ((False, sizes.frozen_blocks), (True, sizes.trained_blocks)):
            assert blocks == [
                sum(info.nbytes for info in infos if (info.layer, info.trains) == (layer, trains))
                for layer in range(backbone.n_layers)
            ]
        ends = [info for info in infos if info.layer is None and info.source not in backbone.tables]
        # The later blocks' buffers count as float32.
        assert 0 <= sizes.frozen_rest - sum(info.nbytes for info in ends) < 100
        assert blueprint.counts()[0] == sum(map(math.prod, blueprint.trainable.values()))


@pytest.mark.extended
def test_the_command_imports_no_package_that_it_has_no_use_for(tmp_path):
    transformers.GraniteConfig().save_pretrained(tmp_path)
    program = (
        "import sys; from utils import plan; plan.main(sys.argv[1:]);"
        "print({'scipy', 'torchao'} & set(sys.modules)); import scipy"
    )
    example = f"{ROOT}/example_configs/gpt-oss-20b.yaml"
    arguments = [example, "--model_id_or_path", tmp_path, "--gpu", "h100"]
    said = execute([sys.executable, "-c", program, *arguments], fresh=True)
    assert said.returncode == 0 and said.stdout.endswith("set()\n")
