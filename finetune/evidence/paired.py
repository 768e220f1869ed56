"""A model's figure on each held-out record, and the paired test between two models."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from finetune.evidence import intervals
from finetune.evidence.intervals import Estimate

LOSS = "loss"
BITS = "bits_per_byte"
MOST_GROUPS = 1000  # more records are added up in this many groups, before they are saved

_SIGNIFICANCE = 0.05
_MOST_ENUMERATED = 16  # records that differ
_Z_FOR_POWER = intervals.Z + 0.8416  # a test then finds the difference four times in five
# A rate too low to learn anything still lowers the loss of every record, by a trifle.
_REAL_SHARE_OF_A_LOSS = 0.01
_REAL_NATS = 0.005

Outcome = Literal["better", "worse", "close", "same"]


@dataclass(frozen=True)
class Measurement:
    figure: str  # LOSS, BITS or a metric's name
    eval_set: str  # a digest of the records. A measurement may cover only the first of them.
    sums: np.ndarray  # for each record, or each group of them
    sizes: np.ndarray  # the tokens, bytes or answers in each sum
    records: int
    step: int = 0
    baseline: str | None = None  # its name, if it is no step of the run
    source: str | None = None  # if it covers only one of several

    @staticmethod
    def of(
        figure: str, eval_set: str, records: np.ndarray, sums: np.ndarray, sizes: np.ndarray
    ) -> "Measurement":
        """Adds up the values that have the same number in `records`."""
        numbers, owners = np.unique(records, return_inverse=True)
        totals = [np.bincount(owners, values, len(numbers)) for values in (sums, sizes)]
        return Measurement(figure, eval_set, totals[0], totals[1], len(numbers))

    @staticmethod
    def from_row(row: dict[str, Any]) -> "Measurement":
        values: dict[str, Any] = {field.name: row[field.name] for field in fields(Measurement)}
        values |= {name: np.array(row[name], np.float64) for name in ("sums", "sizes")}
        return Measurement(**values)

    def as_row(self) -> dict[str, Any]:
        row = dict(vars(self))
        groups = np.arange(len(self.sums)) * MOST_GROUPS // max(len(self.sums), MOST_GROUPS)
        for name in ("sums", "sizes"):
            row[name] = [float(f"{value:.7g}") for value in np.bincount(groups, row[name])]
        return row

    @property
    def is_loss(self) -> bool:
        return self.figure in (LOSS, BITS)

    @property
    def value(self) -> float:
        return float(self.sums.sum() / self.sizes.sum())

    @property
    def merit(self) -> float:
        """The value, turned so that higher is better."""
        return -self.value if self.is_loss else self.value

    @property
    def is_share(self) -> bool:
        return not self.is_loss and bool(((self.sums >= 0) & (self.sums <= self.sizes)).all())

    def estimate(self) -> Estimate:
        has_values = self.sizes > 0
        sums, sizes = self.sums[has_values], self.sizes[has_values]
        if self.is_share:
            return intervals.share(sums, sizes)
        if self.is_loss and (sums >= 0).all():
            return intervals.positive_mean(sums, sizes)
        return intervals.mean(sums, sizes)

    def first(self, count: int) -> "Measurement":
        if count >= len(self.sums):
            return self
        return replace(self, sums=self.sums[:count], sizes=self.sizes[:count], records=count)


@dataclass(frozen=True)
class Comparison:
    """How `ours` stands against `theirs`. With "same", they differ too little to matter."""

    ours: Measurement
    theirs: Measurement
    outcome: Outcome
    records_needed: int | None = None  # to settle one that is close


def compare(ours: Measurement, theirs: Measurement, candidates: int = 1) -> Comparison:
    """Tests the difference over records, at 5%.

    Where `ours` was picked as the best of several `candidates`, they share that 5% (Bonferroni).
    """
    count = min(len(ours.sums), len(theirs.sums))
    ours, theirs = ours.first(count), theirs.first(count)
    # A user's metric may give None for other answers of the one than of the other.
    sizes = np.minimum(ours.sizes, theirs.sizes)
    both = sizes > 0
    means = [own.sums[both] / own.sizes[both] for own in (ours, theirs)]
    gains = (means[0] - means[1]) * sizes[both] * (-1 if ours.is_loss else 1)
    if not both.any():
        return Comparison(ours, theirs, "close")
    gain = gains.sum() / sizes.sum()
    smallest = max(_REAL_SHARE_OF_A_LOSS * theirs.value, _REAL_NATS) if ours.is_loss else 0.0
    if not gains.any() or abs(gain) < smallest:
        return Comparison(ours, theirs, "same")
    if _p_value(gains, ours.is_loss) <= _SIGNIFICANCE / candidates:
        return Comparison(ours, theirs, "better" if gain > 0 else "worse")
    return Comparison(ours, theirs, "close", _records_needed(gains, ours.records))


def _p_value(gains: np.ndarray, is_loss: bool) -> float:
    """A paired t-test. Where few scores differ, the exact test over all their possible signs."""
    differing = gains[gains != 0]
    if not is_loss and len(differing) <= _MOST_ENUMERATED:
        totals = np.zeros(1)
        for gain in differing:
            totals = np.concatenate([totals + gain, totals - gain])
        return float((np.abs(totals) >= abs(differing.sum()) * (1 - 1e-9)).mean())
    if len(gains) < 2:
        return 1.0
    error = gains.std(ddof=1) / math.sqrt(len(gains))
    return intervals.t_p_value(gains.mean() / error, len(gains) - 1) if error else 0.0


def _records_needed(gains: np.ndarray, records: int) -> int | None:
    """Returns about how many records would show a difference of the size that these have."""
    if abs(gains.sum()) < 1e-9:
        return None
    needed = records * _Z_FOR_POWER**2 * (gains**2).sum() / gains.sum() ** 2
    return int(float(f"{max(needed, 2 * records):.2g}"))
