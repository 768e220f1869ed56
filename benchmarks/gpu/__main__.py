"""Checks a GPU's fast paths against plain PyTorch and PEFT, and times them beside their peers.

It runs offline, on random weights. The report is written as it goes, so it may be killed at any
moment and continued. It exits 1 if a case failed or timed out.
"""

import argparse
import os
import platform
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

import torch

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import Options, run_cases
from finetune import command
from finetune.backends.cuda import require_usable_gpus
from finetune.backends.detection import gpu_count
from finetune.errors import UserError

_PACKAGES = (
    "triton",
    "transformers",
    "peft",
    "torchao",
    "torchvision",
    "flash-linear-attention",
    "flash-attn",
)
_MOST_AT_ONCE = 12  # processes on one GPU. They spend their time compiling, on the host.


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(CASES)}.")
    add = parser.add_argument
    add("cases", nargs="*", help="names, or patterns such as 'speed-*'. By default, all.")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, on tiny shapes")
    add("--report", type=Path, default=Path("runs/gpu-check.md"))
    add(
        "--continue",
        dest="continues",
        action="store_true",
        help="keep the report, and run the named cases again, or else those that have no result",
    )
    add("--timeout", type=float, help="seconds for each case, in place of its own")
    add("--layers", type=int, help="time models of this depth, for a small GPU")
    return parser.parse_args()


def _matching(patterns: list[str]) -> list[str]:
    names = []
    for pattern in patterns:
        matches = [name for name in CASES if fnmatchcase(name, pattern)]
        if not matches:
            raise UserError(f"No case is named {pattern}. Choose from {', '.join(CASES)}.")
        names += matches
    return list(dict.fromkeys(names))


def _machine(device: str) -> dict[str, str]:
    """Describes the device and the packages. The device is left for the cases to start."""
    name = "cpu, as a rehearsal: tiny shapes, with the first four cases traced and none compiled"
    if device == "cuda":
        require_usable_gpus()
        if not gpu_count():
            raise UserError("PyTorch finds no GPU. To rehearse without one, give --device cpu.")
        major, minor = torch.cuda.get_device_capability(0)
        name = f"{gpu_count()} x {torch.cuda.get_device_name(0)} (sm_{major}{minor})"
    installed = {package.name: package.version for package in distributions()}
    return {
        "device": name,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: installed.get(package, "not installed") for package in _PACKAGES},
    }


def main() -> int:
    args = _parse()
    os.environ["HF_HUB_OFFLINE"] = "1"
    names = _matching(args.cases)
    if args.report.suffix != ".md":
        raise UserError(f"--report is {args.report}. Give a file that ends in .md.")
    report = Report(args.report, _machine(args.device), CASES, args.continues)
    cases = {name: CASES[name] for name in names or report.unfinished()}
    if args.timeout:
        cases = {name: replace(case, seconds=args.timeout) for name, case in cases.items()}
    if args.device == "cpu":  # every case is forked from this process
        for module in ("peft", "finetune.weights.transformers_model"):
            import_module(module)
    at_once = min(os.cpu_count() or 1, _MOST_AT_ONCE)
    run_cases(cases, Options(args.device, at_once, args.layers), report)
    print(f"{report.summary()} The report is {args.report}")
    return 1 if report.has_failed else 0


if __name__ == "__main__":
    command.run(main)
