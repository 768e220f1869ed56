"""Compiled runs against eager ones, and the start-up check that stands between them."""

from functools import partial

import pytest
import torch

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
def test_a_broken_compiled_block_is_caught_at_start_up(
    zoo, tmp_path, capsys, compile_with, backend
):
    compile_with(backend)
    compiled, eager = compiled_and_eager(zoo, tmp_path)
    assert capsys.readouterr().err.count(WARNING) == 1
    assert_same_run(compiled, eager)
