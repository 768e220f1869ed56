"""Argument types that several commands share."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)
DTYPES = ("float32", "bfloat16", "float16")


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
