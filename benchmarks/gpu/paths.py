"""Each fast path, started as a run would start it, against the plain path on the CPU."""

import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.common import on_each_rank, planned, report, shape, train, write_random_model
from benchmarks.gpu.fallbacks import graph_count, noting_fallbacks
from benchmarks.gpu.report import Figures
from finetune.backends.runtime import Runtime
from finetune.batching.scheduler import BatchSchedule
from finetune.engine.engine import Engine
from finetune.errors import UserError
from finetune.objectives.sft import Supervised
from finetune.training.trainer import start_engine, warm_up
from model.kernels.grouped_matmul import grouped_matmul
from tests.support import steps

_LLAMA = shape(dim=64, hidden=128, layers=2, heads=4, kv_heads=2, vocab=320, head_dim=16)
_GEMMA = _LLAMA | {
    "model_type": "gemma2",
    "attn_logit_softcapping": 2.0,
    "query_pre_attn_scalar": 16,
    "sliding_window": 40,
}
# Every expert is chosen, so that rounding can't change the routing.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_MIXTRAL = _LLAMA | _EXPERTS | {"model_type": "mixtral"}
_GPT_OSS = _LLAMA | _EXPERTS | {"model_type": "gpt_oss", "sliding_window": 40}
_RUN_TOLERANCE = 0.03


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    keys: dict[str, Any]
    ranks: int = 1
    keeps_trunks: bool = False


CASES = {
    "LoRA, heads of 128, one block recomputed": Case(_LLAMA | {"head_dim": 128}, {"checkpoint": 1}),
    "float16, DoRA, windows, a soft cap": Case(
        _GEMMA, {"dtype": "float16", "lora": {"dora": True}}
    ),
    "Every weight, heads of 256": Case(_LLAMA | {"head_dim": 256}, {"lora": {"enable": False}}),
    "int8": Case(_LLAMA, {"quantize": "int8"}),
    "nf4": Case(_LLAMA, {"quantize": "nf4"}),
    "fp8": Case(_LLAMA, {"quantize": "fp8"}),
    "Offloaded activations": Case(_LLAMA | {"num_hidden_layers": 4}, {"offload_activations": True}),
    "A trunk between passes": Case(_GEMMA, {"checkpoint": 1}, keeps_trunks=True),
    "Stacked experts": Case(_MIXTRAL, {}),
    "transformers backbone, sinks, experts": Case(_GPT_OSS, {"checkpoint": 1}),
    "FSDP": Case(_LLAMA, {"parallel": {"reshard": True}}, ranks=2, keeps_trunks=True),
    "parallel.replicate": Case(_LLAMA, {"parallel": {"replicate": 2}}, ranks=2),
    "parallel.tensor": Case(_LLAMA, {"parallel": {"tensor": 2}}, ranks=2),
    "parallel.context": Case(_LLAMA, {"parallel": {"context": 2}}, ranks=2),
    "parallel.pipeline": Case(_LLAMA, {"parallel": {"pipeline": 2}, "num_microbatches": 2}, 2),
}


def _judged(error: float, limit: float, problems: list[str]) -> Figures:
    if not error < limit:
        problems = ["It differs from the plain path.", *problems]
    return {"error": error, "limit": limit, "failure": " ".join(problems)}


