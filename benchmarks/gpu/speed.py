"""Our speed, memory and profile, on random weights and full packs."""

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.profiler import profile

from benchmarks.common import RandomRun, on_each_rank, planned, report
from benchmarks.gpu.fallbacks import noting_fallbacks
from benchmarks.gpu.report import Figures
from finetune.backends.runtime import GIB, Runtime
from finetune.errors import UserError

WARM_UP_STEPS = 2
_PROFILED_KERNELS = 25


def timed(step: Callable[[], Tensor], count: int) -> tuple[float, float]:
    """The seconds, and the last loss."""
    start = time.perf_counter()
    losses = [step() for _ in range(count)]
    loss = losses[-1].item()  # waits for the device
    return time.perf_counter() - start, loss


def _profile(run: RandomRun) -> str:
    with profile() as profiler:
        run.step().item()
    side = "cpu" if run.engine.runtime.device.torch_device.type == "cpu" else "device"
    return profiler.key_averages().table(
        sort_by=f"self_{side}_time_total", row_limit=_PROFILED_KERNELS
    )


def measure(runtime: Runtime, model: dict[str, Any], keys: dict[str, Any], steps: int) -> Figures:
    start = time.perf_counter()
    try:
        config, plan = planned(model, keys, runtime)
    except UserError as refusal:
        return {"skipped": str(refusal)}
    if not plan.fits(runtime.capacity()):
        return {"planned": plan.total / GIB, "skipped": "It does not fit. Try fewer --layers."}
    with noting_fallbacks(runtime) as problems:
        run = RandomRun(config, plan, runtime)
        timed(run.step, WARM_UP_STEPS)
        start_up = time.perf_counter() - start
        seconds, loss = timed(run.step, steps)
    if not math.isfinite(loss):
        problems.append(f"The loss is {loss}.")
    rate = steps * config.seq_len / seconds
    flops = plan.blueprint.flops(tokens=rate, targets=rate, pairs=rate * config.seq_len / 2)
    peak_flops = runtime.peak_flops()
    _, peak_bytes = runtime.memory()
    return {
        "rate": rate * runtime.world,
        "utilisation": flops / peak_flops if peak_flops else None,
        "peak": peak_bytes / GIB,
        "planned": plan.total / GIB,
        "recomputed": plan.recomputed_blocks,
        "start_up": start_up,
        "profile": _profile(run),
        "failure": " ".join(problems),
    }


def main(device: str, model: str, keys: str, steps: str) -> None:
    def work(runtime: Runtime) -> None:
        figures = measure(runtime, json.loads(model), json.loads(keys), int(steps))
        if runtime.rank == 0:
            report(**figures)

    on_each_rank(work, device)


if __name__ == "__main__":
    main(*sys.argv[1:])
