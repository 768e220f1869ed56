"""The user's metrics, and the score that a run tracks as it trains."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from trl.rewards import think_format_reward

from finetune import api
from finetune.checkpoint.history import History, read_rows
from finetune.errors import UserError
from tests.support import tiny
from tests.support.launch import metric, run, run_cases, weights
from tests.support.reference import their_eval_loss

FUNCTIONS = """
import math

calls = []

def early(completions, **columns):
    calls.append(1)
    return [float(len(calls) == 2)] * len(completions)

def length(completions, **columns):
    return [len(completion) for completion in completions]

def raises(completions, number, **columns):
    return [1 / (own - 5) for own in number]

def short(completions, **columns):
    return [1.0]

def not_a_number(completions, number, **columns):
    return [math.nan if own == 5 else 1 for own in number]

def text(completions, number, **columns):
    return ["yes" if own == 5 else 1 for own in number]

def of_one_answer(answer):
    return 1.0

def breaks_later(completions, number, **columns):
    calls.append(1)
    return [1 / (own - 5) if len(calls) > 2 else 0.5 for own in number]
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    rows = [{"prompt": f"lamp {n}", "completion": "stone", "number": n} for n in range(1, 13)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("held_out") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def plain(zoo, tmp_path_factory):
    return run(zoo.config(tmp_path_factory.mktemp("plain") / "run"))


def config_for(zoo, folder, held_out, **changes):
    keys = dict(max_steps=8, eval_freq=2, checkpoint=False) | changes
    return zoo.config(folder, data__eval_instruct_data=held_out, **keys)


def test_a_function_is_called_as_trl_calls_a_reward(zoo, plain, held_out, tmp_path):
    seen = {}

    async def odd(prompts, completions, completion_ids, number, reference, **_):
        seen.update(prompts=prompts, texts=completions, ids=completion_ids, wanted=reference)
        return np.array([own % 2 if own > 2 else None for own in number])

    result = api.evaluate(plain, held_out, metric=[odd, "chrf"], no_base=True, max_tokens=3)
    assert result["metric"] == "odd" and list(result["models"][0]["metrics"])[:2] == ["odd", "chrf"]
    assert result["models"][0]["metrics"]["odd"] == 0.5
    assert seen["prompts"][0] == "lamp 1" and seen["wanted"] == ["stone"] * 12
    assert [len(ids) for ids in seen["ids"]] == [3] * 12 and isinstance(seen["texts"][0], str)

    def listed(prompts, completions):
        assert prompts[0][-1]["role"] == "user" and completions[0][0]["role"] == "assistant"
        return [len(prompt) for prompt in prompts]

    chats = api.evaluate(plain, metric=[think_format_reward, listed], max_tokens=3)["models"][1]
    lengths = [len(chat["messages"]) - 1 for chat in tiny.chats(7, seed=1)]
    assert chats["metrics"]["think_format_reward"] == 0
    assert chats["metrics"]["listed"] == pytest.approx(np.mean(lengths))


FAULTS = [
    ("raises", r"line 5: the metric raises raised ZeroDivisionError"),
    ("short", r"line \d+: the metric short returned 1 score\(s\) for the 12 answer"),
    ("not_a_number", "line 5: the metric not_a_number returned nan"),
    ("text", "line 5: the metric text returned 'yes'"),
    ("of_one_answer", r"the metric of_one_answer raised TypeError.*\*\*columns"),
]


@pytest.mark.parametrize("name, message", FAULTS)
def test_a_bad_function_is_named_with_its_record(zoo, plain, held_out, functions, name, message):
    with pytest.raises(UserError, match=f"rows.jsonl, .*{message}"):
        api.evaluate(plain, held_out, metric=f"{functions}:{name}", max_tokens=2)
    config = config_for(zoo, functions.parent / "run", held_out, metrics=f"{functions}:{name}")
    with pytest.raises(UserError, match=f"rows.jsonl, .*{message}"):
        run(config)
    assert read_rows(functions.parent / "run", "train") == []


def test_a_function_that_fails_later_loses_no_training(zoo, held_out, functions, tmp_path, capsys):
    names = [f"{functions}:breaks_later", "f1"]
    result = api.train(config_for(zoo, tmp_path / "run", held_out, metrics=names))
    assert capsys.readouterr().err.count("line 5: the metric breaks_later raised") == 1
    evaluations = result.history["eval"]
    assert [row.get("score") for row in evaluations] == [0.5, 0.5, None, None, None]
    assert all("eval_f1" in row for row in evaluations) and "loss" in result.verdict
    unscored = weights(run(config_for(zoo, tmp_path / "other", held_out)))
    assert all(own.equal(unscored[name]) for name, own in weights(result.run_dir).items())


def test_the_first_metric_picks_the_best_step_and_stops_the_run(zoo, held_out, functions, tmp_path):
    keys = dict(metrics=[f"{functions}:early", "f1"], early_stopping=3, num_ckpt_keep=1)
    config = config_for(zoo, tmp_path / "run", held_out, max_steps=40, **keys)
    result = api.train(config)
    losses = metric(result.run_dir, "eval_loss", "eval")
    assert result.metrics["step"] == 8 and min(losses) == losses[-1]
    assert result.best_checkpoint.name == "checkpoint_000002"
    assert result.verdict.startswith("Overfitting since step 2")
    assert api.train(config) == result

    # Another run may have started from it, so it outlasts an extension that does better.
    api.train(config, early_stopping=0, max_steps=44, metrics=[f"{functions}:length"])
    assert result.best_checkpoint.exists()


def test_a_run_folder_alone_runs_no_metric(zoo, held_out, functions, tmp_path, capsys):
    ours = run(config_for(zoo, tmp_path / "run", held_out, metrics=f"{functions}:length"))
    assert api.evaluate(ours, max_tokens=2)["metric"] == "length"
    theirs = shutil.copytree(ours, tmp_path / "downloaded")
    functions.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{FUNCTIONS}")
    for folder in (theirs, ours):
        assert api.evaluate(folder, max_tokens=2)["metric"] == "exact_match"
        assert f"--metric {functions}:length" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(metrics="bleu"), "bleu is no built-in metric"),
        (dict(metrics="valid_json"), "metrics needs held-out conversations"),
        (dict(metrics="f1", data__eval_instruct_data="", no_eval=None), "metrics needs held-out"),
        (dict(metrics="f1", objective__kind="dpo"), "metrics does not go with objective.kind"),
    ],
)
def test_metrics_that_cannot_be_scored_are_refused(zoo, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        run(zoo.config(tmp_path / "run", **changes))


def test_a_rate_of_1e_8_is_not_better(zoo, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(200, seed=5))
    result = api.train(config_for(zoo, tmp_path / "run", held_out, optim__lr=1e-8, eval_freq=0))
    assert result.verdict.startswith("Too close to call") and "no real diff" in result.verdict


def test_scoring_is_left_out_or_thinned_where_it_would_cost_too_much(
    zoo, held_out, tmp_path, capsys
):
    short = run(config_for(zoo, tmp_path / "short", held_out))
    assert "add --metrics exact_match" in capsys.readouterr().out
    assert not any("score" in row for row in read_rows(short, "eval"))
    longer = run(config_for(zoo, tmp_path / "long", held_out, max_steps=120, eval_freq=10))
    scored = [row["step"] for row in read_rows(longer, "eval") if "score" in row]
    assert 2 <= len(scored) < 13 and (scored[0], scored[-1]) == (0, 120)


def by_record(run_dir):
    run_id = json.loads(Path(run_dir, "run.json").read_text())["id"]
    return {own.last.figure: own.steps for own in History.of(run_dir, run_id).series}


def test_each_records_loss_is_that_of_transformers(zoo, plain, tmp_path):
    measurement = by_record(plain)["loss"][0]
    model = tiny.load_hf(zoo.hf())
    theirs = [
        their_eval_loss(model, tiny.write_jsonl(tmp_path / "a.jsonl", [chat]), tiny.tokenizer())
        for chat in tiny.chats(7, seed=1)
    ]
    assert measurement.sums / measurement.sizes == pytest.approx(theirs, abs=1e-4)


@pytest.mark.extended
def test_any_layout_gives_the_same_figures_by_record(zoo, tmp_path):
    def config(name, **changes):
        keys = dict(metrics="chrf", max_steps=1, records_per_step=4, quiet=True)
        return zoo.config(tmp_path / name, **keys, **changes)

    alone = config("alone")
    del alone["quiet"]
    wanted = by_record(run(alone))
    axes = ("tensor", "pipeline", "context")
    run_cases(2, [config("data"), *(config(axis, parallel={axis: 2}) for axis in axes)])
    for name in ("data", *axes):
        found = by_record(tmp_path / name)
        for figure in ("loss", "chrf"):
            assert found[figure][1].sums == pytest.approx(wanted[figure][1].sums, abs=1e-3), name


@pytest.mark.parametrize("kind", ["dpo", "distill"])
def test_the_losses_by_record_add_up_under_other_objectives(zoo, tmp_path, kind):
    changes = {"objective": {"kind": kind, "teacher": str(zoo.hf("qwen3"))}}
    if kind == "dpo":
        pairs = [
            {"prompt": f"lamp {n}", "chosen": "stone " * n, "rejected": "a"} for n in range(1, 15)
        ]
        data = {
            "instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", pairs),
            "eval_fraction": 0.5,
        }
        changes = {"objective": {"kind": kind}, "data": data}
    run_dir = run(zoo.config(tmp_path / "run", **changes))
    last = by_record(run_dir)["loss"][3]
    assert last.records == 7 == len(set(last.sums))
    assert last.value == pytest.approx(metric(run_dir, "eval_loss", "eval")[-1], rel=1e-5)
