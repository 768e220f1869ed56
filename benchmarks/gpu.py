"""Training speed on one GPU, offline, with random weights in the shape of Llama 3 8B."""

import argparse
import time

from benchmarks.common import LLAMA_8B, RandomRun, planned
from finetune import command
from finetune.backends.backend import GIB
from finetune.backends.detection import start_runtime


def _timed(run: RandomRun, steps: int) -> tuple[float, float]:
    """The seconds, and the last loss."""
    start = time.perf_counter()
    losses = [run.step() for _ in range(steps)]
    loss = losses[-1].item()  # waits for the device
    return time.perf_counter() - start, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seq_len", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a small card")
    parser.add_argument("--quantize", choices=("int8", "nf4"))
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    runtime = start_runtime(args.device)
    keys = {"seq_len": args.seq_len, "checkpoint": "auto", "quantize": args.quantize}
    config, plan = planned(LLAMA_8B | {"num_hidden_layers": args.layers}, keys, runtime)
    run = RandomRun(config, plan, runtime)
    warm_up, _ = _timed(run, 2)
    seconds, loss = _timed(run, args.steps)

    rate = args.steps * args.seq_len / seconds
    print(f"{rate:,.0f} tokens/s, after {warm_up:.0f} s for the first two steps; loss {loss:.2f}")
    settings = run.engine.settings
    print(
        f"{settings.attention.__name__}, compiled: {settings.compile}, "
        f"{plan.recomputed_blocks} blocks recomputed"
    )
    _, peak_bytes = runtime.memory()
    print(f"peak {peak_bytes / GIB:.1f} GiB; planned {plan.total / GIB:.1f}")
    if peak_flops := runtime.peak_flops():
        flops = plan.blueprint.flops(tokens=rate, targets=rate, pairs=rate * args.seq_len / 2)
        print(f"model FLOPs utilisation {flops / peak_flops:.0%}")


if __name__ == "__main__":
    command.run(main)
