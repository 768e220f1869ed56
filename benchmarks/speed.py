"""shardtune against TRL with PEFT: one epoch of the same work, each in its own process."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.common import SMOLLM, python, reports, train
from finetune.backends.detection import start_runtime
from finetune.backends.runtime import Runtime
from finetune.weights.native import NativeModel
from model.args import LoraArgs
from model.blueprint import Blueprint
from model.kernels.matmul import matmul

# Our batch_size, and TRL's samples a step: about eight conversations, or one document, on both sides.
STEP_SIZES = {"chat": (1, 8), "prompted": (5, 8), "text": (1, 1)}


def product_rate(runtime: Runtime, blueprint: Blueprint) -> float:
    """FLOP/s of the model's largest product, by the faster of the two routes, at its best."""
    args, rates = blueprint.args, []
    x, weight = (
        torch.randn(n, args.dim).to(runtime.device, blueprint.dtype)
        for n in (2048, args.hidden_dim)
    )
    routes: list[Any] = [matmul, torch.nn.functional.linear]
    for product in routes * 8:
        start = time.perf_counter()
        [product(x, weight) for _ in range(4)][-1][0, 0].item()
        rates.append(4 * 2 * len(x) * weight.numel() / (time.perf_counter() - start))
    return max(rates)


def _ours(case: str, model: str, data: Path, run_dir: Path) -> dict[str, float]:
    workload, _, recompute = case.partition("+")
    settings = {
        "batch_size": STEP_SIZES[workload][0],
        "checkpoint": bool(recompute),
        "num_epochs": 1,
        "no_ckpt": True,
    }
    rows = train(run_dir, model_id_or_path=model, data={"data": str(data)}, **settings)
    keys = "step_seconds", "tokens", "target_tokens", "flops"
    seconds, tokens, targets, flops = (sum(row[key] for row in rows) for key in keys)
    loss = sum(row["loss"] * row["target_tokens"] for row in rows) / targets
    return {
        "seconds": seconds,
        "tokens": tokens,
        "loss": loss,
        "peak": rows[-1]["peak_allocated_mem"],
        "flops": flops,
    }


def _theirs(
    case: str, model: str, data: Path, batch_sizes: list[int]
) -> Iterator[dict[str, float]]:
    workload, _, recompute = case.partition("+")
    samples = STEP_SIZES[workload][1]
    for size in (size for size in batch_sizes if samples % size == 0):
        settings = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": samples // size,
        }
        settings["gradient_checkpointing"] = bool(recompute)
        yield reports(python("benchmarks.trl_side", model, data, json.dumps(settings)))[-1]


def _fastest(runs: Iterable[dict[str, float]]) -> dict[str, float]:
    return min(runs, key=lambda run: run["seconds"])


def draw(results: dict[str, dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained", sharey=True)
    for plot, (key, label) in zip(
        axes, (("seconds", "Seconds an epoch"), ("peak", "Peak GiB")), strict=True
    ):
        for shift, side, colour in ((-0.2, "shardtune", "#2a72c8"), (0.2, "TRL", "#999999")):
            values = [sides[side][key] for sides in results.values()]
            bars = plot.barh(
                [n + shift for n in range(len(values))], values, 0.38, label=side, color=colour
            )
            plot.bar_label(bars, fmt="%.3g", padding=3)
        plot.set(title=label, yticks=range(len(results)), yticklabels=list(results), xmargin=0.12)
    axes[0].invert_yaxis()
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with chat.jsonl, prompted.jsonl and text.jsonl"
    )
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--only", nargs="+", default=[*STEP_SIZES, "text+recompute"])
    parser.add_argument(
        "--trl-batch-sizes", nargs="+", type=int, default=[1], help="TRL's fastest is reported"
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=1,
        help="the sides take turns, and each one's best is reported",
    )
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    runtime = start_runtime("auto")
    rate = product_rate(
        runtime, Blueprint(NativeModel.open(args.model).args, runtime.fast_dtype(), LoraArgs(16, 2))
    )
    print(f"A matrix product runs at {rate / 1e9:,.0f} GFLOP/s.", flush=True)
    results = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch)
        for case in args.only:
            data = (args.data or scratch) / f"{case.partition('+')[0]}.jsonl"
            our_runs, their_runs = [], []
            for number in range(args.rounds):
                our_runs.append(_ours(case, args.model, data, scratch / f"{case}-{number}"))
                their_runs.append(_fastest(_theirs(case, args.model, data, args.trl_batch_sizes)))
            ours, theirs = _fastest(our_runs), _fastest(their_runs)
            results[case] = {"shardtune": ours, "TRL": theirs}
            for (side, figures), runs in zip(
                results[case].items(), (our_runs, their_runs), strict=True
            ):
                print(
                    f"{case:15}{side:10}{figures['seconds']:7.1f} s "
                    f"{ours['tokens'] / figures['seconds']:7,.0f} tokens/s "
                    f"{figures['peak']:5.2f} GiB  loss {figures['loss']:.3f}  "
                    f"slowest {max(run['seconds'] for run in runs):.1f} s"
                )
            share = ours["flops"] / ours["seconds"] / rate
            print(
                f"{'':15}{theirs['seconds'] / ours['seconds']:.2f} times as fast, at {share:.0%} of that rate",
                flush=True,
            )
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main()
