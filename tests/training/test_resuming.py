"""Extending a run, starting from an adapter, and stopping early."""

import json

import pytest
from peft import LoraConfig, get_peft_model

from finetune import api
from finetune.backends.cpu import CpuRuntime
from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.objectives import objective_for
from finetune.training.preflight import Preflight
from finetune.training.steps import DataSteps
from tests.support import tiny
from tests.support.launch import assert_same_tensors, metric, newest, run, weights
from tests.support.reference import their_eval_loss
from utils import merge_lora

CONSTANT = dict(optim__schedule="constant", optim__pct_start=0)


@pytest.mark.parametrize(
    "key, more",
    [
        ("max_steps", {}),
        ("max_steps", {"records_per_step": 5}),
        ("num_epochs", {"records_per_step": 25}),
    ],
    ids=str,
)
def test_an_extended_run_equals_an_unbroken_one(zoo, tmp_path, capsys, key, more):
    short, long = (4, 8) if key == "max_steps" else (1, 2)
    unbroken = run(zoo.config(tmp_path / "a", **CONSTANT, **more, **{key: long}))
    run(zoo.config(tmp_path / "b", **CONSTANT, **more, **{key: short}))
    extended = run(zoo.config(tmp_path / "b", **CONSTANT, **more, **{key: long}))
    assert "the learning rate stays at 0.003" in capsys.readouterr().out
    assert metric(extended) == metric(unbroken)
    assert_same_tensors(weights(extended), weights(unbroken), tolerance=0)
    with pytest.raises(UserError, match="holds a different run"):
        run(zoo.config(tmp_path / "b", **CONSTANT, **more, **{key: short}))


def test_more_epochs_of_packs_train_each_sample_that_often(zoo, tmp_path, capsys):
    for epochs in (1, 2, 3, 3):
        run_dir = run(zoo.config(tmp_path / "run", num_epochs=epochs, num_microbatches=7))
        if epochs == 1:
            one_epoch = sum(metric(run_dir, "target_tokens"))
        assert sum(metric(run_dir, "target_tokens")) == epochs * one_epoch
    assert "at step" in capsys.readouterr().out.partition("onecycle schedule")[2]


@pytest.mark.parametrize(
    "source, target",
    [
        ({}, {}),
        ({}, dict(lora__rank=8, lora__scaling=3)),
        (dict(lora__targets="wq"), {}),
        (dict(lora__dora=True, lora__train_embeddings=True),) * 2,
        (dict(quantize="int8", backbone="transformers"),) * 2,
    ],
    ids=str,
)
def test_a_run_starts_where_its_source_ended(zoo, tmp_path, source, target):
    first = run(zoo.config(tmp_path / "a", optim__lr=3e-2, **source))
    data = {"instruct_data": zoo.eval, "eval_instruct_data": zoo.eval}
    second = run(zoo.config(tmp_path / "b", init_from=str(first), data=data, **target))
    before, after = metric(first, "eval_loss", "eval")
    assert metric(second, "eval_loss", "eval")[0] == pytest.approx(after, abs=1e-5)
    assert before - after > 0.01
    assert json.loads((newest(second) / "state/manifest.json").read_text())["step"] == 3


def test_it_starts_from_pefts_adapter_and_refuses_one_that_it_cannot_hold(zoo, tmp_path):
    lora = LoraConfig(r=3, lora_alpha=5, target_modules=["k_proj", "up_proj"])
    lora.init_lora_weights = False
    model = get_peft_model(tiny.load_hf(zoo.hf()), lora).eval()
    model.save_pretrained(tmp_path / "peft")
    config = zoo.config(tmp_path / "run", init_from=str(tmp_path / "peft"))
    with pytest.raises(UserError, match="lora.rank"):
        run(config | {"lora": {"rank": 2}})
    with pytest.raises(UserError, match="lora.targets"):
        run(config | {"lora": {"targets": "wq"}})
    want = their_eval_loss(model, zoo.eval, tiny.tokenizer())
    assert metric(run(config), "eval_loss", "eval")[0] == pytest.approx(want, abs=1e-5)


