"""Figures with their 95% confidence intervals.

The record is the unit throughout, since the tokens and the turns of one record are correlated.
Each function takes a sum for each record, and the number of tokens or answers in that sum.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

Z = 1.959964
_DOUBT = 0.2  # in records. Simulations of eight to thirty records chose it.


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # one record gives none


@cache
def _t_distribution(degrees: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns values of Student's t, and the two-sided p-value of each.

    The angle whose tangent is t / sqrt(degrees) has a density in proportion to cos^(degrees - 1).
    """
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 20_001)
    masses = np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1)
    tails = np.cumsum(masses[::-1])[::-1] / masses.sum()
    return math.sqrt(degrees) * np.tan(angles[:-1]), tails


def t_p_value(t: float, degrees: int) -> float:
    values, tails = _t_distribution(degrees)
    return float(np.interp(abs(t), values, tails))


def t_quantile(degrees: int) -> float:
    """Returns the t whose two-sided p-value is 0.05."""
    values, tails = _t_distribution(degrees)
    return float(np.interp(0.05, tails[::-1], values[::-1]))


def jackknife_error(without_each: np.ndarray) -> float:
    """Returns a figure's standard error, from its values with each record left out in turn."""
    return math.sqrt((len(without_each) - 1) * float(without_each.var()))


def _error(sums: np.ndarray, sizes: np.ndarray) -> float:
    if len(sums) < 2:
        return 0.0
    return jackknife_error((sums.sum() - sums) / (sizes.sum() - sizes))


def _equal_records(sizes: np.ndarray) -> float:
    """Returns how many records of equal size would say as much as these (Kish)."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def mean(sums: np.ndarray, sizes: np.ndarray) -> Estimate:
    """Returns the mean of values that may have any sign, with Student's interval."""
    value = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return Estimate(value, None)
    reach = t_quantile(max(int(_equal_records(sizes)) - 1, 1)) * _error(sums, sizes)
    return Estimate(value, (value - reach, value + reach))


def positive_mean(sums: np.ndarray, sizes: np.ndarray) -> Estimate:
    """Returns a mean loss. Losses have a long tail, so the interval is that of its logarithm."""
    value, interval = mean(sums, sizes)
    if interval is None or not value:
        return Estimate(value, interval)
    factor = math.exp(interval[1] / value - 1)
    return Estimate(value, (value / factor, value * factor))


def share(sums: np.ndarray, sizes: np.ndarray) -> Estimate:
    """Returns the mean of scores from 0 to 1, with Wilson's interval."""
    value = float(sums.sum() / sizes.sum())
    count = effective_count(value, _error(sums, sizes), len(sums))
    if (sums % 1 == 0).all():  # rights and wrongs say no more than independent ones would
        count = min(count, float(sizes.sum()))
    fewest = _equal_records(sizes)  # as if each record were all right or all wrong
    # Only records with the rarer outcome show how far a record's answers go together.
    showing = np.count_nonzero(sizes - sums if value > 0.5 else sums)
    doubt = _DOUBT / (_DOUBT + showing)
    return wilson(value, 1 / ((1 - doubt) / max(count, fewest) + doubt / fewest))


def effective_count(value: float, error: float, records: int) -> float:
    """Returns how many independent answers would give a share this error (Korn and Graubard)."""
    if error < 1e-9:
        return 0.0
    return value * (1 - value) * (Z / (t_quantile(records - 1) * error)) ** 2


def wilson(value: float, count: float) -> Estimate:
    centre = value + Z**2 / (2 * count)
    reach = Z * math.sqrt(value * (1 - value) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    low = 0.0 if value == 0 else (centre - reach) / scale
    high = 1.0 if value == 1 else (centre + reach) / scale
    return Estimate(value, (low, high))
