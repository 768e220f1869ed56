"""The plan command."""

import json
import re
import shutil

import pytest
import torch

from benchmarks.common import LLAMA_8B, planned
from finetune.backends.cpu import CpuRuntime
from finetune.backends.cuda import CUDA
from finetune.config.parsing import config_from
from finetune.planning.planner import blueprint_for
from finetune.planning.sizes import Sizes
from finetune.weights.opening import open_base
from tests.support import tiny
from tests.support.launch import config_file
from utils import plan


def test_plan_needs_only_the_config_and_its_advice_fits(zoo, tmp_path, capsys):
    sizes = dict(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "rope_theta": 5e5, **sizes})
    )
    path = str(
        config_file(
            zoo.config(
                tmp_path / "run",
                tmp_path,
                device="auto",
                seq_len=4096,
                checkpoint=False,
                lora__rank=16,
            )
        )
    )

    def planned(*arguments):
        status = plan.main([path, *arguments])
        return status, capsys.readouterr().out

    status, out = planned("--memory", "16")
    assert (
        status == 1
        and "41,943,040 trainable of 8,072,204,288" in out
        and re.search(r"frozen weights +14.96 GiB", out)
    )
    assert "checkpoint: true, quantize: nf4" in out
    assert planned("--memory", "16", "--checkpoint", "true", "--quantize", "nf4")[0] == 0
    blocks = [
        int(
            re.search(
                r"(\d+) blocks recomputed", planned("--memory", size, "--checkpoint", "auto")[1]
            )[1]
        )
        for size in ("80", "32", "16")
    ]
    assert 0 == blocks[0] < blocks[1] < blocks[2] == 32
    status, out = planned(
        "--memory", "40", "--devices", "8", "--seq_len", "131072", "--checkpoint", "true"
    )
    assert status == 1 and re.search("Recommended layout: .*parallel.(context|tensor)", out)


def test_plan_counts_the_weights_in_the_dtype_that_the_config_states(zoo, tmp_path, capsys):
    path = str(config_file(zoo.config(tmp_path / "run", tmp_path)))
    sizes = {}
    for dtype in ("bfloat16", "float32"):
        config = {"model_type": "llama", "rope_theta": 5e5, "torch_dtype": dtype}
        (tmp_path / "config.json").write_text(json.dumps(config))
        plan.main([path])
        sizes[dtype] = float(re.search(r"frozen weights +(\S+)", capsys.readouterr().out)[1])
    assert sizes["float32"] == pytest.approx(2 * sizes["bfloat16"], abs=0.02)


def test_the_files_dtype_outweighs_the_configs(zoo, tmp_path):
    model = shutil.copytree(zoo.hf(dtype=torch.float32), tmp_path / "model")
    stated = json.loads((model / "config.json").read_text()) | {"dtype": "bfloat16"}
    (model / "config.json").write_text(json.dumps(stated))
    config = config_from(zoo.config(tmp_path / "run", model))
    blueprint = blueprint_for(config, open_base(str(model)), torch.float32)
    assert Sizes.of(blueprint).frozen_embedding == tiny.VOCAB * stated["hidden_size"] * 4


@pytest.fixture
def plan_8b(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    keys = {"model_id_or_path": str(tmp_path), "data": {"data": "none.jsonl"}}
    path = str(config_file(keys | {"run_dir": str(tmp_path / "run")}))

    def planned(*arguments):
        status = plan.main([path, "--lora.rank", "16", *map(str, arguments)])
        return status, capsys.readouterr().out

    return planned


def test_a_pipeline_is_planned_for_its_first_stage_that_recomputes_nothing(plan_8b):
    def kept(recomputed):
        pipeline = "--devices", 4, "--parallel.pipeline", 4, "--num_microbatches", 4
        out = plan_8b("--memory", 80, "--seq_len", 4096, *pipeline, "--checkpoint", recomputed)[1]
        return float(re.search(r"kept activations +(\S+) GiB", out)[1])

    # The first stage has four passes in flight, and the third two.
    assert kept(16) == pytest.approx(kept(0) / 2, rel=0.05)


def test_by_default_a_large_gpu_recomputes_nothing(plan_8b):
    status, out = plan_8b("--memory", 80, "--seq_len", 4096)
    assert status == 0 and "; 0 blocks recomputed" in out


def test_the_longest_sample_fits_and_a_longer_one_does_not(plan_8b):
    found = re.search(r"about (\S+) tokens, or (\S+) with offload", plan_8b("--memory", 24)[1])
    plain, offloaded = (int(number.replace(",", "")) for number in found.groups())
    assert offloaded > 1.3 * plain
    for longest, offload in ((plain, "false"), (offloaded, "true")):
        arguments = "--memory", 24, "--offload_activations", offload, "--seq_len"
        assert plan_8b(*arguments, longest)[0] == 0
        assert plan_8b(*arguments, longest + 256)[0] == 1
    advice = plan_8b("--memory", 24, "--seq_len", offloaded)[1]
    assert "These should fit: offload_activations: true (" in advice


@pytest.mark.parametrize("gib, gathered", [(80, True), (16, False)])
def test_frozen_weights_stay_gathered_where_they_fit(gib, gathered):
    runtime = CpuRuntime()
    runtime.backend = CUDA
    runtime.world = 8
    runtime.capacity = lambda: gib * 2**30
    _, run_plan = planned(LLAMA_8B, {"seq_len": 4096}, runtime)
    assert run_plan.keep_gathered == gathered and run_plan.fits(gib * 2**30)
