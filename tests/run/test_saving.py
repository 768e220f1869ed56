"""Work is saved before anything else can fail, and only state/ decides what is whole."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from finetune.backends.cpu import CpuRuntime
from finetune.checkpoint import format
from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.run import writer
from finetune.training.evaluator import Evaluator
from finetune.training.stopping import StopRequest
from finetune.training.trainer import train
from tests.support import tiny
from tests.support.launch import (
    ROOT,
    assert_same_tensors,
    metric,
    newest,
    run,
    run_cases,
    train_command,
    weights,
)
from utils import export


def steps_saved(run_dir):
    return sorted(format.checkpoints(Path(run_dir)))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def stopped(zoo, tmp_path):
    config = zoo.config(tmp_path / "run", max_steps=6, ckpt_freq=1, num_ckpt_keep=2, no_eval=True)
    run_cases(1, [config | {"stop_after": 2}])
    return config


# Output


@pytest.mark.parametrize("kind", ["pipe", "terminal", "full disk", "closed"])
def test_output_that_fails_stops_nothing(zoo, tmp_path, monkeypatch, before_step, kind):
    ours, theirs = pty.openpty() if kind == "terminal" else os.pipe()
    with open(theirs, "w") as stream, monkeypatch.context() as patch:

        def break_it():
            os.close(ours)
            if kind == "closed":
                stream.close()
            if kind == "full disk":
                with open("/dev/full", "w") as full:
                    os.dup2(full.fileno(), theirs)

        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        before_step(2, break_it)
        run(zoo.config(tmp_path / "run", sample_prompts=["a"], sample_max_tokens=1))
    assert steps_saved(tmp_path / "run") == [3] and (tmp_path / "run/report.html").exists()


@pytest.mark.slow
def test_ctrl_c_that_also_ends_tee_saves(zoo, tmp_path):
    command = train_command(zoo.config(tmp_path / "run", max_steps=10**5))
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT)
    try:
        next(line for line in process.stdout if line.startswith(b"step 2/"))
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert steps_saved(tmp_path / "run") == metric(tmp_path / "run", "step")[-1:]


def test_metrics_wait_until_they_can_be_written_and_the_report_only_warns(
    zoo, tmp_path, before_step, capsys
):
    rows = tmp_path / "run/metrics.train.jsonl"

    def block():
        rows.rename(tmp_path / "rows")
        rows.symlink_to("/dev/full")
        (tmp_path / "run/report.html/in the way").mkdir(parents=True)

    before_step(2, block)
    before_step(4, lambda: (tmp_path / "rows").replace(rows))
    assert metric(run(zoo.config(tmp_path / "run", max_steps=4)), "step") == [1, 2, 3, 4]
    err = capsys.readouterr().err
    assert err.count("No space left on device") == 1 and "There is no report" in err


# When to save


@pytest.mark.parametrize("minutes, saved", [(None, [3, 6]), (30, [5, 6]), (0, [6])])
def test_a_run_saves_by_the_clock(zoo, tmp_path, monkeypatch, before_step, minutes, saved):
    clock, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 60 * sum(skipped))
    before_step(2, lambda: skipped.append(10))
    before_step(3, lambda: skipped.append(6))
    before_step(5, lambda: skipped.append(14.5))
    keys = {} if minutes is None else {"ckpt_minutes": minutes}
    config = zoo.config(tmp_path / "run", max_steps=6, log_freq=100, no_eval=True, **keys)
    assert steps_saved(run(config)) == saved


@pytest.mark.slow
def test_rank_0_decides_for_all_when_to_save(zoo, tmp_path):
    timed = zoo.config(tmp_path / "timed", ckpt_minutes=1e-6, quiet=True)
    best = zoo.config(tmp_path / "best", eval_freq=1, max_steps=2, quiet=True)
    run_cases(2, [timed, best])
    assert steps_saved(tmp_path / "timed") == [1, 2, 3] and steps_saved(tmp_path / "best") == [1, 2]


def test_unplanned_checkpoints_leave_room_for_the_last(zoo, tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=220_000))
    assert steps_saved(run(zoo.config(tmp_path / "run", ckpt_minutes=1e-9, eval_freq=1))) == [3]
    err = capsys.readouterr().err
    assert "ckpt_minutes asks for is left out" in err and "a new best, is left out" in err


def test_a_new_best_is_saved_and_named(zoo, tmp_path, capsys):
    # It is soon memorised. Its copies make the micro-batches large, and so the evaluations quick.
    one_row = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(1) * 24)
    optim = {"lr": 0.01, "schedule": "constant"}
    keys = {"max_steps": 20, "eval_freq": 1, "num_ckpt_keep": 1, "optim": optim}
    held_out = tiny.write_jsonl(tmp_path / "b.jsonl", tiny.chats(150, seed=1))
    data = {"instruct_data": one_row, "eval_instruct_data": held_out}
    keys |= {"batch_size": 6, "share_prefixes": False, "checkpoint": False}
    run_dir = run(zoo.config(tmp_path / "run", data=data, **keys))
    losses = metric(run_dir, "eval_loss", "eval")
    best = losses.index(min(losses))
    assert 0 < best < 20 and steps_saved(run_dir) == [best, 20]
    out = capsys.readouterr().out
    path = format.checkpoint_path(run_dir, best)
    assert f"Best checkpoint: {path}" in out and "Worse than" not in out
    assert f"finetune generate --checkpoint {path}" in out and "python -m" not in out


def test_worse_than_the_base_is_said(zoo, tmp_path, capsys):
    unlike = [tiny.chat(word, "^" * 40) for word in tiny.WORDS]
    data = {
        "instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("q", "~" * 40)]),
        "eval_instruct_data": tiny.write_jsonl(tmp_path / "b.jsonl", unlike),
    }
    config = zoo.config(tmp_path / "run", data=data, optim__lr=0.1, lora__train_embeddings=True)
    losses = metric(run(config), "eval_loss", "eval")
    verdict = f"Worse than the base model: loss {losses[1]:.4f} against {losses[0]:.4f}"
    assert verdict in capsys.readouterr().out


def test_the_last_step_is_saved_before_it_is_evaluated(zoo, tmp_path, monkeypatch, before_step):
    def out_of_memory(*_):
        raise MemoryError

    config = zoo.config(tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Out of memory"):
        before_step(3, lambda: patch.setattr(Evaluator, "answers", out_of_memory))
        run(config)
    assert steps_saved(tmp_path / "run") == [3]
    assert metric(run(config), "step", "eval") == [0, 3]
    loss = format.read_manifest(newest(tmp_path / "run"))["eval_loss"]
    assert loss == metric(tmp_path / "run", "eval_loss", "eval")[-1]


# The base


def test_a_base_that_moves_costs_only_the_serving_files(zoo, tmp_path, before_step, capsys):
    model = shutil.copytree(zoo.hf(), tmp_path / "model")
    before_step(1, lambda: model.rename(tmp_path / "moved"))
    config = zoo.config(tmp_path / "run", model, save_adapters=False)
    checkpoint = newest(run(config))
    assert os.listdir(checkpoint) == ["state"]
    assert f"finetune export --checkpoint {checkpoint}" in capsys.readouterr().err
    moved = str(tmp_path / "moved")
    out = tmp_path / "out"
    export.main([f"--checkpoint={checkpoint}", "--model", moved, "--format=hf", f"--out={out}"])
    run(config | {"model_id_or_path": moved})
    assert_same_tensors(
        load_file(checkpoint / "hf/model.safetensors"), load_file(out / "model.safetensors"), 0
    )


@pytest.mark.parametrize("during_the_merge", [False, True])
def test_an_overwritten_base_is_not_merged_in(
    zoo, tmp_path, before_step, monkeypatch, capsys, during_the_merge
):
    model = shutil.copytree(zoo.hf(), tmp_path / "model")
    other = {name: t + 1 for name, t in load_file(model / "model.safetensors").items()}
    write = writer.write_in_base_format

    def overwrite():
        save_file(other, model / "model.safetensors", {"format": "pt"})

    def overwrite_then_write(*arguments):
        overwrite()
        write(*arguments)

    if during_the_merge:
        monkeypatch.setattr(writer, "write_in_base_format", overwrite_then_write)
    else:
        before_step(2, overwrite)
    checkpoint = newest(run(zoo.config(tmp_path / "run", model, save_adapters=False)))
    assert "model.safetensors has changed since this run loaded it" in capsys.readouterr().err
    assert os.listdir(checkpoint) == ["state"] and format.read_manifest(checkpoint)["step"] == 3


# What the user does to checkpoints


def test_serving_files_are_the_users_to_edit_or_move(tmp_path, stopped, capsys):
    (tmp_path / "run/checkpoints/checkpoint_000002/peft/adapter_config.json").write_text("{}")
    run_cases(1, [stopped | {"stop_after": 3}])
    (newest(tmp_path / "run") / "peft").rename(tmp_path / "served")
    run(stopped)
    out, err = capsys.readouterr()
    assert out.count("Resuming from") == 2 and "000002\n" in out and "000003\n" in out
    assert "damaged" not in err and steps_saved(tmp_path / "run") == [5, 6]


def test_an_unwritable_checkpoints_folder_is_found_before_training(zoo, tmp_path):
    config = zoo.config(tmp_path / "run", no_ckpt=True)
    run_cases(1, [config | {"stop_after": 1}])
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "unmounted/disk")
    with pytest.raises(UserError, match="checkpoints can't be written"):
        run(config | {"no_ckpt": False})
    assert metric(tmp_path / "run", "step") == [1]


def test_another_runs_checkpoint_is_refused(zoo, tmp_path, stopped):
    other = run(stopped | {"run_dir": str(tmp_path / "other")})
    shutil.copytree(newest(other), format.checkpoint_path(tmp_path / "run", 6))
    its_id = json.loads((other / "run.json").read_text())["id"]
    refusal = f"checkpoint_000006 was saved by run {its_id}.*Move it out"
    with pytest.raises(UserError, match=refusal):
        run(stopped)
    with pytest.raises(UserError, match=refusal):
        export.main(["--checkpoint", stopped["run_dir"], "--format=peft", f"--out={tmp_path}/out"])


def test_a_folder_in_a_checkpoints_way_is_set_aside(zoo, tmp_path, before_step):
    before_step(2, lambda: (tmp_path / "run/checkpoints/checkpoint_000003/x").mkdir(parents=True))
    assert format.read_manifest(newest(run(zoo.config(tmp_path / "run"))))["step"] == 3
    assert list(tmp_path.glob("run/checkpoints/checkpoint_000003.other-*/x"))


def test_pruning_reads_no_manifest_again(zoo, tmp_path, monkeypatch):
    read, reads = format.read_manifest, []

    def counted(path, verify=True):
        reads.append(path)
        return read(path, verify)

    monkeypatch.setattr(format, "read_manifest", counted)
    run(zoo.config(tmp_path / "run", max_steps=8, ckpt_freq=1, num_ckpt_keep=6, no_eval=True))
    assert steps_saved(tmp_path / "run") == [3, 4, 5, 6, 7, 8]
    assert len(reads) == 2 * 6  # at the end: for the summary, and for the result in run.json


# A live run's folder


@pytest.mark.parametrize("step", [2, 4])
def test_a_run_whose_folder_is_taken_leaves_it_alone(zoo, tmp_path, before_step, capsys, step):
    config = zoo.config(tmp_path / "run", max_steps=4)
    other = run(zoo.config(tmp_path / "other", max_steps=4, seed=1))
    theirs = {}

    def replace():
        wait_until(lambda: any(tmp_path.glob("run/tb/*")))
        shutil.rmtree(tmp_path / "run")
        theirs.update(files_in(shutil.copytree(other, tmp_path / "run")))

    before_step(step, replace)
    rescued = train(config_from(config), CpuRuntime()).run_dir
    assert files_in(tmp_path / "run") == theirs
    assert f"--run_dir {rescued}" in capsys.readouterr().err
    assert steps_saved(rescued) == sorted({step, 4})
    whole = run(config | {"run_dir": str(tmp_path / "whole")})
    assert_same_tensors(weights(run(config | {"run_dir": str(rescued)})), weights(whole), 0)


def test_a_folder_that_is_removed_during_the_last_write(zoo, tmp_path, monkeypatch, before_step):
    write = format.write_part

    def remove_first(*arguments):
        monkeypatch.setattr(format, "write_part", write)
        wait_until(lambda: any(tmp_path.glob("run/tb/*")))
        shutil.rmtree(tmp_path / "run")
        write(*arguments)

    monkeypatch.setattr(format, "write_part", remove_first)
    stop = StopRequest()
    before_step(2, stop.request)
    config = config_from(zoo.config(tmp_path / "run"))
    rescued = train(config, CpuRuntime(), stop=stop).run_dir
    assert steps_saved(rescued) == [2] and not (tmp_path / "run").exists()


def test_a_run_that_loses_only_its_lock_file_stays(zoo, tmp_path, before_step):
    before_step(2, (tmp_path / "run/.lock").unlink)
    assert steps_saved(run(zoo.config(tmp_path / "run"))) == [3]
