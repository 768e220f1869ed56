"""Compiled runs against eager ones, and the start-up check that stands between them."""

import gc
from dataclasses import replace
from functools import partial
from unittest import mock

import psutil
import pytest
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.engine import compiling, self_checks
from finetune.engine.self_checks import compiles_correctly
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from finetune.weights.native import NativeModel
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention
from model.lora import LoraArgs
from tests.support.launch import assert_same_run, gradients, run_cases

WARNING = "Compiled blocks failed their check"


@pytest.fixture
def compile_with(monkeypatch):
    def use(backend):
        torch._dynamo.reset()
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))

    return use


def compiled_and_eager(zoo, tmp_path, family="llama", **keys):
    """A third step taken both ways, from the same weights. By then no adapter is zero."""
    settings = dict(model=zoo.hf(family), static_shapes=True, no_eval=True, **keys)
    start = tmp_path / "start"
    run_cases(1, [zoo.config(start, stop_after=2, **settings)])
    for on in (True, False):
        run_cases(1, [zoo.config(tmp_path / str(on), compile=on, copy_of=str(start), **settings)])
    return tmp_path / "True", tmp_path / "False"


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.quick_every(4)
def test_compiled_gradients_match_eager_ones(
    zoo, tmp_path, capsys, compile_with, backend, dtype, tolerance
):
    compile_with(backend)
    got, want = map(gradients, compiled_and_eager(zoo, tmp_path, dtype=dtype))
    assert WARNING not in capsys.readouterr().err
    assert max(grad.norm() for grad in want.values()) > 0.01
    for name in want:
        assert (got[name] - want[name]).norm() <= tolerance * want[name].norm(), name


def without_gradients(graph, _):
    """As torch 2.11 compiled our blocks: the right output, and gradients of zero."""
    return lambda *inputs: [out.detach() + 0 * out for out in graph(*inputs)]


def with_a_wrong_output(graph, _):
    return lambda *inputs: [out + 1 for out in graph(*inputs)]


def without_a_compiler(graph, _):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize("backend", [without_gradients, with_a_wrong_output, without_a_compiler])
@pytest.mark.quick_every(3)
def test_a_broken_compiled_block_is_caught_at_start_up(
    zoo, tmp_path, capsys, compile_with, backend
):
    compile_with(backend)
    compiled, eager = compiled_and_eager(zoo, tmp_path)
    assert capsys.readouterr().err.count(WARNING) == 1
    assert_same_run(compiled, eager)


def check_of(folder, dtype, **blueprint):
    backbone = NativeModel.open(str(folder)).backbone
    blueprint = Blueprint(backbone, dtype, **{"lora": LoraArgs(8, 1.5), **blueprint})
    settings = Settings(Layout(), DenseAttention, 1024, recomputed_blocks=1, compile=True)
    return CpuRuntime(), blueprint, settings


def scaling_by(factor):
    """Its products are rounded, so a factor near one moves some values by their last bit."""

    def backend(graph, _):
        def scaled(out):
            return (out.float() * factor).to(out.dtype) if out.requires_grad else out

        return lambda *inputs: [scaled(out) for out in graph(*inputs)]

    return backend


@pytest.mark.parametrize(
    "backend, is_right",
    [(scaling_by(1.003), True), (scaling_by(1.1), False), (without_gradients, False)],
    ids=["rounding", "a tenth off", "no gradients"],
)
def test_float32_tells_rounding_from_a_fault(zoo, compile_with, monkeypatch, backend, is_right):
    """The tolerance is so low that the two 16-bit results differ by more in every case."""
    compile_with(backend)
    monkeypatch.setitem(self_checks.TOLERANCE, torch.bfloat16, 1e-3)
    runtime, blueprint, settings = check_of(zoo.hf(), torch.bfloat16)
    with mock.patch.object(Blueprint, "build", autospec=True, side_effect=Blueprint.build) as build:
        assert compiles_correctly(runtime, blueprint, replace(settings, max_tokens=64)) == is_right
    if backend is without_gradients:
        return  # no rounding is as large as that, so float32 was not asked
    last = build.call_args.args[0]
    assert last.dtype == torch.float32
    assert {info.dtype for info in last.parameters.values() if not info.trains} == {torch.bfloat16}


def test_no_amount_of_rounding_excuses_halved_results(zoo, compile_with):
    """FP8 matmuls put eager blocks so far from float32 that three times as far is anywhere."""
    compile_with(scaling_by(0.5))
    runtime, blueprint, settings = check_of(zoo.hf(), torch.bfloat16, quantize="fp8")
    traits = replace(runtime.device.traits, multiplies_fp8=True)
    runtime.device = replace(runtime.device, traits=traits)
    assert self_checks.compiled_error(runtime, blueprint, replace(settings, max_tokens=64)) > 0.35


@pytest.mark.slow
def test_ranks_share_the_cores_and_no_worker_outlives_start_up(monkeypatch):
    runtime = CpuRuntime()
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads

    runtime.local_world = 4
    monkeypatch.setattr(compiling, "usable_cores", lambda: 8)
    monkeypatch.setattr(compiling, "COMPILE_THREADS_ARE_SET", False)
    others = set(psutil.Process().children(recursive=True))
    with compiling.compiling(runtime, "nothing"):
        assert get_compile_threads() == 2
        AsyncCompile.wait_pool_ready()
        workers = set(psutil.Process().children(recursive=True)) - others
    assert len(workers) > 2
    assert not psutil.wait_procs(workers, timeout=30)[1]
    assert not AsyncCompile.use_process_pool()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, dtype, blueprint",
    [
        ("gemma2", torch.bfloat16, {}),
        ("gemma3", torch.float16, {"lora": LoraArgs(8, 1.5, dropout=0.1, dora=True)}),
        ("qwen3-moe-mixed", torch.bfloat16, {"quantize": "int8"}),
        ("falcon-serial", torch.bfloat16, {"lora": None}),
    ],
)
def test_inductors_rounding_passes_the_check(zoo, compile_with, family, dtype, blueprint):
    compile_with("inductor")
    assert compiles_correctly(*check_of(zoo.hf(family), dtype, **blueprint))


@pytest.mark.parametrize("backend", ["aot_eager", without_a_compiler])
@pytest.mark.slow
def test_the_check_gives_its_memory_back(zoo, compile_with, backend):
    def parameter_bytes():
        alive = [thing for thing in gc.get_objects() if type(thing) is torch.nn.Parameter]
        return sum(p.untyped_storage().nbytes() for p in alive if not p.is_meta)

    compile_with(backend)
    arguments = check_of(zoo.hf(), torch.float32, quantize="nf4")
    gc.collect()
    before = parameter_bytes()
    assert compiles_correctly(*arguments) == (backend == "aot_eager")
    assert parameter_bytes() <= before
