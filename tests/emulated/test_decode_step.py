"""The decode step with Inductor's blocks and our Triton kernels, against the plain eager step."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu import fallbacks
from finetune.inference import decode_step
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.scheduler import Request
from finetune.weights.opening import open_base
from model.blueprint import Blueprint
from model.native.backbone import NativeBackbone
from tests.emulated import steps
from tests.emulated.gpus import EmulatedRuntime
from tests.emulated.kernels import journal
from tests.support import stock
from tests.support.sampling import GREEDY

pytestmark = pytest.mark.emulated
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 0.05, FP16: 0.01, FP32: 1e-4}  # of a log-probability


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def answers_of(sampler, requests):
    groups = sampler.add(requests)
    while sampler.is_busy():
        sampler.advance()
    return [row.completion for group in groups for row in group]


@pytest.mark.parametrize(
    "kind, dtype, quantize",
    [
        ("llama", BF16, None),
        slow("experts", BF16, "nf4"),
        slow("qwen3_5", FP32, None),
        slow("gpt_oss", FP16, None),
    ],
)
def test_the_compiled_step_matches_and_serves_any_rows_and_cache(
    emulation, zoo, monkeypatch, kind, dtype, quantize
):
    if kind in steps.MODELS:
        backbone = NativeBackbone(replace(steps.MODELS[kind], n_layers=1, n_kv_heads=1))
    else:  # every expert is chosen, so that rounding can't change the routing
        changes = {"num_experts_per_tok": 4} if kind == "gpt_oss" else {}
        backbone = open_base(str(stock.saved(zoo, kind, **changes)), "transformers").backbone
    emulation.use("H100")
    blueprint = Blueprint(backbone, dtype, steps.LORA, quantize=quantize)
    engine = steps.engine_on(EmulatedRuntime("H100"), blueprint, compile=False)
    few = [Request([3, 4, 5], 2)]
    many = [Request([6 + row], 2) for row in range(9)]
    plain, compiled = (Sampler(engine, GREEDY, Vocabulary(())) for _ in range(2))
    plain.step.fused = None
    with plain.opened():
        want = answers_of(plain, few + many)
    assert not fallbacks.graph_count()

    monkeypatch.setattr(decode_step, "STEPS_BEFORE_COMPILING", 1)
    with fallbacks.collecting_warnings() as warnings, compiled.opened():
        pages = compiled.scheduler.cache.pages
        got = answers_of(compiled, few)
        graphs, size = fallbacks.graph_count(), pages.size
        got += answers_of(compiled, many)
    assert not warnings and not fallbacks.graph_breaks()
    assert pages.size > size and 0 < graphs == fallbacks.graph_count()
    launched = dict(journal.launches).keys()
    assert "attend_splits" in launched and any(name.startswith("triton_") for name in launched)
    assert ("delta_step" in launched) == backbone.has_scans

    # Rounding may tip a tie between first tokens, and the second then has another context.
    alike = [pair for pair in zip(got, want, strict=True) if pair[0].tokens[0] == pair[1].tokens[0]]
    assert len(alike) >= len(want) - 2
    for ours, theirs in alike:
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=TOLERANCE[dtype])
