"""The verdict, the best step and a sweep's winner, from figures by record that are made up."""

import json

import numpy as np
import pytest

from finetune.checkpoint.history import EVALUATE_FOLDER, TRAINING_FILE, History
from finetune.report.comparison import RunResults, ranking
from finetune.report.verdict import verdict_of
from finetune.significance import Measurement
from tests.support import tiny

RUN = {
    "id": "a",
    "finished": True,
    "config": {"no_ckpt": False, "num_epochs": None, "optim": {"lr": 1e-3}},
    "data": {"steps": 100},
    "identity": {"evaluation data": ["the same"]},
}


def row(figure, step, values, eval_set="held out", run="a", **more):
    values = np.array(values, float)
    own = Measurement(figure, eval_set, values, np.ones(len(values)), len(values), step, **more)
    return {"run": run, **own.as_row()}


def losses(*means, noise=0.05, **more):
    rng = np.random.default_rng(0)
    return [
        row("loss", 25 * n, mean * rng.normal(1, noise, 30), **more) for n, mean in enumerate(means)
    ]


def rights(*counts, of=30, **more):
    return [row("exact_match", 25 * n, np.arange(of) < own, **more) for n, own in enumerate(counts)]


def written(folder, rows, later=()):
    (folder / EVALUATE_FOLDER).mkdir(parents=True)
    tiny.write_jsonl(folder / TRAINING_FILE, rows)
    tiny.write_jsonl(folder / EVALUATE_FOLDER / "000001.jsonl", list(later))
    by_step = {own["step"]: np.mean(own["sums"]) for own in rows if own["figure"] == "loss"}
    evaluations = [{"step": step, "eval_loss": loss} for step, loss in by_step.items()]
    tiny.write_jsonl(folder / "metrics.eval.jsonl", evaluations)
    (folder / "run.json").write_text(json.dumps(RUN))
    return folder


OVERFIT = losses(2, 1.0, 0.9, 1.0, 1.2)


@pytest.mark.parametrize(
    "rows, kind, words, command",
    [
        (losses(2, 1.5, 1.2, 1.0, 0.9), "improving", "still improving", "--max_steps 200"),
        (losses(2, 1.1, 1.0, 1.0, 1.001), "better", "Better than the base model", "evaluate"),
        (losses(2, 0.01, 0.004, 0.003, 0.005), "better", "Better than", "evaluate"),
        (OVERFIT, "overfitting", "Overfitting since step 50", "evaluate"),
        (losses(2, 1.0, 0.9, 1.0, 1.0, noise=0.4), "better", "Better than", "evaluate"),
        (losses(2, 2.3, 2.5, 2.3, 2.3), "worse", "Worse than the base model", "sweep"),
        (losses(2, 1.9, noise=0.4), "close", "held-out rows would settle it", "--data"),
        ([], "unknown", "not evaluated", "--data"),
        # The score outranks the loss, unless it never leaves zero.
        (OVERFIT + rights(0, 5, 8, 12, 13), "better", "exact match 43.3% against 0.0%", "evaluate"),
        (OVERFIT + rights(0, 0, 0, 0, 0), "overfitting", "since step 50", "evaluate"),
        (OVERFIT + rights(0, 25, 20, 15, 12), "overfitting", "since step 25", "evaluate"),
        (OVERFIT + rights(0, 1, 3, 2, 3), "close", "Its loss fell", "--data"),
        # Six records to none would do for one step, but not for the best of three.
        (OVERFIT + rights(0, 18, 12, 12, 12), "better", "Better than", "evaluate"),
        (
            rights(0, 14, 15) + rights(15, baseline="the commonest class"),
            "close",
            "Too close to call against the commonest class",
            "--data",
        ),
        (rights(0, 14, 15) + rights(28, baseline="TF-IDF"), "worse", "than TF-IDF", "--max_steps"),
    ],
)
def test_the_verdict(tmp_path, rows, kind, words, command):
    verdict = verdict_of(written(tmp_path, rows), RUN)
    assert verdict.kind == kind and words in verdict.text and command in verdict.next_steps[-1][1]


def test_only_a_source_that_is_shown_to_be_worse_is_named(tmp_path):
    rows = losses(2, 1, 1) + losses(1, 1.2, 1.3, source="old") + losses(2, 1, 1, source="new")
    rows += losses(1, 1, 1.05, noise=0.4, source="noisy")
    assert [text.split()[0] for text in verdict_of(written(tmp_path, rows), RUN).warnings] == [
        "old"
    ]


@pytest.mark.parametrize(
    "training, later, best",
    [
        (rights(0, 14, 12), [], None),
        (rights(0, 14, 12), rights(0, 90, 60, of=200, eval_set="test"), 25),
        (rights(0, 25, 12), rights(0, 60, 90, of=200, eval_set="test"), None),
        (rights(0, 25, 12), rights(0, 60, 61, of=200, eval_set="test"), 25),
        (rights(0, 12, 12), losses(2, 1, 2, eval_set="general text"), None),
        (rights(0, 14, 12), rights(0, 90, 60, of=200, eval_set="test", run="another"), None),
    ],
)
def test_what_evaluate_found_later_counts(tmp_path, training, later, best):
    evidence = History.of(written(tmp_path, training, later), "a").earlier_and_better()
    assert (evidence and evidence.ours.step) == best


def test_a_run_of_equal_steps_seldom_stands_for_an_earlier_one(tmp_path):
    rng = np.random.default_rng(0)
    earlier = 0
    for trial in range(200):
        rows = [row("exact_match", step, rng.random(60) < 0.5) for step in range(9)]
        history = History.of(written(tmp_path / str(trial), rows), "a")
        earlier += history.earlier_and_better() is not None
    assert earlier / 200 <= 1 / 15


@pytest.mark.parametrize(
    "counts, eval_set, leader, words",
    [
        ((10, 25), "held out", "1", "Best: 1. Better than 0: exact match 83.3% against 33.3%"),
        ((12, 10), "held out", "0", "0 leads. Too close to call against 1"),
        ((10, 25), "other rows", None, "None is called the best"),
    ],
)
def test_a_sweep_goes_by_the_score_and_needs_evidence(tmp_path, counts, eval_set, leader, words):
    first = losses(2, 0.5) + rights(0, counts[0])
    second = losses(2, 1.5, eval_set=eval_set) + rights(0, counts[1], eval_set=eval_set)
    runs = [
        RunResults.of(str(n), written(tmp_path / str(n), own))
        for n, own in enumerate([first, second])
    ]
    found, text = ranking(runs)
    assert (found and found.name) == leader and words in text
