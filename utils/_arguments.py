"""Argument types that several commands share."""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from finetune.config.sections import COLUMNS, READING_KEYS
from finetune.errors import UserError

Number = TypeVar("Number", int, float)
DTYPES = ("float32", "bfloat16", "float16")


def add_step(parser: argparse.ArgumentParser) -> None:
    def step(text: str) -> str | int:
        if text in ("best", "last"):
            return text
        if not text.isdecimal():
            raise argparse.ArgumentTypeError("should be best, last or a step's number")
        return int(text)

    parser.add_argument(
        "--step",
        type=step,
        metavar="best|last|N",
        help="of a run folder (default: the last, unless an earlier one is shown to be better)",
    )


class _ReadingFlag(argparse.Action):
    """Collects the flags under `reading`, as the config's dotted keys with their values."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        from finetune.config.flags import flag_value

        key = option_string.removeprefix("--")
        if key == "columns":
            pairs = [pair.partition("=")[::2] for pair in values]
            flags = [(f"data.columns.{ours}", theirs) for ours, theirs in pairs]
        else:
            flags = [(key, flag_value(key, values))]
        namespace.reading = [*namespace.reading, *flags]


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the config's keys for reading records, so that suggested flags work in every command."""
    group = parser.add_argument_group("how records are read, as with the config's keys")
    add = partial(group.add_argument, action=_ReadingFlag, dest="reading", default=[])
    add("--columns", nargs="*", metavar="FIELD=NAME", help="or --data.columns.FIELD NAME")
    for name in COLUMNS:
        add(f"--data.columns.{name}", help=argparse.SUPPRESS)
    for key in READING_KEYS:
        add(f"--data.{key}", metavar="VALUE")


class _ProcessorFlag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        from finetune.config.flags import flag_value

        key = option_string.removeprefix("--")
        value = flag_value(key, values)
        for name in reversed(key.split(".")[1:]):
            value = {name: value}
        if not isinstance(value, dict):
            raise UserError("--processor_kwargs needs a name, as in --processor_kwargs.NAME VALUE.")
        namespace.processor_kwargs = _merged(namespace.processor_kwargs, value)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}


def add_processor_flags(parser: argparse.ArgumentParser, arguments: list[str] | None) -> None:
    """Adds --processor_kwargs, and each --processor_kwargs.NAME that is among the arguments."""
    add = partial(parser.add_argument, action=_ProcessorFlag, dest="processor_kwargs", default={})
    add(
        "--processor_kwargs",
        metavar="{NAME: VALUE}",
        help="or --processor_kwargs.NAME VALUE: for a base's images. A checkpoint has its run's.",
    )
    flags = {each.partition("=")[0] for each in (sys.argv[1:] if arguments is None else arguments)}
    for flag in sorted(flags):
        if flag.startswith("--processor_kwargs."):
            add(flag, nargs="?", help=argparse.SUPPRESS)


def number(kind: Callable[[str], Number], zero: bool = False) -> Callable[[str], Number]:
    """Returns an argparse type for a finite number above 0, or with `zero` at least 0."""

    def positive(text: str) -> Number:
        value = kind(text)
        if 0 < value < math.inf:
            return value
        if not zero:
            raise argparse.ArgumentTypeError("should be above 0")
        if value != 0:
            raise argparse.ArgumentTypeError("should be at least 0")
        return value

    return positive