def _count_waits(engine: Engine, passes: BatchSchedule) -> int | None:
    """Some are the card's own: PyTorch has grouped products only for Hopper and later."""
    if engine.runtime.device.torch_device.type != "cuda":
        return None
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("always")
        steps.train(engine, passes)
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def check_step(runtime: Runtime, case: Case) -> Figures:
    """Only rank 0 gets figures."""
    keys = {"seq_len": steps.PACK_SIZE, **case.keys}
    if not runtime.backend.compiles:
        keys["compile"] = True  # in a rehearsal
    try:
        config, plan = planned(case.model, keys, runtime)
    except UserError as refusal:
        return {"skipped": str(refusal)}
    seeds = range(plan.layout.data * config.num_microbatches)
    with noting_fallbacks(runtime) as problems:
        engine = start_engine(config, plan, runtime, case.keeps_trunks)
        steps.fill(engine)
        warm_up(engine, Supervised(), evaluates=False)
        graphs = graph_count()
        own_seeds = seeds[engine.sharding.data_rank :: plan.layout.data]
        passes = steps.packed(own_seeds, share=not plan.fixed_length)
        if case.keeps_trunks:
            passes = steps.behind_trunks(own_seeds)
        got = steps.step(engine, passes)
        waits = _count_waits(engine, passes)
    if runtime.backend.compiles and graph_count() > graphs:
        problems.append("A graph was compiled after the warm-up.")
    if runtime.rank != 0:
        return {}
    limit = steps.TOLERANCE[plan.blueprint.dtype]
    if config.quantize == "fp8" and runtime.device.traits.multiplies_fp8:
        limit = steps.FP8_TOLERANCE
    error = steps.worst_error(got, steps.plain_step(plan.blueprint, seeds))
    settings = engine.settings
    kernels = f"{settings.attention.__name__}, {'compiled' if settings.compile else 'eager'}"
    return _judged(error, limit, problems) | {"kernels": kernels, "waits": waits}


def check_grouped_products(runtime: Runtime) -> Figures:
    """With an idle expert, stretches of odd lengths, and a rank that must be padded."""
    counts = [37, 0, 1, 130]
    dtype = runtime.dtype("auto")
    place = runtime.device.torch_device
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(sum(counts), 64, generator=generator).to(dtype).requires_grad_()
    matrices = torch.randn(len(counts), 4, 64, generator=generator).to(dtype).requires_grad_()
    grad = torch.randn(sum(counts), 4, generator=generator).to(dtype)
    ends = torch.tensor(counts).cumsum(0).int()

    def results(out: torch.Tensor) -> dict[str, torch.Tensor]:
        grad_x, grad_matrices = torch.autograd.grad(out, (x, matrices), grad)
        return {"out": out.float(), "x": grad_x.float(), "matrices": grad_matrices.float()}

    got = results(grouped_matmul(x.to(place), matrices.to(place), ends.to(place)).cpu())
    pairs = zip(x.float().split(counts), matrices.float(), strict=True)
    want = results(torch.cat([rows @ matrix.T for rows, matrix in pairs]))
    return _judged(steps.worst_error(got, want), steps.TOLERANCE[dtype], [])


def check_run(runtime: Runtime) -> Figures:
    """The command itself: it loads, trains, evaluates, answers and saves."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch)
        write_random_model(scratch / "model", _LLAMA)
        keys: dict[str, Any] = {
            "model_id_or_path": f"{scratch}/model",
            "data": {"data": f"{scratch}/text.jsonl", "eval_fraction": 0.2},
            "seq_len": steps.PACK_SIZE,
            "max_steps": 4,
            "no_eval": False,
            "optim": {"lr": 1e-3},
            "sample_prompts": ["One"],
            "sample_max_tokens": 3,
        }
        got = train(scratch / "device", device=runtime.backend.name, **keys)
        want = train(scratch / "plain", device="cpu", static_shapes=True, **keys)
    errors = []
    for ours, plain in zip(got, want, strict=True):
        errors += [abs(ours[key] / plain[key] - 1) for key in ("loss", "grad_norm")]
    return _judged(torch.tensor(errors).max().item(), _RUN_TOLERANCE, [])


OTHER_CHECKS: dict[str, Callable[[Runtime], Figures]] = {
    "Grouped products": check_grouped_products,
    "A whole run": check_run,
}


def main(device: str, title: str) -> None:
    def check(runtime: Runtime) -> None:
        if title in CASES:
            figures = check_step(runtime, CASES[title])
        else:
            figures = OTHER_CHECKS[title](runtime)
        if runtime.rank == 0:
            report(**figures)

    on_each_rank(check, device)


if __name__ == "__main__":
    main(*sys.argv[1:])
