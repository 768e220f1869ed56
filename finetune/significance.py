"""Confidence intervals and paired tests over held-out records, and how they are worded.

The record is the unit throughout, since the tokens and the turns of one record are correlated.
Each function takes a sum for each record, and the number of tokens or answers in that sum.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

Z = 1.959964
_PRIOR_RECORDS = 0.2  # chosen by simulations of eight to thirty records

LOSS = "loss"
BITS = "bits_per_byte"
MOST_GROUPS = 1000  # more records are added up in this many groups, before they are saved

_SIGNIFICANCE = 0.05
_MAX_ENUMERATED = 16  # records that differ
_Z_FOR_POWER = Z + 0.8416  # a test then finds the difference four times in five
# A rate too low to learn anything still lowers the loss of every record slightly.
_MIN_RELATIVE_GAIN = 0.01
_MIN_GAIN_IN_NATS = 0.005

Outcome = Literal["better", "worse", "close", "same"]

HEADINGS = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "exact_match_ignore_case": "Exact match, any case",
    "f1": "Word F1",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "valid_json": "Valid JSON",
    "tool_call_accuracy": "Tool calls",
    "tool_name_accuracy": "Tool names",
    "label_accuracy": "Likeliest label",
    "macro_f1": "Macro F1",
    "bits_per_byte": "Bits a byte",
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "chosen_log_prob": "Chosen log-probability",
    "rejected_log_prob": "Rejected log-probability",
}
_NOT_SHARES = ("loss", "bits_per_byte", "reward_margin", "chosen_log_prob", "rejected_log_prob")
_IN_A_SENTENCE = {
    "exact_match": "exact match",
    "f1": "word F1",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "tool_call_accuracy": "tool call accuracy",
    "bits_per_byte": "bits a byte",
}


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


def _standard_error(sums: np.ndarray, sizes: np.ndarray) -> float:
    if len(sums) < 2:
        return 0.0
    return jackknife_error((sums.sum() - sums) / (sizes.sum() - sizes))


def _effective_sample_size(sizes: np.ndarray) -> float:
    """Returns how many records of equal size would say as much as these (Kish)."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def mean(sums: np.ndarray, sizes: np.ndarray) -> Estimate:
    """Returns the mean of values that may have any sign, with Student's interval."""
    value = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return Estimate(value, None)
    degrees = max(int(_effective_sample_size(sizes)) - 1, 1)
    half_width = t_quantile(degrees) * _standard_error(sums, sizes)
    return Estimate(value, (value - half_width, value + half_width))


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
    count = effective_count(value, _standard_error(sums, sizes), len(sums))
    if (sums % 1 == 0).all():  # binary scores count for no more than independent ones would
        count = min(count, float(sizes.sum()))
    fewest = _effective_sample_size(sizes)  # as if each record were all right or all wrong
    # Only records with the rarer outcome show how correlated a record's answers are.
    showing = np.count_nonzero(sizes - sums if value > 0.5 else sums)
    prior = _PRIOR_RECORDS / (_PRIOR_RECORDS + showing)
    return wilson(value, 1 / ((1 - prior) / max(count, fewest) + prior / fewest))


def effective_count(value: float, error: float, records: int) -> float:
    """Returns how many independent answers would give a share this error (Korn and Graubard)."""
    if error < 1e-9:
        return 0.0
    return value * (1 - value) * (Z / (t_quantile(records - 1) * error)) ** 2