def test_overfitting_stops_early_and_best_is_found_by_every_command(zoo, tmp_path, capsys):
    few = tiny.write_jsonl(tmp_path / "few.jsonl", tiny.chats(4))
    held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", tiny.chats(100, seed=1))
    data = {"instruct_data": few, "eval_instruct_data": held_out}
    settings = dict(max_steps=300, eval_freq=5, early_stopping=3, optim__lr=2e-2, **CONSTANT)
    config = zoo.config(tmp_path / "run", data=data, checkpoint=False, **settings)
    result = api.train(config)
    losses = metric(result.run_dir, "eval_loss", "eval")
    best = 5 * losses.index(min(losses))
    assert 0 < best == result.metrics["step"] - 15
    assert result.best_checkpoint.name == f"checkpoint_{best:06}" != result.checkpoint.name
    said = capsys.readouterr().out
    assert f"Overfitting since step {best}," in said
    assert "Stopped early" in (result.run_dir / "report.html").read_text()
    assert api.train(config) == result

    exported = api.export(result, tmp_path / "hf")
    assert f"Using step {best}, which is better than step {best + 15}" in capsys.readouterr().err
    arguments = ["--initial_model_ckpt", str(zoo.hf()), "--lora_ckpt", str(result.run_dir)]
    merge_lora.main([*arguments, "--dump_ckpt", str(tmp_path / "merged")])
    second = run(zoo.config(tmp_path / "b", data=data, init_from=config["run_dir"]))
    found = [
        their_eval_loss(tiny.load_hf(exported), held_out, tiny.tokenizer()),
        their_eval_loss(tiny.load_hf(tmp_path / "merged"), held_out, tiny.tokenizer()),
        metric(second, "eval_loss", "eval")[0],
    ]
    assert found == pytest.approx([min(losses)] * 3, abs=1e-4)
    for step, wanted in ((None, best), ("best", best), ("last", best + 15)):
        model = api.evaluate(result, step=step, loss_only=True)["models"][1]
        assert model["checkpoint"].endswith(f"checkpoint_{wanted:06}")


@pytest.mark.parametrize("lengths", [(3,), (5,), (1, 3, 4)], ids=str)
@pytest.mark.quick_every(3)
def test_an_extended_run_stops_early_where_an_unbroken_one_does(zoo, tmp_path, lengths):
    """Step 2 has the best score but for step 1, which only a run that ends there evaluates."""

    def stops_at(run_dir, max_steps):
        def score(completions, **columns):
            trained = metric(run_dir, "step") if (run_dir / "metrics.train.jsonl").exists() else []
            return [{1: 2.0, 2: 1.0}.get(len(trained), 0.0)] * len(completions)

        keys = dict(max_steps=max_steps, eval_freq=2, early_stopping=2, **CONSTANT)
        return api.train(zoo.config(run_dir, **keys), metrics=[score]).metrics["step"]

    assert [stops_at(tmp_path / "extended", steps) for steps in lengths] == list(lengths)
    assert stops_at(tmp_path / "extended", 20) == stops_at(tmp_path / "unbroken", 20) == 6


def test_a_run_that_may_stop_early_scores_the_same_records_whatever_its_length(zoo, tmp_path):
    rows = [{"prompt": f"lamp {number}", "completion": "stone"} for number in range(400)]
    held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", rows)
    keys = dict(eval_freq=50, early_stopping=2, data__eval_instruct_data=held_out)
    prompts = []
    for steps in (60, 200):
        config = config_from(zoo.config(tmp_path / "run", max_steps=steps, **keys))
        preflight = Preflight(config, CpuRuntime(), None)
        prompts.append(preflight.prepare_job(objective_for(config), DataSteps()).scoring.prompts)
    assert prompts[0] == prompts[1] and 20 < len(prompts[0]) < len(rows)


def test_each_evaluation_source_gets_its_own_loss(zoo, tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [tiny.chat("1 2 3", "4 5 6 7")])
    run_dir = run(zoo.config(tmp_path / "run", data__eval_instruct_data=[zoo.eval, other]))
    model = tiny.load_hf(zoo.hf())
    want = {path: their_eval_loss(model, path, tiny.tokenizer()) for path in (zoo.eval, other)}
    assert metric(run_dir, "eval_loss_by_source", "eval")[0] == pytest.approx(want, abs=1e-5)
    assert "Evaluation loss by source" in (run_dir / "report.html").read_text()
