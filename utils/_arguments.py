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
        if not (0 < value < math.inf or (zero and value == 0)):
            raise argparse.ArgumentTypeError(f"should be {'at least' if zero else 'above'} 0")
        return value

    return positive
