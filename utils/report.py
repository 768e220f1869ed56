"""Writes report.html for a run, finished or not, or a page that compares several."""

import argparse
from pathlib import Path

from finetune import command
from finetune.errors import log
from finetune.report.comparison import report_on


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path, nargs="+")
    parser.add_argument(
        "--out", type=Path, help="default: the run's report.html, or comparison.html for several"
    )
    args = parser.parse_args(arguments)
    path = report_on(args.run_dir, args.out)
    log.info(f"Wrote {path}")


if __name__ == "__main__":
    command.run(main)
