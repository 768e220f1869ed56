"""What may differ when a run resumes: as a rule, after a divergence, and after an upgrade."""

import json
import math
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.checkpoint import format
from finetune.errors import UserError
from finetune.training.evaluator import Evaluator
from tests.support import tiny
from tests.support.launch import ROOT, assert_same_tensors, metric, newest, run, run_cases, weights
from utils import export


@pytest.fixture
def poisoned(zoo, tmp_path):
    """A config whose 30th record makes the loss NaN, and a way to mend that record."""
    model = shutil.copytree(zoo.hf(), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][tiny.tokenizer().convert_tokens_to_ids("~")] = torch.nan
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    records = tiny.chats(60)
    path = tmp_path / "a.jsonl"
    tiny.write_jsonl(path, [*records[:29], tiny.chat("a~", "b"), *records[29:]])
    data = {"instruct_data": str(path), "instruct": {"shuffle": False}}
    config = zoo.config(tmp_path / "run", model, data=data, no_eval=True, num_epochs=1, log_freq=99)
    return config, lambda: tiny.write_jsonl(path, records)


def diverge(config):
    with pytest.raises(UserError, match="non-finite loss") as error:
        run(config)
    return int(re.match(r"Step (\d+)", str(error.value))[1]), str(error.value)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_last_good_step_is_saved_though_the_host_hears_late(tmp_path, poisoned, dtype):
    config = poisoned[0] | {"dtype": dtype}
    step, message = diverge(config)
    assert step > 2 and f"saved in {format.checkpoint_path(tmp_path / 'run', step - 1)}" in message
    run_cases(1, [config | {"run_dir": str(tmp_path / "good"), "stop_after": step - 1}])
    assert_same_tensors(weights(tmp_path / "run"), weights(tmp_path / "good"), 0)
    got, want = (format.read_manifest(newest(tmp_path / name)) for name in ("run", "good"))
    for counter in ("updates", "loss_scale"):
        assert got["optimizer"][counter] == want["optimizer"][counter]


def test_the_remedies_for_a_divergence_work_until_it_is_past(tmp_path, poisoned, capsys):
    config, mend = poisoned
    step, _ = diverge(config)
    with pytest.raises(UserError, match="seed was 0"):
        run(config | {"seed": 1})
    config |= {"optim": {"lr": 1e-3}}
    assert diverge(config)[0] == step
    assert "optim.lr was 0.003, and is now 0.001" in capsys.readouterr().err
    mend()
    run_cases(1, [config | {"stop_after": step}])
    assert f"checkpoint_{step - 1:06d}\n" in capsys.readouterr().out
    with pytest.raises(UserError, match="optim.lr was 0.001"):
        run(config | {"optim": {"lr": 1e-4}})
    assert math.isfinite(metric(run(config))[-1])


def test_weights_whose_evaluation_diverges_are_set_aside(zoo, tmp_path, monkeypatch, before_step):
    scores = Evaluator.scores
    config = zoo.config(tmp_path / "run", max_steps=4, ckpt_freq=1, eval_freq=3, num_ckpt_keep=1)

    def not_finite(evaluator, step):
        return replace(scores(evaluator, step), loss=math.nan)

    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="step 3 is non-finite.*resume from .*checkpoint_000002"),
    ):
        before_step(3, lambda: patch.setattr(Evaluator, "scores", not_finite))
        run(config)
    assert list(format.checkpoints(tmp_path / "run")) == [2]
    assert metric(run(config | {"optim": {"lr": 1e-3}}), "step") == [1, 2, 3, 4]


def test_a_setting_that_a_stored_run_lacks_counts_as_its_default(zoo, tmp_path):
    config = zoo.config(tmp_path / "run")
    run_cases(1, [config | {"stop_after": 1}])
    stored = json.loads((tmp_path / "run/run.json").read_text())
    for key in ("lora.dora", "optim.schedule", "lora.targets", "model config"):
        del stored["identity"][key]
    (tmp_path / "run/run.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="optim.schedule was onecycle, and is now cosine"):
        run(zoo.config(tmp_path / "run", optim__schedule="cosine"))
    assert metric(run(config), "step") == [1, 2, 3]


def test_a_released_run_whose_data_reads_differently_is_told_how_to_go_on(tmp_path, monkeypatch):
    from finetune.train import main

    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1"))
    rows = Path("train.jsonl").read_text().splitlines(keepends=True)
    Path("train.jsonl").write_text("".join(rows[1:]))  # as if a row were now left out
    with pytest.raises(UserError, match="an earlier release of shardtune began") as refusal:
        main(["config.yaml"])
    command = re.search(r"finetune export (.*)", str(refusal.value))[1]
    export.main([*shlex.split(command), "--model", "model"])
    flags = shlex.split(re.search(r"with (--model_id_or_path \S+)", str(refusal.value))[1])
    assert main(["config.yaml", *flags, "--run_dir", "next"]) == 0
    reached = metric("run", "eval_loss", "eval")[-1]
    assert metric("next", "eval_loss", "eval")[0] == pytest.approx(reached, abs=1e-5)

    Path("train.jsonl").write_text("".join(rows))
    with pytest.raises(UserError, match="training data was") as refusal:
        main(["config.yaml", *flags, "--run_dir", "next"])
    assert "earlier release" not in str(refusal.value)
