"""The intervals and the paired test, against scipy and in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from finetune import significance
from finetune.evaluation.classifier import macro_f1
from finetune.significance import MOST_GROUPS, Measurement, compare

TRIALS = 2000


def measured(sums, sizes=1, figure="exact_match"):
    sums = np.array(sums, float)
    return Measurement(figure, "", sums, np.broadcast_to(sizes, len(sums)).astype(float), len(sums))


def coverage(estimate, truth, trials=TRIALS):
    bounds = np.array([estimate().interval for _ in range(trials)])
    return ((bounds[:, 0] <= truth) & (truth <= bounds[:, 1])).mean()


@pytest.mark.parametrize("degrees", [1, 2, 7, 29, 5000])
def test_students_t_is_scipys(degrees):
    assert significance.t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-5)
    assert significance.t_p_value(3.5, degrees) == pytest.approx(2 * stats.t.sf(3.5, degrees), 1e-4)


def test_the_interval_of_single_answers_is_wilsons():
    for right, count in ((81, 263), (0, 20), (14, 15)):
        theirs = stats.binomtest(right, count).proportion_ci(method="wilson")
        ours = measured([1] * right + [0] * (count - right)).estimate()
        assert ours.interval == pytest.approx(theirs, abs=1e-6)


@pytest.mark.parametrize("records", [10, 30, 100])
@pytest.mark.parametrize("truth", [0.3, 0.5, 0.9])
def test_the_interval_of_single_answers_covers_the_truth(records, truth):
    """So few outcomes are possible that each can be weighed exactly."""
    covered = 0
    for right in range(records + 1):
        low, high = measured(np.arange(records) < right).estimate().interval
        covered += stats.binom.pmf(right, records, truth) * (low <= truth <= high)
    assert 0.92 <= covered <= 0.98


@pytest.mark.parametrize("records", [10, 30, 100])
@pytest.mark.parametrize("truth", [0.3, 0.7])
@pytest.mark.parametrize("turns, likeness", [(10, 0.3), (10, 2), (10, 20), (None, 1)])
@pytest.mark.quick_every(3)
def test_a_scores_interval_covers_the_truth(records, truth, turns, likeness):
    """The lower `likeness` is, the more a record's turns are all right or all wrong together."""
    rng = np.random.default_rng(0)

    def estimate():
        sizes = np.full(records, turns) if turns else rng.integers(1, 20, records)
        ease = rng.beta(truth * likeness, (1 - truth) * likeness, records)
        return measured(rng.binomial(sizes, ease), sizes).estimate()

    assert 0.92 <= coverage(estimate, truth) <= 0.98


@pytest.mark.parametrize("records", [5, 15, 150])
def test_the_intervals_of_losses_and_fractional_scores_cover_the_truth(records):
    rng = np.random.default_rng(0)

    def loss():
        sizes = rng.integers(1, 200, records)
        return measured(sizes * rng.gamma(2, 1, records), sizes, "loss").estimate()

    assert 0.92 <= coverage(loss, 2) <= 0.98
    assert 0.92 <= coverage(lambda: measured(rng.beta(2, 3, records)).estimate(), 0.4) <= 0.98
    assert 0.92 <= coverage(lambda: measured(rng.normal(-7, 3, records)).estimate(), -7) <= 0.98


@pytest.mark.parametrize("records, classes", [(30, 3), (120, 12)])
def test_the_interval_of_macro_f1_covers_the_truth(records, classes):
    rng = np.random.default_rng(0)

    def estimate():
        wanted = rng.integers(0, classes, records)
        mistakes = rng.integers(1, classes, records) * (rng.random(records) < 0.2)
        return macro_f1(wanted.tolist(), ((wanted + mistakes) % classes).tolist())

    assert 0.92 <= coverage(estimate, 0.8, trials=600) <= 0.98


@pytest.mark.parametrize("records", [4, 15, 50, 200])
@pytest.mark.parametrize("kind", ["one answer", "ten turns", "loss"])
@pytest.mark.quick_every(3)
def test_equal_models_are_seldom_called_different(records, kind):
    rng = np.random.default_rng(0)

    def model(ease, sizes):
        if kind == "loss":
            return measured(sizes * rng.gamma(2, ease), sizes, "loss")
        return measured(rng.binomial(sizes, rng.beta(ease, 1 - ease)), sizes)

    different = 0
    for _ in range(TRIALS):
        ease = rng.uniform(0.1, 0.9, records)
        sizes = {"one answer": 1, "ten turns": 10, "loss": rng.integers(1, 200, records)}[kind]
        different += compare(model(ease, sizes), model(ease, sizes)).outcome in ("better", "worse")
    assert different / TRIALS <= 1 / 15


@pytest.mark.parametrize("won, lost", [(5, 0), (6, 0), (8, 1), (7, 1), (3, 13), (4, 12)])
def test_few_rights_and_wrongs_get_mcnemars_exact_test(won, lost):
    ours, theirs = [1] * won + [0] * lost + [1] * 20, [0] * won + [1] * lost + [1] * 20
    wanted = "better" if won > lost else "worse"
    if stats.binomtest(won, won + lost).pvalue > 0.05:
        wanted = "close"
    assert compare(measured(ours), measured(theirs)).outcome == wanted


def test_losses_get_the_paired_t_test():
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(200):
        before = rng.uniform(1, 2, 12)
        after = before + rng.normal(-0.2, 0.3, 12)
        outcome = compare(measured(after, 1, "loss"), measured(before, 1, "loss")).outcome
        assert (outcome == "better") == (stats.ttest_rel(after, before).pvalue <= 0.05)
        outcomes.add(outcome)
    assert outcomes >= {"better", "close"}


def test_a_trifle_on_every_record_is_no_real_difference():
    before = np.linspace(5, 8, 500)
    assert (
        compare(measured(before - 1e-4, 1, "loss"), measured(before, 1, "loss")).outcome == "same"
    )


def test_the_rows_that_are_said_to_be_needed_settle_it_about_four_times_in_five():
    def drawn(count):
        change = rng.choice([1, -1, 0], count, p=[0.15, 0.05, 0.8])
        return measured(change > 0), measured(change < 0)

    rng = np.random.default_rng(0)
    close = compare(measured([1] * 3 + [0] * 17), measured([0] * 19 + [1]))
    assert close.outcome == "close"
    settled = [compare(*drawn(close.records_needed)).outcome == "better" for _ in range(500)]
    assert 0.7 <= np.mean(settled) <= 0.9


def test_many_records_are_saved_in_groups_with_the_same_value():
    whole = measured(np.random.default_rng(0).random(5432) < 0.3)
    saved = Measurement.from_row(whole.as_row())
    assert len(saved.sums) == MOST_GROUPS and (saved.value, saved.records) == (whole.value, 5432)
