"""Training speed on one GPU, offline, with random weights in the shape of Llama 3 8B."""

import argparse
import time

from benchmarks.common import GIB, LLAMA_8B, RandomRun, planned
from finetune import command
from finetune.backends.detection import start_runtime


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
    run, seconds = RandomRun(config, plan, runtime), []
    for steps in (2, args.steps):
        start = time.perf_counter()
        loss = [run.step() for _ in range(steps)][-1].item()
        seconds.append(time.perf_counter() - start)
    rate = args.steps * args.seq_len / seconds[1]
    print(
        f"{rate:,.0f} tokens/s, after {seconds[0]:.0f} s for the first two steps; loss {loss:.2f}"
    )
    print(
        f"{run.engine.mask.__name__}, compiled: {run.engine.compiled}, {plan.recomputed_blocks} blocks recomputed"
    )
    print(f"peak {runtime.memory()[1] / GIB:.1f} GiB; planned {plan.total / GIB:.1f}")
    if peak := runtime.peak_flops():
        print(
            f"model FLOPs utilisation {plan.blueprint.flops(rate, rate, rate * args.seq_len / 2) / peak:.0%}"
        )


if __name__ == "__main__":
    command.run(main)
