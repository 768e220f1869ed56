"""A run that samples resumes, stops early, mirrors and exports like any other."""

import shutil

import pytest
import torch
from peft import PeftModel

from finetune import api
from finetune.checkpoint import format
from finetune.config.parsing import config_from
from finetune.errors import UserError
from tests.support import tiny
from tests.support.launch import (
    assert_same_tensors,
    execute,
    metric,
    run,
    run_cases,
    run_file,
    train_command,
    weights,
)
from tests.support.processes import kill_tree, last_step, start, wait_for
from tests.support.rollouts import (
    TEMPERATURE,
    answer_logits,
    assert_same_rows,
    functions,
    grpo_config,
    on_policy_config,
    prompts,
    recorded_episodes,
    rows,
    talker,
)

HALF = {"dtype": "float16"}
CONSTANT = {"optim": {"lr": 3e-3, "schedule": "constant", "pct_start": 0}}


def rewarded_by(name):
    return {"objective__rewards": functions(name, "checksum"), "objective__reward_weights": []}


def assert_same_result(got, want, tolerance=0):
    assert_same_rows(got, want, tolerance)
    assert rows(got, "records") != [] and len(rows(got, "records")) == len(rows(want, "records"))
    assert_same_tensors(weights(got), weights(want), tolerance)


@pytest.fixture(scope="module")
def with_kl(zoo, tmp_path_factory):
    """The keys of a run whose KL term is against the adapter that it starts from."""
    folder = tmp_path_factory.mktemp("supervised") / "run"
    run(zoo.config(folder, talker(zoo), max_steps=1, no_eval=True, **CONSTANT))
    return dict(init_from=str(folder), objective__beta=0.3, **CONSTANT)


def naming(tmp_path, marker):
    """Returns data whose records all name a file, for a reward that looks for it."""
    path = tiny.write_jsonl(tmp_path / "prompts.jsonl", prompts([str(marker)] * 4))
    held_out = tiny.write_jsonl(tmp_path / "held-out.jsonl", prompts([str(marker)], seed=1))
    return {"data": {"instruct_data": path, "eval_instruct_data": held_out}}


def test_a_killed_run_resumes_to_the_unbroken_result(zoo, tmp_path, with_kl):
    keys = with_kl | naming(tmp_path, tmp_path / "go") | rewarded_by("waits_in_step_4")
    keys |= dict(records_per_step=2, max_steps=4, ckpt_freq=2, eval_freq=2)
    killed = tmp_path / "killed"
    config = grpo_config(zoo, killed, **keys)
    process = start(train_command(config), tmp_path / "log")
    wait_for(
        lambda: 3 in metric(killed, "step", "rollouts") and format.checkpoints(killed), process
    )
    kill_tree(process)
    (tmp_path / "go").touch()
    with recorded_episodes() as steps:
        run(config)
    assert len(steps) == 2 and min(metric(killed, "kl")[1:]) > 1e-4
    assert_same_result(killed, run(grpo_config(zoo, tmp_path / "whole", **keys)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("make", [grpo_config, on_policy_config])
def test_a_run_that_is_stopped_before_its_evaluation(zoo, tmp_path, make):
    whole = run(make(zoo, tmp_path / "whole", eval_freq=2))
    config = make(zoo, tmp_path / "stopped", eval_freq=2)
    run_cases(1, [config | {"stop_after": 2}])
    assert metric(tmp_path / "stopped", "step", "eval") == [0]
    assert_same_result(run(config), whole)


@pytest.mark.slow
def test_a_reward_that_fails_stops_every_rank_and_saves_the_last_step(zoo, tmp_path):
    keys = naming(tmp_path, tmp_path / "fixed") | rewarded_by("fails_in_step_3")
    keys |= dict(no_eval=True, max_steps=4, log_freq=3, optim__epsilon=1e-6)
    config = grpo_config(zoo, tmp_path / "run", **keys)
    result = execute(train_command(config, 2), check=False, timeout=240)
    assert result.returncode and result.stderr.count("Step 2 is saved.") == 1
    assert "fails_in_step_3" in result.stderr and "the judge is away" in result.stderr
    assert list(format.checkpoints(tmp_path / "run")) == [2]
    assert run_file(tmp_path / "run")["status"] == "failed"

    (tmp_path / "fixed").touch()
    resumed, whole = run(config), run(grpo_config(zoo, tmp_path / "whole", **keys))
    assert_same_rows(resumed, whole)
    assert_same_tensors(weights(resumed), weights(whole))


@pytest.mark.slow
def test_an_extended_run_comes_back_from_its_mirror(zoo, tmp_path, with_kl):
    keys = with_kl | dict(eval_freq=2)
    whole = run(grpo_config(zoo, tmp_path / "whole", max_steps=4, **keys))
    keys["mirror"] = str(tmp_path / "far")
    shutil.rmtree(run(grpo_config(zoo, tmp_path / "run", max_steps=2, **keys)))
    with recorded_episodes() as steps:
        run(grpo_config(zoo, tmp_path / "run", max_steps=4, **keys))
    assert len(steps) == 2
    assert_same_result(tmp_path / "run", whole)
    assert_same_result(tmp_path / "far", whole)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"lora__dora": True}, {"lora__train_embeddings": True}], ids=str)
