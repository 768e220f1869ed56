"""Runs whose rewards fail or teach nothing, and what the next command then does."""

import logging

import pytest
import yaml

from finetune.autoconfig.init import Task, config_in_run_folder
from finetune.checkpoint import format
from finetune.errors import NothingToLearn, RolloutFailed, UserError, log
from tests.support.launch import assert_never_began, assert_same_tensors, metric, run, weights
from tests.support.tiny import WORDS, write_jsonl

VARIED = """
def score(completion_ids, trainer_state, **columns):
    {first}
    return [sum(ids) % 7 for ids in completion_ids]
"""


@pytest.fixture
def config_with(zoo, tmp_path):
    """Writes the reward's file, and returns the config."""
    data = {"instruct_data": write_jsonl(tmp_path / "a.jsonl", [{"prompt": x} for x in WORDS])}

    def make(first="pass", run_dir="run", **changes):
        (tmp_path / "own.py").write_text(VARIED.format(first=first))
        objective = {"rewards": f"{tmp_path}/own.py:score", "group_size": 2, "max_tokens": 3}
        keys = {"data": dict(data), "objective": objective, "records_per_step": 2, "no_eval": True}
        return zoo.config(tmp_path / run_dir, **keys | {"checkpoint": False} | changes)

    return make


@pytest.fixture
def warnings():
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)


def test_a_failing_reward_saves_the_last_step_and_resumes_once_it_is_fixed(config_with, warnings):
    with pytest.raises(RolloutFailed, match=r"(?s)line \d+: the reward score raised.*Step 2 is sa"):
        run(config_with("assert trainer_state.global_step < 2"))
    assert not any("edited" in line for line in warnings)
    resumed = run(config_with())
    assert any("score (objective.rewards) has been edited since step 2" in x for x in warnings)
    assert_same_tensors(weights(resumed), weights(run(config_with(run_dir="unbroken"))))


def test_early_stopping_forgets_the_rewards_from_before_an_edit(config_with):
    keys = {"no_eval": False, "data__eval_fraction": 0.1, "eval_freq": 1, "early_stopping": 2}
    rising = "return [{} + trainer_state.global_step + n % 2 for n in range(len(completion_ids))]"
    run(config_with(rising.format(100), max_steps=1, **keys))
    run(config_with(rising.format(0), max_steps=2, **keys))
    run_dir = run(config_with(rising.format(0), max_steps=4, **keys))
    assert metric(run_dir, "step") == [1, 2, 3, 4]


def test_rewards_and_tools_are_tried_before_the_weights_load(config_with, tmp_path):
    with pytest.raises(UserError, match=r"(?s)returned nan.*This was a trial"):
        run(config_with("return [float('nan')] * len(completion_ids)"))
    assert_never_began(tmp_path / "run")

    (tmp_path / "tool.py").write_text('def ring() -> str:\n    """Rings."""')
    with pytest.raises(UserError, match="The model can't be given tools"):
        run(config_with(objective__tools=f"{tmp_path}/tool.py:ring"))
    assert_never_began(tmp_path / "run")


def test_a_run_that_learns_nothing_stops_and_begins_anew_with_the_remedy(
    config_with, tmp_path, warnings
):
    flat = "return [0] * len(completion_ids)"
    keys = {"records_per_step": 7, "objective__max_tokens": 1}
    with pytest.raises(NothingToLearn, match=r"For 5 steps.*had 0.*Raise objective.max_tokens"):
        run(config_with(flat, max_steps=50, **keys))
    assert any(line.startswith("For 3 steps") for line in warnings)
    assert not format.checkpoints(tmp_path / "run")

    warnings.clear()
    run_dir = run(config_with(**keys | {"objective__max_tokens": 2, "records_per_step": 2}))
    assert metric(run_dir, "step") == [1, 2, 3] and max(format.checkpoints(run_dir)) == 3
    assert any("was cut off" in line and "objective.max_tokens (2)" in line for line in warnings)


@pytest.mark.parametrize("key", ["rewards", "tools", "environment"])
def test_a_config_in_a_run_folder_alone_runs_no_function(zoo, tmp_path, key):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    objective = {"rewards": "f1", key: f"{tmp_path}/theirs.py:f"}
    config = zoo.config(tmp_path, objective=objective, data={"instruct_data": zoo.train})
    del config["no_eval"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    task = Task(config["model_id_or_path"], zoo.train, None)
    flags = [("run_dir", str(tmp_path))]
    with pytest.raises(UserError, match=f"never makes code run.*--objective.{key} "):
        config_in_run_folder(task, flags, None)
    given = [*flags, (f"objective.{key}", objective[key])]
    assert config_in_run_folder(task, given, None) == tmp_path / "config.yaml"
    assert not (tmp_path / "ran").exists()
