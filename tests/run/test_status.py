"""What a script can read of a run: its status, its log, and what made it."""

import hashlib
import json
import re
import shutil
import signal
import sys
from contextlib import closing
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from finetune import api
from finetune.checkpoint import format
from finetune.errors import BadData, DifferentRun, Failure, UserError
from finetune.run.folder import RunFolder
from finetune.run.launch import Launch
from finetune.training.loop import Stepper
from tests.support.launch import (
    assert_same_tensors,
    config_file,
    execute,
    metric,
    newest,
    run,
    run_file,
    train_command,
)
from tests.support.processes import last_step, start, wait_for
from utils import plan


def ending(run_dir):
    standing = run_file(run_dir)
    return standing["status"], (standing["error"] or {}).get("kind"), standing["signal"]


def failing_configs(zoo, folder):
    (folder / "bad.jsonl").write_text('{"messages": 1}\n')
    return {
        "missing_file": zoo.config(folder / "a", data__instruct_data=str(folder / "none.jsonl")),
        "bad_data": zoo.config(folder / "b", data__instruct_data=str(folder / "bad.jsonl")),
        "diverged": zoo.config(folder / "c", optim__lr=1e30, max_steps=6),
    }


@pytest.mark.parametrize(
    "end, want",
    [
        (lambda launch: launch.ended(0), ("finished", None, None)),
        (lambda launch: launch.ended(signal.SIGTERM), ("stopped", None, "SIGTERM")),
        (lambda launch: launch.failed(Failure.of(BadData("x"))), ("failed", "bad_data", None)),
        (lambda launch: launch.failed(Failure.of(KeyError())), ("failed", "internal", None)),
    ],
)
def test_a_launch_is_live_until_it_records_its_ending(tmp_path, end, want):
    with closing(RunFolder(tmp_path)) as folder, closing(Launch(folder)) as launch:
        assert ending(tmp_path) == ("live", None, None) and not run_file(tmp_path)["ended_at"]
        end(launch)
    assert ending(tmp_path) == want and run_file(tmp_path)["ended_at"]


def test_each_failure_has_its_kind_and_its_message(zoo, tmp_path):
    configs = list(failing_configs(zoo, tmp_path).items())
    configs.append(("missing_file", zoo.config(tmp_path / "d", model=tmp_path / "no-model")))
    for kind, config in configs:
        with pytest.raises(UserError) as raised:
            run(config)
        assert ending(config["run_dir"]) == ("failed", kind, None)
        assert run_file(config["run_dir"])["error"]["message"] == str(raised.value)
        assert " ERROR " in Path(config["run_dir"], "run.log").read_text()
    run(zoo.config(tmp_path / "a"))  # a launch that failed is not in the next one's way
    assert ending(tmp_path / "a") == ("finished", None, None)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--devices", "2"]])
def test_a_script_tells_the_endings_apart(zoo, tmp_path, flags):
    for kind, config in failing_configs(zoo, tmp_path).items():
        assert execute([*train_command(config), *flags], check=False).returncode == 1
        assert ending(config["run_dir"]) == ("failed", kind, None)
    command = [*train_command(zoo.config(tmp_path / "run", max_steps=60)), *flags]
    process = start(command, tmp_path / "log")
    wait_for(lambda: last_step(tmp_path / "run") >= 1, process)
    process.send_signal(signal.SIGTERM)
    assert process.wait(120) == 128 + signal.SIGTERM
    assert ending(tmp_path / "run") == ("stopped", None, "SIGTERM")
    execute(command)
    assert ending(tmp_path / "run") == ("finished", None, None)

    short = ["--model", zoo.hf(), "--data", tmp_path / "none.jsonl", "--run_dir", tmp_path / "e"]
    execute([sys.executable, "-m", "finetune.train", *short, *flags], check=False)
    assert ending(tmp_path / "e") == ("failed", "missing_file", None)
    short[3] = zoo.train
    execute([sys.executable, "-m", "finetune.train", *short, *flags, "--max_steps", "1"])
    assert ending(tmp_path / "e") == ("finished", None, None)


_SIGNALLED_EARLY = """
import os, signal
from finetune import command, train
from finetune.training.preflight import Preflight
Preflight.prepare_job = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
command.run(train.main)
"""


@pytest.mark.slow
def test_a_signal_before_the_first_step_is_recorded(zoo, tmp_path):
    command = [sys.executable, "-c", _SIGNALLED_EARLY, config_file(zoo.config(tmp_path / "run"))]
    assert execute(command, check=False).returncode == -signal.SIGTERM
    assert ending(tmp_path / "run") == ("stopped", None, "SIGTERM")


