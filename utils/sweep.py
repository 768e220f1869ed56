"""Trains once for each combination of some keys' values, and compares the runs."""

import argparse
from pathlib import Path

from finetune import command
from finetune.config.flags import flag_texts
from finetune.config.parsing import read_keys
from finetune.config.request import grid, read_axes


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="%(prog)s CONFIG --optim.lr 1e-4,3e-4 [--key a,b ...] [--devices N|all]",
        epilog="A key with one value holds for every run. Running it again resumes.",
        allow_abbrev=False,
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("--devices", metavar="N|all", help="for each run in turn")
    args, overrides = parser.parse_known_args(arguments)
    axes = read_axes(flag_texts(overrides))
    folder, points = grid(read_keys(args.config), axes, str(args.config))

    from finetune.sweep import sweep

    return sweep(args.config, [], folder, points, args.devices).status


if __name__ == "__main__":
    command.run(main)
