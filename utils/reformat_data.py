"""Rewrites a data file in the messages form, and keeps the original.

Training does not need this.
"""

import argparse
from pathlib import Path

from finetune import command
from finetune.data.reformat import reformat


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    args = parser.parse_args(arguments)
    reformat(args.file)


if __name__ == "__main__":
    command.run(main)