def test_the_reference_of_a_resumed_run_is_the_model_as_it_began(zoo, tmp_path, keys):
    keys = keys | CONSTANT | dict(objective__beta=0.3, eval_freq=1)
    whole = run(grpo_config(zoo, tmp_path / "whole", **keys))
    run(grpo_config(zoo, tmp_path / "run", max_steps=1, **keys))
    assert_same_result(run(grpo_config(zoo, tmp_path / "run", **keys)), whole)


@pytest.mark.slow
def test_logging_less_often_changes_nothing_else(zoo, tmp_path):
    each = run(grpo_config(zoo, tmp_path / "each", max_steps=5))
    seldom = run(grpo_config(zoo, tmp_path / "seldom", max_steps=5, log_freq=2))
    assert rows(seldom, "train") == [rows(each, "train")[step - 1] for step in (2, 4, 5)]
    assert {row["step"] for row in rows(seldom, "rollouts") if not row["held_out"]} == {2, 4, 5}
    assert_same_tensors(weights(seldom), weights(each), 0)


@pytest.mark.slow
@pytest.mark.parametrize("metrics", [[], ["id_sum"]], ids=str)
def test_early_stopping_goes_by_the_held_out_reward_or_the_first_metric(zoo, tmp_path, metrics):
    keys = dict(max_steps=20, eval_freq=1, early_stopping=2, metrics=functions(*metrics))
    run_dir = run(grpo_config(zoo, tmp_path / "run", optim__lr=2e-2, **keys))
    evaluations = rows(run_dir, "eval")
    deciding = metrics[0] if metrics else "reward"
    assert all(row["score"] == row[f"eval_{deciding}"] for row in evaluations)
    merits = [(row["score"], row["eval_reward"]) for row in evaluations]
    assert len(set(merits)) > 1
    assert merits.index(max(merits)) + 2 == last_step(run_dir) < 20


@pytest.mark.slow
def test_the_held_out_reward_and_the_metrics_are_of_the_answers(zoo, tmp_path):
    keys = rewarded_by("id_sum") | dict(max_steps=1, metrics=functions("id_sum"))
    with recorded_episodes(of="rollout_evaluator") as evaluations:
        first = rows(run(grpo_config(zoo, tmp_path / "run", **keys)), "eval")[0]
    for key, episodes in zip(("eval_reward", "eval_id_sum"), evaluations, strict=False):
        mean = sum(sum(episode.tokens) for episode in episodes) / 500 / len(episodes)
        assert first[key] == pytest.approx(mean)
    model = tiny.load_hf(talker(zoo))
    assert [len(episodes) for episodes in evaluations] == [2 * 4, 2, 2 * 4, 2]
    for episode in evaluations[1]:
        assert answer_logits(model, episode).argmax(-1).tolist() == episode.tokens


@pytest.mark.slow
def test_the_exports_are_the_model_that_samples(zoo, tmp_path):
    with recorded_episodes() as steps:
        run_dir = run(grpo_config(zoo, tmp_path / "run", ckpt_freq=1, **CONSTANT))
    checkpoint = format.checkpoint_path(run_dir, 2)
    adapter = api.export(checkpoint, tmp_path / "adapter", format="peft")
    adapted = PeftModel.from_pretrained(tiny.load_hf(talker(zoo)), adapter)
    merged = tiny.load_hf(api.export(checkpoint, tmp_path / "merged"))
    for model in (adapted, merged):
        for episode in steps[2]:
            log_probs = (answer_logits(model, episode) / TEMPERATURE).log_softmax(-1)
            got = log_probs[range(len(episode.tokens)), episode.tokens]
            torch.testing.assert_close(got, torch.tensor(episode.log_probs), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, keys",
    [(grpo_config, HALF), (on_policy_config, HALF), (grpo_config, {"compile": True})],
    ids=["float16", "distill-float16", "compiled"],
)
def test_float16_and_compiled_blocks(zoo, tmp_path, make, keys):
    common = dict(max_steps=2, no_eval=True, no_ckpt=True)
    if make is grpo_config:
        common["objective__beta"] = 0.3
    plain = run(make(zoo, tmp_path / "plain", **common))
    other = run(make(zoo, tmp_path / "other", **common, **keys))
    assert metric(other, "target_tokens")[0] == metric(plain, "target_tokens")[0]
    for key in ("loss", "grad_norm"):
        assert metric(other, key)[0] == pytest.approx(metric(plain, key)[0], rel=0.02)
    if "dtype" in keys:
        assert metric(other, "updates") == [1, 2]


def test_a_kl_term_is_refused_in_full_fine_tuning(zoo):
    config = grpo_config(zoo, "unused", "model", objective__beta=0.1, lora={"enable": False})
    with pytest.raises(UserError, match="objective.beta does not go with lora.enable: false"):
        config_from(config)
