"""The verdict, the report and the ranking of GRPO runs, from figures that are made up."""

import html
import json
from pathlib import Path

import numpy as np
import pytest

from finetune.checkpoint.history import FILES, as_shown
from finetune.report.comparison import RunResults, ranking, report_on
from finetune.report.rollouts import answers_section
from finetune.report.run_report import write_report
from finetune.report.verdict import summarise, verdict_of
from finetune.significance import Measurement
from tests.support import tiny

MARKUP = "<script>alert(1)</script>"


def rollout(reward, answer, step=10, held_out=True):
    facts = {"answer_tokens": 5, "cut_off": False, "extras": {MARKUP: MARKUP}}
    scores = {"reward": reward, "rewards": {"a": reward, MARKUP: None}}
    return {"step": step, "held_out": held_out, "prompt": MARKUP, "answer": answer} | facts | scores


def made_up(folder, rights, flat=0.5, cut_off=0.0, metric=(), log_freq=1, **objective):
    """Writes a run that has so many of 30 held-out prompts right, at every tenth step."""
    folder.mkdir(exist_ok=True)
    steps = 10 * (len(rights) - 1)
    objective = {"rewards": ["exact_match"], "temperature": 1, "max_tokens": 64} | objective
    record = {
        "id": "a",
        "finished": True,
        "model": "model",
        "trainable": 1,
        "total": 2,
        "config": {
            "no_ckpt": False,
            "num_epochs": None,
            "optim": {"lr": 1e-4},
            "objective": {"kind": "grpo", "tools": [], "environment": None, **objective},
        },
        "data": {"steps": steps, "sources": [], "warnings": []},
        "identity": {"evaluation data": ["the same"], "objective": "grpo"}
        | {f"objective.{key}": value for key, value in objective.items()},
    }
    rows = {"train": [], "eval": [], "records": [], "rollouts": [rollout(1, MARKUP)]}
    answers = {"answer_tokens": 20, "cut_off_share": cut_off, "tool_calls": 1}
    for step in range(log_freq, steps + 1, log_freq):
        reward = None if step in (1, steps) else step / 100
        rows["train"].append(
            {"step": step, "loss": 1e-9, "tokens": 9, "computed_tokens": 5, "reward": reward}
            | {"rewards/a": reward, f"rewards/{MARKUP}": -1, "flat_group_share": flat}
            | {"kl": 0.1, "sampler_gap": 1e-5, **answers}
        )
    for number, count in enumerate(rights):
        value = count / 30
        rows["eval"].append(
            {"step": 10 * number, "eval_loss": -value, "eval_reward": value}
            | {"metric": "reward", "score": value}
            | {f"eval_{name}": figure for name, figure in answers.items()}
        )
    for figure, counts in (("reward", rights), ("f1", metric)):
        for number, count in enumerate(counts):
            values = (np.arange(30) < count).astype(float)
            measurement = Measurement(figure, "held out", values, np.ones(30), 30, 10 * number)
            rows["records"].append({"run": "a", **measurement.as_row()})
    for kind in rows:
        tiny.write_jsonl(folder / FILES[kind], rows[kind])
    (folder / "run.json").write_text(json.dumps(record))
    return folder, record