def test_a_run_is_live_then_stopped_then_finished(zoo, tmp_path, before_step, monkeypatch):
    run_dir = tmp_path / "run"
    config = zoo.config(run_dir, max_steps=4, ckpt_freq=1, eval_freq=2, num_ckpt_keep=2)
    seen = []

    def interrupt(*_):
        seen.append(ending(run_dir))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "train", interrupt)
        run(config)
    assert seen + [ending(run_dir)] == [("live", None, None), ("stopped", None, "SIGINT")]
    run(config)
    result = run_file(run_dir)["result"]
    assert result == {
        "step": 4,
        "loss": metric(run_dir)[-1],
        "eval_loss": metric(run_dir, "eval_loss", "eval")[-1],
        "score": None,
        "best_eval_loss": min(metric(run_dir, "eval_loss", "eval")[1:]),
        "checkpoint": "checkpoints/checkpoint_000004",
        "best_checkpoint": "checkpoints/checkpoint_000004",
        "checkpoints": ["checkpoints/checkpoint_000004", "checkpoints/checkpoint_000003"],
    }

    with pytest.raises(DifferentRun):
        run(config | {"seed": 1})
    assert ending(run_dir) == ("finished", "different_run", None)
    assert run_file(run_dir)["result"] == result

    lines = (run_dir / "run.log").read_text().splitlines()
    times = [datetime.fromisoformat(line.split()[0]) for line in lines]
    assert times == sorted(times) and 0 <= (datetime.now(UTC) - times[0]).total_seconds() < 600
    assert re.findall(r"step (\d)/4", "\n".join(lines)) == ["1", "2", "3", "4"]


def test_a_users_own_run_json_is_left_alone(zoo, tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="holds run.json, but no run of ours"):
        run(zoo.config(tmp_path))
    assert run_file(tmp_path) == {"mine": 1}


def test_a_run_without_its_optimizer_state_exports_the_same(zoo, tmp_path):
    config = zoo.config(tmp_path / "run", ckpt_freq=2, lora__rank=32)
    run_dir = run(config)
    api.export(run_dir, tmp_path / "before", "peft")

    def size():
        return sum(path.stat().st_size for path in run_dir.glob("checkpoints/*/state/*/*.distcp"))

    whole = size()
    run(config | {"keep_optimizer": False})
    assert size() == pytest.approx(whole / 3, rel=0.01)
    assert not format.read_tensors(newest(run_dir), "exp_avg")
    api.export(run_dir, tmp_path / "after", "peft")
    adapters = [
        load_file(tmp_path / own / "adapter_model.safetensors") for own in ("before", "after")
    ]
    assert_same_tensors(*adapters, tolerance=0)
    run(config)  # it is still a finished run
    with pytest.raises(DifferentRun, match="dropped its optimizer state.*--init_from"):
        run(config | {"max_steps": 5})
    assert ending(run_dir)[0] == "finished"
    run(config | {"run_dir": str(tmp_path / "next"), "init_from": str(run_dir)})


def test_a_checkpoint_and_its_exports_say_what_made_them(zoo, tmp_path):
    labels = {"team": "search", "ticket": 7}
    config = zoo.config(tmp_path / "run", labels=labels, wandb__key="hush-hush")
    made = format.read_manifest(newest(run(config)))["provenance"]
    assert made["labels"] == labels and made["config"]["optim"]["lr"] == config["optim"]["lr"]
    assert made["versions"]["torch"] == torch.__version__
    assert made["versions"]["transformers"] == metadata.version("transformers")
    assert made["base"]["name"] == str(zoo.hf())
    digests = [file["sha256"] for source in made["data"] for file in source["files"]]
    files = [Path(zoo.train), Path(zoo.eval)]
    assert digests == [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    assert "hush-hush" not in json.dumps(made)

    exported = api.export(tmp_path / "run", tmp_path / "out", "peft")
    everything = b"".join(path.read_bytes() for path in exported.iterdir())
    assert digests[0].encode() in everything and b"search" in everything


@pytest.mark.parametrize("pattern", ["", "/**/*.json*"])
def test_a_run_folder_among_the_data_is_not_read_as_data(zoo, tmp_path, pattern):
    shutil.copy(zoo.train, tmp_path)
    run(zoo.config(tmp_path / "run", data__instruct_data=f"{tmp_path}{pattern}", max_steps=1))
    read = run_file(tmp_path / "run")["data_files"][0]["files"]
    assert [file["name"] for file in read] == [Path(zoo.train).name]


def test_plan_prints_one_json_object(zoo, tmp_path, capsys):
    config = zoo.config(tmp_path / "run", num_epochs=2)
    arguments = [str(config_file(config)), "--json"]
    assert plan.main(arguments) == 0
    fitting = json.loads(capsys.readouterr().out)
    assert plan.main([*arguments, "--memory", "0.001"]) == 1
    too_large = json.loads(capsys.readouterr().out)
    assert fitting["fits"] and not too_large["fits"] and too_large["advice"]
    assert fitting["gib"] == pytest.approx(sum(fitting["parts"].values()))
    with pytest.raises(UserError):
        plan.main([*arguments, "--model_id_or_path", str(tmp_path / "none")])
    assert json.loads(capsys.readouterr().out)["error"]["kind"] == "missing_file"
    assert plan.main([*arguments, "--data.instruct_data", str(tmp_path / "none.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["data_error"]["kind"] == "missing_file"
    done = run_file(run(config))
    assert fitting["steps"] == done["result"]["step"]
    assert fitting["trainable_parameters"] == done["trainable"]