def wilson(value: float, count: float) -> Estimate:
    """Returns Wilson's score interval for a proportion of `count` independent answers."""
    centre = value + Z**2 / (2 * count)
    half_width = Z * math.sqrt(value * (1 - value) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    low = 0.0 if value == 0 else (centre - half_width) / scale
    high = 1.0 if value == 1 else (centre + half_width) / scale
    return Estimate(value, (low, high))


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
        """The value, negated for a loss so that higher is always better."""
        return -self.value if self.is_loss else self.value

    @property
    def is_share(self) -> bool:
        return not self.is_loss and bool(((self.sums >= 0) & (self.sums <= self.sizes)).all())

    def estimate(self) -> Estimate:
        has_values = self.sizes > 0
        sums, sizes = self.sums[has_values], self.sizes[has_values]
        if self.is_share:
            return share(sums, sizes)
        if self.is_loss and (sums >= 0).all():
            return positive_mean(sums, sizes)
        return mean(sums, sizes)

    def first(self, count: int) -> "Measurement":
        if count >= len(self.sums):
            return self
        return replace(self, sums=self.sums[:count], sizes=self.sizes[:count], records=count)


@dataclass(frozen=True)
class Comparison:
    """The result of a paired test. With "same", the two differ too little to matter."""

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
    if not both.any():
        return Comparison(ours, theirs, "close")
    means = [side.sums[both] / side.sizes[both] for side in (ours, theirs)]
    gains = (means[0] - means[1]) * sizes[both] * (-1 if ours.is_loss else 1)
    gain = gains.sum() / sizes.sum()
    smallest = max(_MIN_RELATIVE_GAIN * theirs.value, _MIN_GAIN_IN_NATS) if ours.is_loss else 0.0
    if not gains.any() or abs(gain) < smallest:
        return Comparison(ours, theirs, "same")
    if _p_value(gains, ours.is_loss) <= _SIGNIFICANCE / candidates:
        return Comparison(ours, theirs, "better" if gain > 0 else "worse")
    return Comparison(ours, theirs, "close", _records_needed(gains, ours.records))


def _p_value(gains: np.ndarray, is_loss: bool) -> float:
    """Returns a paired t-test's p-value, or an exact sign-flip test's if few scores differ."""
    differing = gains[gains != 0]
    if not is_loss and len(differing) <= _MAX_ENUMERATED:
        totals = np.zeros(1)
        for gain in differing:
            totals = np.concatenate([totals + gain, totals - gain])
        return float((np.abs(totals) >= abs(differing.sum()) * (1 - 1e-9)).mean())
    if len(gains) < 2:
        return 1.0
    error = gains.std(ddof=1) / math.sqrt(len(gains))
    return t_p_value(gains.mean() / error, len(gains) - 1) if error else 0.0


def _records_needed(gains: np.ndarray, records: int) -> int | None:
    """Returns about how many records would show a difference of the size that these have."""
    if abs(gains.sum()) < 1e-9:
        return None
    needed = records * _Z_FOR_POWER**2 * (gains**2).sum() / gains.sum() ** 2
    return int(float(f"{max(needed, 2 * records):.2g}"))


def in_a_sentence(figure: str) -> str:
    return _IN_A_SENTENCE.get(figure, figure)


def is_percentage(figure: str) -> bool:
    """Returns whether it is shown as a percentage. A user's metric may have any scale."""
    return figure in HEADINGS and figure not in _NOT_SHARES


def number(figure: str, value: float) -> str:
    return format(value, ".1%" if is_percentage(figure) else ".4f")


def figures_of(comparison: Comparison) -> str:
    """Returns, for example, "exact match 90.0% against 40.0%, on 30 held-out record(s)"."""
    ours, theirs = comparison.ours, comparison.theirs
    return (
        f"{in_a_sentence(ours.figure)} {number(ours.figure, ours.value)} against "
        f"{number(ours.figure, theirs.value)}, on {ours.records:,} held-out record(s)"
    )


def sentence(comparison: Comparison, opponent: str) -> str:
    figures = figures_of(comparison)
    if comparison.outcome in ("better", "worse"):
        return f"{comparison.outcome.capitalize()} than {opponent}: {figures}."
    text = f"Too close to call against {opponent}: {figures}."
    if comparison.records_needed:
        return f"{text} About {comparison.records_needed:,} held-out rows would settle it."
    return f"{text} These rows show no real difference."
