"""Writes report.html for a run, finished or not."""

import argparse
from pathlib import Path

from finetune import command
from finetune.errors import log
from finetune.run.report import write_report


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    args = parser.parse_args(arguments)
    path = write_report(args.run_dir)
    log.info(f"Wrote {path}")


if __name__ == "__main__":
    command.run(main)
