"""Writes a commented config that suits a model, its data and the machine."""

import argparse
from pathlib import Path

from finetune import command
from finetune.config.flags import read_flags
from utils._arguments import number


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Config keys that you give are kept.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--model", required=True, help="a folder or a hub id")
    add("--data", required=True, metavar="SOURCE", help="a file, a folder, or several with commas")
    add("--general_data", metavar="SOURCE", help="text to mix in, against forgetting")
    add("--out", type=Path, default=Path("config.yaml"), help="a new file (default: config.yaml)")
    add("--devices", type=number(int), help="ranks (default: this machine's GPUs, or one)")
    add("--memory", type=number(float), metavar="GIB", help="of a device (default: this machine's)")
    args, overrides = parser.parse_known_args(arguments)
    flags = read_flags(overrides)

    from finetune.choosing.config_file import Task, write_config

    write_config(
        args.out, Task(args.model, args.data, args.general_data), flags, args.devices, args.memory
    )


if __name__ == "__main__":
    command.run(main)
