"""Whole training steps and runs, through a GPU's kernels."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.case import Trial
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.checks import check_step
from benchmarks.gpu.fallbacks import collecting_warnings, graph_breaks
from finetune.config.parsing import config_from
from finetune.training.loop import Stepper
from finetune.training.trainer import train
from finetune.weights.opening import open_base
from model.blueprint import Blueprint
from model.kernels.grouped_matmul import gpu_kernels, use_gpu_kernels
from model.native.backbone import NativeBackbone
from tests.emulated import steps
from tests.emulated.gpus import EmulatedRuntime
from tests.emulated.kernels import journal
from tests.support import stock, vision
from tests.support.launch import execute, metric, run, torchrun
from tests.support.steps import TOLERANCE, behind_trunks, packed, plain_step, step, worst_error

pytestmark = pytest.mark.emulated
BF16 = torch.bfloat16
FP16 = torch.float16
DORA = replace(steps.LORA, dora=True)
STEP_CASES = [name for name, case in CASES.items() if case.run is check_step and case.ranks == 1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def error_of(emulation, blueprint, gpu="H100", **settings):
    emulation.use(gpu)
    engine = steps.engine_on(EmulatedRuntime(gpu), blueprint, **settings)
    got = step(engine, behind_trunks() if engine.settings.keeps_trunks else packed())
    assert any("flex_attention_backward" in name for name, _ in journal.launches)
    assert not graph_breaks()
    assert not gpu_kernels[engine.runtime.device.torch_device].has_failed
    return worst_error(got, plain_step(blueprint))


@pytest.mark.parametrize(
    "model, dtype, lora, quantize",
    [
        ("llama", BF16, steps.LORA, "int8"),
        slow("llama", BF16, steps.LORA, None),
        slow("llama", FP16, steps.LORA, "fp8"),
        slow("llama", FP16, None, None),
        slow("gemma", FP16, DORA, "nf4"),
        slow("gemma", BF16, steps.LORA, None),
        slow("experts", BF16, steps.LORA, "nf4"),
        slow("experts", FP16, DORA, None),
        slow("experts", BF16, None, None),
    ],
)
def test_a_step_matches_the_plain_path(emulation, model, dtype, lora, quantize):
    blueprint = Blueprint(NativeBackbone(steps.MODELS[model]), dtype, lora, quantize=quantize)
    error = error_of(emulation, blueprint, recomputed_blocks=1, offload=True)
    assert error < TOLERANCE[dtype]


@pytest.mark.slow
def test_compiled_experts_on_an_a100_run_in_our_kernels(emulation):
    blueprint = Blueprint(NativeBackbone(steps.MODELS["experts"]), BF16, DORA, quantize="int8")
    assert error_of(emulation, blueprint, "A100", recomputed_blocks=1) < TOLERANCE[BF16]
    assert {"matmul", "outer"} <= dict(journal.launches).keys()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama", "gemma"])
def test_a_trunk_shared_between_micro_batches_matches_the_plain_path(emulation, model):
    blueprint = Blueprint(NativeBackbone(steps.MODELS[model]), FP16, steps.LORA)
    assert error_of(emulation, blueprint, recomputed_blocks=1, keeps_trunks=True) < TOLERANCE[FP16]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # one for each block


@pytest.mark.slow
@pytest.mark.parametrize("gpu, multiplies", [("H100", True), ("A100", False)])
def test_an_fp8_step_is_near_the_plain_path(emulation, gpu, multiplies):
    """Each FP8 matmul rounds its input to three bits of mantissa, which is an error of 3%."""
    backbone = NativeBackbone(replace(steps.LLAMA, n_layers=1))
    error = error_of(emulation, Blueprint(backbone, BF16, steps.LORA, quantize="fp8"), gpu)
    assert any("scaled_mm" in source for source in journal.sources) == multiplies
    assert error < (0.15 if multiplies else TOLERANCE[BF16])


@pytest.mark.slow
def test_a_broken_backward_formula_is_seen(emulation, monkeypatch):
    from model.layers import frozen_matmul

    right = frozen_matmul.matmul_with_update

    def forgets_the_update_in_backward(x, weight, low, b):
        if not torch.compiler.is_compiling():  # the plain path, which is the reference
            return right(x, weight, low, b)
        return x @ weight.T + low @ b.T if weight.is_contiguous() else x @ weight.T

    monkeypatch.setattr(frozen_matmul, "matmul_with_update", forgets_the_update_in_backward)
    blueprint = Blueprint(NativeBackbone(steps.LLAMA), FP16, steps.LORA)
    assert error_of(emulation, blueprint) > 10 * TOLERANCE[FP16]


@pytest.mark.parametrize(
    "kind, dtype, quantize",
    [
        ("gpt_oss", FP16, None),
        ("qwen3_vl", BF16, "int8"),
        ("qwen3_5", torch.float32, None),
        ("phi3", BF16, "nf4"),
        ("olmo3", FP16, "fp8"),
        ("gemma4", torch.float32, None),  # in float16, plain eager code is 5% off on it too
    ],
)
@pytest.mark.slow
def test_a_step_on_the_transformers_backbone_matches(emulation, zoo, kind, dtype, quantize):
    # Every expert is chosen, so that rounding can't change the routing.
    changes = {"num_experts_per_tok": 4} if kind == "gpt_oss" else {}
    base = open_base(str(stock.saved(zoo, kind, **changes)), "transformers")
    blueprint = Blueprint(base.backbone, dtype, steps.LORA, quantize=quantize)
    keeps_trunks = kind in ("qwen3_vl", "olmo3", "qwen3_5")
    error = error_of(emulation, blueprint, recomputed_blocks=1, keeps_trunks=keeps_trunks)
    assert error < TOLERANCE[dtype]


@pytest.mark.parametrize(
    "cases",
    [
        ["tensor:llama:float16:"],
        slow(["shard:experts:bfloat16:nf4", "pipeline:llama:bfloat16:int8"]),
        slow(["context:gemma:float16:", "tensor:experts:float16:fp8", "expert:experts:bfloat16:"]),
    ],
)
def test_two_ranks_match_one_on_the_plain_path(cases):
    output = execute([*torchrun(2), "-m", "tests.emulated.steps", *cases]).stdout
    results = json.loads(output.splitlines()[-1])
    for case in cases:
        error, breaks, launches = results[case]
        assert error < TOLERANCE[getattr(torch, case.split(":")[2])], case
        assert launches > 50 and not breaks, case


STEP_CASES = [name for name, case in CASES.items() if case.run is check_step and case.ranks == 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", STEP_CASES)
def test_a_gpu_passes_gpu_check(emulation, tmp_path, name):
    """So the check's limits, and those of start-up, leave room for a GPU's rounding."""
    emulation.use("H100")
    runtime = EmulatedRuntime("H100")
    use_gpu_kernels(runtime.device)
    figures = {}
    check_step(Trial(CASES[name], runtime, tmp_path, figures.update))
    assert not figures["problems"], figures
    assert figures["ran_with"].startswith("FlexAttention, compiled")


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
def test_a_run_compiles_nothing_after_it_starts(emulation, zoo, tmp_path, monkeypatch, compile):
    keys = dict(model=zoo.hf("gemma2"), batch_size=5, max_steps=6, eval_freq=3, compile=compile)
    plain = run(zoo.config(tmp_path / "plain", **keys | {"compile": False}))
    emulation.use("H100")
    stats = torch._dynamo.utils.counters["stats"]
    graphs = []
    lengths = set()
    stock_train = Stepper.train

    def observed(stepper, step):
        assert stepper.engine.settings.compile == bool(compile)
        graphs.append(stats["unique_graphs"])
        lengths.update(stepper.engine.padded_length(len(batch)) for batch in step.schedule.batches)
        return stock_train(stepper, step)

    monkeypatch.setattr(Stepper, "train", observed)
    config = zoo.config(tmp_path / "gpu", dtype="float16", **keys)
    train(config_from(config), EmulatedRuntime("H100"))
    assert len(lengths) > 1
    assert 0 < graphs[0] == stats["unique_graphs"]
    for key, kind in (("loss", "train"), ("eval_loss", "eval")):
        got = metric(tmp_path / "gpu", key, kind)
        assert got == pytest.approx(metric(plain, key, kind), rel=0.01)


@pytest.mark.slow
def test_a_compiled_run_with_two_way_images_has_the_cpus_losses(emulation, zoo, tmp_path):
    data, records = vision.write_records(tmp_path)
    keys = dict(data={"instruct_data": str(data)}, no_eval=True, checkpoint=False, max_steps=1)
    keys |= dict(model=vision.saved(zoo, "gemma3"), seq_len=256, records_per_step=len(records))
    plain = run(zoo.config(tmp_path / "plain", **keys))
    emulation.use("H100")
    with collecting_warnings() as warnings:
        config = zoo.config(tmp_path / "gpu", dtype="bfloat16", compile=True, **keys)
        train(config_from(config), EmulatedRuntime("H100"))
    assert not warnings and not graph_breaks()
    assert any("flex_attention_backward" in name for name, _ in journal.launches)
    for key, tolerance in (("loss", 0.001), ("grad_norm", 0.01)):
        assert metric(tmp_path / "gpu", key) == pytest.approx(metric(plain, key), rel=tolerance)
