"""Checks every fast path of a GPU against the plain one, and times a Llama 3.1 8B shape.

Offline, on random weights. Writes one report, and exits 1 if a check failed or fell back.
"""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import LLAMA_8B, python, reports, shape
from benchmarks.gpu import paths
from benchmarks.gpu.report import Figures, Report
from finetune import command

_SMALL = shape(dim=128, hidden=256, layers=2, heads=4, kv_heads=2, vocab=512)
_MOST_AT_ONCE = 8  # processes on one card


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda")
    add("--ranks", type=int, help="default: as many as there are cards")
    add("--only", choices=("paths", "speed"))
    add("--report", type=Path, default=Path("runs/gpu-check.md"))
    add("--seq_len", type=int, default=4096)
    add("--layers", type=int, help="fewer than 32, for a small card")
    add("--quantize", choices=("int8", "nf4", "fp8"), help="time this alone")
    add("--steps", type=int, default=10)
    add("--small", action="store_true", help="time a tiny model, to rehearse on a CPU")
    return parser.parse_args()


def _measure(module: str, *arguments: object, ranks: int = 1) -> Figures:
    try:
        return reports(python(f"benchmarks.gpu.{module}", *arguments, ranks=ranks))[0]
    except SystemExit as crash:
        return {"failure": "It crashed.", "output": str(crash.code)}


def _check_paths(device: str, ranks: int, report: Report) -> None:
    def check(title: str) -> Figures:
        own_ranks = paths.CASES[title].ranks if title in paths.CASES else 1
        return _measure("paths", device, title, ranks=own_ranks)

    titles = [title for title, case in paths.CASES.items() if case.ranks <= ranks]
    titles += paths.OTHER_CHECKS
    # Most of the time goes to compiling, on the host.
    at_once = min(max((os.cpu_count() or 1) // 2, 1), _MOST_AT_ONCE)
    with ThreadPoolExecutor(at_once) as pool:
        for title, figures in zip(titles, pool.map(check, titles), strict=True):
            report.add_check(title, figures)


def _time_steps(args: argparse.Namespace, ranks: int, report: Report) -> None:
    model = dict(_SMALL if args.small else LLAMA_8B)
    if args.layers:
        model["num_hidden_layers"] = args.layers

    def ours(quantize: str | None, seq_len: int, ranks: int = 1) -> None:
        keys: dict[str, Any] = {"seq_len": seq_len, "quantize": quantize, "lora": {"rank": 16}}
        title = f"shardtune, {quantize or 'unquantised'}, {seq_len:,} tokens, {ranks} rank(s)"
        if quantize == "nf4":  # which is chosen for its memory
            keys["checkpoint"] = True
            title += ", checkpoint: true"
        arguments = args.device, json.dumps(model), json.dumps(keys), args.steps
        report.add_speed(title, _measure("speed", *arguments, ranks=ranks))

    ours(args.quantize, args.seq_len)
    for mode in ("eager", "compiled"):
        arguments = args.device, json.dumps(model), args.seq_len, args.steps, mode
        title = f"transformers with PEFT, {mode}, unquantised, {args.seq_len:,} tokens"
        report.add_speed(title, _measure("peer", *arguments), is_ours=False)
    if args.quantize is None:
        ours("fp8", args.seq_len)
        ours("nf4", args.seq_len // 2)
    if ranks > 1:
        ours(args.quantize, args.seq_len, ranks)


def main() -> int:
    args = _parse()
    start = time.perf_counter()
    (machine,) = reports(python("benchmarks.gpu.machine", args.device))
    ranks = args.ranks or max(machine["cards"], 1)
    report = Report(args.report, machine)
    if args.only != "speed":
        _check_paths(args.device, ranks, report)
    if args.only != "paths":
        _time_steps(args, ranks, report)
    report.finish(time.perf_counter() - start)
    return 1 if report.failures else 0


if __name__ == "__main__":
    command.run(main)
