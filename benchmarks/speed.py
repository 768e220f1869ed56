"""shardtune against TRL with PEFT: one epoch of the same work, each in its own process."""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.common import SMOLLM, python, reports, train
from finetune.backends.detection import start_runtime
from finetune.backends.runtime import Runtime
from finetune.weights.native import NativeModel
from model.kernels.matmul import matmul
from model.native.args import ModelArgs

Figures = dict[str, float]


@dataclass(frozen=True)
class StepSize:
    our_batch_size: int
    their_samples: int


# About eight conversations, or one document, on both sides.
STEP_SIZES = {
    "chat": StepSize(our_batch_size=1, their_samples=8),
    "prompted": StepSize(our_batch_size=5, their_samples=8),
    "text": StepSize(our_batch_size=1, their_samples=1),
}
_PRODUCT_ROUNDS = 8
_PRODUCTS_A_ROUND = 4


def product_rate(runtime: Runtime, args: ModelArgs) -> float:
    """FLOP/s of the model's largest product, by the faster of the two routes, at its best."""
    dtype = runtime.dtype("auto")
    x = torch.randn(2048, args.dim).to(runtime.device.place, dtype)
    weight = torch.randn(args.hidden_dim, args.dim).to(runtime.device.place, dtype)
    flops = _PRODUCTS_A_ROUND * 2 * len(x) * weight.numel()
    routes: list[Any] = [matmul, torch.nn.functional.linear]
    rates = []
    for _ in range(_PRODUCT_ROUNDS):
        for product in routes:
            start = time.perf_counter()
            results = [product(x, weight) for _ in range(_PRODUCTS_A_ROUND)]
            results[-1][0, 0].item()  # waits for the device
            del results  # so that the next round reuses their memory
            rates.append(flops / (time.perf_counter() - start))
    return max(rates)


def _ours(case: str, model: str, data: Path, run_dir: Path) -> Figures:
    workload, _, recompute = case.partition("+")
    rows = train(
        run_dir,
        model_id_or_path=model,
        data={"data": str(data)},
        batch_size=STEP_SIZES[workload].our_batch_size,
        checkpoint=bool(recompute),
        num_epochs=1,
        no_ckpt=True,
    )
    targets = sum(row["target_tokens"] for row in rows)
    return {
        "seconds": sum(row["step_seconds"] for row in rows),
        "tokens": sum(row["tokens"] for row in rows),
        "loss": sum(row["loss"] * row["target_tokens"] for row in rows) / targets,
        "peak": rows[-1]["peak_allocated_mem"],
        "flops": sum(row["flops"] for row in rows),
    }


def _theirs(case: str, model: str, data: Path, batch_sizes: list[int]) -> Figures:
    """At the fastest of the batch sizes that divide a step."""
    workload, _, recompute = case.partition("+")
    samples = STEP_SIZES[workload].their_samples
    runs = []
    for size in batch_sizes:
        if samples % size:
            continue
        settings = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": samples // size,
            "gradient_checkpointing": bool(recompute),
        }
        output = python("benchmarks.trl_side", model, data, json.dumps(settings))
        runs.append(reports(output)[-1])
    return _fastest(runs)


def _fastest(runs: list[Figures]) -> Figures:
    return min(runs, key=lambda run: run["seconds"])


def _print_case(case: str, runs_by_side: dict[str, list[Figures]], rate: float) -> None:
    ours = _fastest(runs_by_side["shardtune"])
    theirs = _fastest(runs_by_side["TRL"])
    for side, runs in runs_by_side.items():
        best = _fastest(runs)
        slowest = max(run["seconds"] for run in runs)
        print(
            f"{case:15}{side:10}{best['seconds']:7.1f} s "
            f"{ours['tokens'] / best['seconds']:7,.0f} tokens/s "
            f"{best['peak']:5.2f} GiB  loss {best['loss']:.3f}  "
            f"slowest {slowest:.1f} s"
        )
    speed_up = theirs["seconds"] / ours["seconds"]
    share = ours["flops"] / ours["seconds"] / rate
    print(f"{'':15}{speed_up:.2f} times as fast, at {share:.0%} of that rate", flush=True)


def draw(results: dict[str, dict[str, Figures]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, plots = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained", sharey=True)
    titles = {"seconds": "Seconds an epoch", "peak": "Peak GiB"}
    for plot, (key, title) in zip(plots, titles.items(), strict=True):
        for shift, side, colour in ((-0.2, "shardtune", "#2a72c8"), (0.2, "TRL", "#999999")):
            values = [sides[side][key] for sides in results.values()]
            places = [row + shift for row in range(len(values))]
            bars = plot.barh(places, values, height=0.38, label=side, color=colour)
            plot.bar_label(bars, fmt="%.3g", padding=3)
        plot.set(title=title, yticks=range(len(results)), yticklabels=list(results), xmargin=0.12)
    plots[0].invert_yaxis()
    handles, labels = plots[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    metadata = {"Date": None} if path.suffix == ".svg" else None
    figure.savefig(path, metadata=metadata)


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
    rate = product_rate(runtime, NativeModel.open(args.model).args)
    print(f"A matrix product runs at {rate / 1e9:,.0f} GFLOP/s.", flush=True)
    results = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch)
        for case in args.only:
            workload, _, _ = case.partition("+")
            data = (args.data or scratch) / f"{workload}.jsonl"
            our_runs = []
            their_runs = []
            for number in range(args.rounds):
                our_runs.append(_ours(case, args.model, data, scratch / f"{case}-{number}"))
                their_runs.append(_theirs(case, args.model, data, args.trl_batch_sizes))
            _print_case(case, {"shardtune": our_runs, "TRL": their_runs}, rate)
            results[case] = {"shardtune": _fastest(our_runs), "TRL": _fastest(their_runs)}
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main()
