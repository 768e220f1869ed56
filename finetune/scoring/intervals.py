"""Figures with their 95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # one record gives none


def share(marks: Sequence[bool]) -> Estimate:
    """Wilson's interval, which stays honest near 0 and 1."""
    count = len(marks)
    value = sum(marks) / count
    centre = value + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(value * (1 - value) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    low = 0.0 if value == 0 else (centre - reach) / scale
    high = 1.0 if value == 1 else (centre + reach) / scale
    return Estimate(value, (low, high))


def mean(values: np.ndarray) -> Estimate:
    value = float(values.mean())
    if len(values) < 2:
        return Estimate(value, None)
    reach = _Z * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(value, (value - reach, value + reach))


def ratio(sums: np.ndarray, sizes: np.ndarray) -> Estimate:
    """Of two totals over records, by the delta method: a record's tokens are not independent."""
    count = len(sums)
    value = float(sums.sum() / sizes.sum())
    if count < 2:
        return Estimate(value, None)
    residuals = sums - value * sizes
    reach = _Z * math.sqrt((residuals**2).sum() * count / (count - 1)) / float(sizes.sum())
    return Estimate(value, (max(value - reach, 0.0), value + reach))
