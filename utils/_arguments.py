"""Argument types that several commands share."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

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
        default="last",
        metavar="best|last|N",
        help="which of a run folder's checkpoints (default: last)",
    )


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        nargs="*",
        action="extend",
        default=[],
        type=lambda pair: pair.partition("=")[::2],
        metavar="FIELD=NAME",
        help="as data.columns",
    )


def number(kind: Callable[[str], Number], zero: bool = False) -> Callable[[str], Number]:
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