@pytest.mark.parametrize(
    "rights, keys, kind, words, command",
    [
        ((3, 20, 20), {}, "better", "reward 0.6667 against 0.1000", "evaluate"),
        ((3, 12, 25), {}, "improving", "still improving", "--max_steps 40"),
        ((3, 25), {}, "better", "Better than", "--max_steps 20"),
        ((3, 25, 12), {}, "declining", "Getting worse since step 10", "evaluate"),
        ((20, 10, 5), {}, "worse", "Worse than the base model", "sweep"),
        ((3, 4, 5), {}, "close", "Too close to call", "--max_steps 40"),
        ((0, 0), {}, "close", "reward 0.0000 against 0.0000", "--max_steps 20"),
        ((0, 0), {"flat": 1}, "flat", "No group had a gradient in any step", ""),
        ((0, 0), {"flat": 1, "log_freq": 5}, "flat", "in any logged step", ""),
        ((3, 30), {"flat": 1, "log_freq": 5}, "better", "Better than", "--max_steps"),
        ((3, 20, 20), {"metric": (20, 9, 5)}, "worse", "word F1", "sweep"),
        ((3, 20, 20), {"cut_off": 0.4}, "better", "40% of its held-out answers are cut", "eval"),
    ],
)
def test_the_verdict_goes_by_held_out_reward(tmp_path, rights, keys, kind, words, command):
    verdict = verdict_of(*made_up(tmp_path, rights, **keys))
    said = " ".join([verdict.text, *verdict.warnings])
    assert verdict.kind == kind and words in said
    assert command in verdict.next_steps[-1][1] if command else not verdict.next_steps
    assert not any(word in said.lower() for word in ("loss", "overfit", "too few", "epochs"))


def test_the_summary_and_the_page_show_rewards_and_no_loss(tmp_path, capsys):
    folder, record = made_up(tmp_path / "run", (3, 12, 24))
    summarise(folder, record)
    summary = capsys.readouterr().out
    assert "Training reward: 0.0200 -> 0.1900" in summary and "loss" not in summary
    assert summary.count("Held-out reward: 0.1000 -> 0.8000") == 1
    page = write_report(folder).read_text()
    assert MARKUP not in page and "loss" not in page.replace(str(folder), "").lower()
    titles = ["Reward ", "Reward: a", f"Reward: {html.escape(MARKUP)}", "Tokens an answer", "KL"]
    titles += ["Share of flat", "Share of answers cut", "Tool calls", "The sampler"]
    assert [title for title in titles if f"<figcaption>{title}" not in page] == []


def test_the_best_and_worst_answers_are_of_the_last_evaluation():
    rows = [rollout(9, "EARLY", step=0), rollout(1, "GOOD"), rollout(1, "FINE"), rollout(-1, "BAD")]
    rows += [rollout(None, "UNSCORED"), rollout(5, "TRAINED", step=11, held_out=False)]
    best, worst = answers_section(Path(), rows).split("The worst held-out answers at step 10")
    assert "GOOD" in best and "UNSCORED" not in best
    assert "UNSCORED" in worst and "BAD" in worst and "BAD" not in best and "FINE" not in worst
    assert "EARLY" not in best + worst and "TRAINED" not in best + worst
    assert "TRAINED" in answers_section(Path(), [rows[0], rows[-1]])


@pytest.mark.parametrize(
    "keys, leader, words",
    [
        ({}, "b", "Best: b. Better than a: reward 0.8333 against 0.3333"),
        ({"temperature": 0.5}, "b", "its own temperature"),
        ({"rewards": ["f1"]}, None, "different rewards"),
    ],
)
def test_runs_are_ranked_by_the_same_reward(tmp_path, keys, leader, words):
    folders = [made_up(tmp_path / "a", (3, 10))[0], made_up(tmp_path / "b", (3, 25), **keys)[0]]
    found, _ = ranking([RunResults.of(folder.name, folder) for folder in folders])
    assert (found and found.name) == leader
    page = report_on(folders, tmp_path / "both.html").read_text()
    assert words in page and "Held-out reward" in page and "loss" not in page.lower()


def test_a_metric_that_is_named_reward_hides_no_loss():
    row = {"eval_loss": 2.0, "eval_reward": 0.5}
    assert as_shown(row) == row and "eval_loss" not in as_shown(row | {"eval_answer_tokens": 3})


def test_rewards_from_before_and_after_an_edit_give_no_verdict(tmp_path):
    folder, record = made_up(tmp_path, (3, 25))
    path = folder / FILES["records"]
    path.write_text(path.read_text().replace("held out", "by the first function", 1))
    verdict = verdict_of(folder, record)
    assert verdict.kind == "unknown" and "edited" in verdict.text
    assert "--data" not in verdict.next_steps[0][1]
