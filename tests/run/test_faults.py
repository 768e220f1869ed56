"""Each fault is caused for real, and the same command then continues."""

import json
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.backends.cpu import CPU
from finetune.checkpoint import format
from finetune.errors import UserError
from tests.support import tiny
from tests.support.launch import (
    ROOT,
    assert_identical,
    assert_same_tensors,
    config_file,
    execute,
    free_port,
    metric,
    newest,
    run,
    run_cases,
    run_file,
    train_command,
    weights,
)
from tests.support.processes import kill_tree, last_step, start, wait_for
from utils import export


def long_run(zoo, run_dir, steps=28, **changes):
    """With dropout, shuffling and two weighted sources, over several epochs."""
    second = tiny.write_jsonl(Path(run_dir).parent / "second.jsonl", tiny.chats(11, 9))
    settings = dict(
        max_steps=steps,
        lora__dropout=0.2,
        data__instruct_data=f"{zoo.train}:2,{second}",
        ckpt_freq=4,
        eval_freq=8,
    )
    return zoo.config(run_dir, **settings | changes)


@pytest.fixture(scope="module")
def unbroken(zoo, tmp_path_factory):
    """Trained in fresh interpreters. The broken runs are forked, and must match it."""
    config = long_run(zoo, tmp_path_factory.mktemp("unbroken") / "run")
    execute(train_command(config, 2), fresh=True)
    return Path(config["run_dir"])


@pytest.mark.parametrize("kills, steps", [(2, 28), pytest.param(20, 60, marks=pytest.mark.slow)])
@pytest.mark.extended
def test_sigkill_at_random_moments_changes_no_bit(zoo, tmp_path, unbroken, kills, steps):
    if steps != last_step(unbroken):
        unbroken = tmp_path / "unbroken"
        execute(train_command(long_run(zoo, unbroken, steps), 2))
    assert metric(unbroken, "epoch")[-1] > steps / 20
    rng, run_dir = random.Random(kills), tmp_path / "run"
    command, interrupted_saves = train_command(long_run(zoo, run_dir, steps), 2), 0
    for number, step in enumerate(sorted(rng.sample(range(1, steps - 10), kills))):
        launched, rows = time.time(), run_dir / "metrics.train.jsonl"
        process = start(command, tmp_path / "log")
        wait_for(
            lambda: (
                rows.exists() and rows.stat().st_mtime > launched and last_step(run_dir) >= step  # noqa: B023
            ),
            process,
        )
        if number % 2:
            time.sleep(rng.random() * 0.1)
        else:
            wait_for(lambda: any(run_dir.glob("checkpoints/.*.partial/state")), process)
        kill_tree(process)
        interrupted_saves += any(run_dir.glob("checkpoints/.*.partial"))
        for checkpoint in format.checkpoints(run_dir).values():
            format.read_manifest(checkpoint)
    execute(command)
    assert_identical(run_dir, unbroken)
    assert interrupted_saves and not any(run_dir.glob("checkpoints/.*"))


@pytest.mark.slow
def test_max_restarts_recovers_by_itself(zoo, tmp_path, unbroken):
    process = start(
        train_command(long_run(zoo, tmp_path / "run"), 2, "--max-restarts", "1"), tmp_path / "log"
    )
    wait_for(lambda: last_step(tmp_path / "run") >= 14, process)
    psutil.Process(process.pid).children()[-1].kill()
    assert process.wait(240) == 0 and "Resuming from" in (tmp_path / "log").read_text()
    assert_identical(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_two_nodes_without_shared_files_recover_when_one_is_killed(zoo, tmp_path, unbroken):
    """The second node has only the config: every relative path there is missing."""
    for node in ("first", "second"):
        (tmp_path / node).mkdir()
    config = long_run(zoo, tmp_path / "first/run")
    shutil.copy(zoo.train, tmp_path / "first/train.jsonl")
    shutil.copytree(zoo.hf(), tmp_path / "first/model")
    path, port = config_file(config), free_port()
    relative = [
        "--run_dir",
        "run",
        "--model_id_or_path",
        "model",
        "--data.instruct_data",
        "train.jsonl:2,second.jsonl",
    ]

    def agent(node, rank):
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nnodes",
            "2",
            "--nproc-per-node",
            "1",
            "--node-rank",
            str(rank),
            "--max-restarts",
            "2",
        ]
        command = [
            sys.executable,
            *launcher,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            str(port),
            "-m",
            "finetune.train",
            str(path),
            *relative,
        ]
        env = os.environ | {
            "SHARDTUNE_CACHE": str(tmp_path / f"{node}-cache"),
            "PYTHONPATH": str(ROOT),
        }
        return start(command, tmp_path / f"{node}.log", cwd=tmp_path / node, env=env)

    first, second = agent("first", 0), agent("second", 1)
    try:
        wait_for(lambda: last_step(tmp_path / "first/run") >= 14, first, second)
        kill_tree(second)
        second = agent("second", 1)
        assert (first.wait(240), second.wait(240)) == (0, 0)
    finally:
        for process in (first, second):
            if process.poll() is None:
                kill_tree(process)
    assert_identical(tmp_path / "first/run", unbroken)
    assert "Resuming from" in (tmp_path / "first.log").read_text() and not any(
        (tmp_path / "second").iterdir()
    )


def test_signals_save_and_exit_and_a_live_run_is_not_shared(zoo, tmp_path):
    config, run_dir = long_run(zoo, tmp_path / "run", 10**5, ckpt_freq=0), tmp_path / "run"
    for number, ranks in ((signal.SIGINT, 0), (signal.SIGUSR1, 0), (signal.SIGTERM, 2)):
        before = last_step(run_dir)
        process = start(
            train_command(config | {"num_microbatches": 1 if ranks else 2}, ranks), tmp_path / "log"
        )
        wait_for(lambda: last_step(run_dir) > before + 1, process)  # noqa: B023
        with pytest.raises(UserError, match="a live run is using"):
            run(config)
        process.send_signal(number)
        assert process.wait(60) == (
            1 if ranks else 128 + number
        )  # torchrun has its own status for a signal
        assert format.read_manifest(newest(run_dir))["step"] == last_step(run_dir)
        assert (
            f"Stopped by {number.name} after step {last_step(run_dir)}"
            in (tmp_path / "log").read_text()
        )
    assert metric(run_dir, "step") == list(range(1, last_step(run_dir) + 1))


@pytest.fixture
def stopped(zoo, tmp_path):
    config = zoo.config(tmp_path / "run", max_steps=8, ckpt_freq=2, num_ckpt_keep=None)
    run_cases(1, [config | {"stop_after": 6}])
    return config


@pytest.mark.parametrize(
    "file", ["state/part_000/__0_0.distcp", "state/part_000/.metadata", "state/manifest.json"]
)
def test_a_damaged_checkpoint_is_passed_over(zoo, tmp_path, stopped, capsys, file):
    path = newest(tmp_path / "run") / file
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    run(stopped)
    out, err = capsys.readouterr()
    assert (
        "checkpoint_000006 is damaged" in err
        and "Resuming from" in out
        and "checkpoint_000004\n" in out
    )
    assert_identical(tmp_path / "run", run(stopped | {"run_dir": str(tmp_path / "whole")}))


def test_a_checkpoint_index_that_would_run_code_is_refused(tmp_path, stopped):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (newest(tmp_path / "run") / "state/part_000/.metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="not a checkpoint of ours"):
        weights(tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_a_different_run_is_refused_with_the_differences(zoo, tmp_path, stopped):
    def contents():
        """But for the record of the latest launch."""
        run_dir = tmp_path / "run"
        files = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
        del files[run_dir / "run.log"]
        files[run_dir / "run.json"] = record = run_file(run_dir)
        for key in ("status", "error", "signal", "started_at", "ended_at"):
            del record[key]
        return files

    before = contents()
    other = zoo.config(
        tmp_path / "run",
        zoo.hf("llama3"),
        max_steps=1,  # more would extend it
        optim__lr=0.5,
        num_microbatches=2,
        data__instruct_data=zoo.eval,
    )
    with pytest.raises(UserError) as refusal:
        run(other)
    for difference in (
        "optim.lr was 0.003, and is now 0.5",
        "max_steps",
        "packs per step",
        "training data",
        "model weights",
        "model config",
    ):
        assert difference in str(refusal.value)
    assert contents() == before
    moved = shutil.copytree(zoo.hf(), tmp_path / "moved")
    run(stopped | {"model_id_or_path": str(moved), "log_freq": 2, "checkpoint": False})


def test_someone_elses_run_folder_is_refused(zoo, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(UserError, match="no run of ours"):
        run(zoo.config(tmp_path))


def test_a_write_that_fails_keeps_the_last_checkpoint(tmp_path, stopped):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    result = execute(
        train_command(stopped | {"num_ckpt_keep": 1}), check=False, preexec_fn=small_files
    )
    assert (
        result.returncode == 1
        and "checkpoint_000008: File too large" in result.stderr
        and "Traceback" not in result.stderr
    )
    assert sorted(path.name[-1] for path in (tmp_path / "run/checkpoints").iterdir()) == [
        "2",
        "4",
        "6",
    ]
    run(stopped)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_or_read_only_disk_is_found_before_training(zoo, small_disk):
    with pytest.raises(UserError, match="needs .* MiB, and the disk has 2.0 MiB free"):
        run(zoo.config(small_disk / "run", lora__rank=256))
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(UserError, match="can't be written .Read-only"):
        run(zoo.config(small_disk / "run"))


def test_a_disk_that_fills_during_training_loses_nothing(zoo, tmp_path, small_disk):
    config = zoo.config(small_disk / "run", max_steps=150, ckpt_freq=10, num_ckpt_keep=1)
    process = start(train_command(config), tmp_path / "log")
    wait_for(lambda: format.checkpoints(small_disk / "run"), process)
    with open(small_disk / "filler", "wb", buffering=0) as filler:
        filler.write(bytes(shutil.disk_usage(small_disk).free - 30_000))
    assert process.wait(120) == 1
    log = (tmp_path / "log").read_text()
    assert "No space left on device. Free some space" in log and "Traceback" not in log
    (small_disk / "filler").unlink()
    assert metric(run(config), "step") == list(range(1, 151))


def test_a_run_folder_under_a_file_is_refused(zoo, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="can't be written"):
        run(zoo.config(tmp_path / "file/run"))


def test_bad_input_ends_every_rank_with_one_message(zoo, tmp_path):
    config = zoo.config(
        tmp_path / "run", data__instruct_data=tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": ""}])
    )
    result = execute(train_command(config, 2), check=False, timeout=90)
    assert (
        result.returncode
        and result.stderr.count("a.jsonl, line 1") == 1
        and "finetune/" not in result.stderr
    )


def test_an_error_on_one_rank_ends_all_with_its_message(zoo, tmp_path):
    script = tmp_path / "second_rank_has_no_cache.py"
    script.write_text(
        "import os\nfrom finetune import command, train\n"
        "if os.environ['RANK'] == '1':\n"
        f"    os.environ.update(SHARDTUNE_CACHE={str(script / 'cache')!r}, LOCAL_RANK='0')\n"
        "command.run(train.main)\n"
    )
    command = train_command(zoo.config(tmp_path / "run"), 2)
    result = execute([*command[:-3], script, command[-1]], check=False, timeout=90)
    assert (
        result.returncode
        and result.stderr.count("error: ") == 1
        and "[rank 1] error: " in result.stderr
    )
    assert "Not a directory" in result.stderr and "finetune/" not in result.stderr


@pytest.mark.parametrize("ranks", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_non_finite_step_is_named_and_never_saved(zoo, tmp_path, ranks):
    model = shutil.copytree(zoo.hf(), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][tiny.tokenizer().convert_tokens_to_ids("~")] = torch.nan
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    records = tiny.chats(40)
    records[29] = tiny.chat("a~", "b")
    data = {
        "instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", records),
        "instruct": {"shuffle": False},
    }
    config = zoo.config(tmp_path / "run", model, data=data, no_eval=True, num_epochs=1, ckpt_freq=1)
    result = execute(train_command(config, ranks), check=False)
    assert result.returncode and result.stderr.count("non-finite loss") == 1
    assert "a.jsonl, line 30" in result.stderr and result.stderr.count("a.jsonl, line") < 6
    assert f"Step {format.read_manifest(newest(tmp_path / 'run'))['step'] + 1} has" in result.stderr
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


@pytest.mark.parametrize("fused", [True, False])
def test_a_non_finite_gradient_leaves_weights_and_moments_alone(fused):
    from finetune.config.sections import OptimConfig
    from finetune.engine.optimizer import Optimizer, Rates
    from tests.support.engines import ARGS, engine_for

    engine = engine_for(ARGS, replace(CPU, fused_optimizer=fused))
    optimizer, before = (
        Optimizer(engine, OptimConfig(), 1.0),
        {name: p.detach().clone() for name, p in engine.trainable.items()},
    )
    for parameter in engine.trainable.values():
        parameter.grad = torch.full_like(parameter, torch.nan)
    optimizer.step(torch.tensor(torch.nan), torch.tensor(False), Rates(0.1, 0.1, 0.9))
    assert_same_tensors(engine.trainable, before, 0)
    assert (
        not any(moment.any() for moment in optimizer.moments["exp_avg"].values())
        and not optimizer.counters()["updates"]
    )


def test_running_out_of_memory_gives_the_plans_advice(zoo, tmp_path):
    def little_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))

    config = zoo.config(tmp_path / "run", batch_size=2000, static_shapes=True, checkpoint=False)
    result = execute(train_command(config), check=False, preexec_fn=little_memory)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert (
        result.stderr.count("batch_size: 1, num_microbatches: 2000") == 2
        and "Out of memory" in result.stderr
    )
    run(zoo.config(tmp_path / "run"))  # with no checkpoint yet, other settings start afresh


def test_training_does_not_wait_for_the_write(zoo, tmp_path, monkeypatch):
    write = format.write_part

    def slow_disk(*args):
        wait_for(lambda: last_step(tmp_path / "run") == 5)
        write(*args)

    monkeypatch.setattr(format, "write_part", slow_disk)
    monkeypatch.setattr("finetune.run.saving.PART_BYTES", 30_000)
    config = zoo.config(tmp_path / "run", max_steps=5, ckpt_freq=3)
    run(config)
    assert len(list(newest(tmp_path / "run").glob("state/part_*"))) > 2
    whole = weights(tmp_path / "run")
    shutil.rmtree(
        newest(tmp_path / "run")
    )  # step 3 was written after steps 4 and 5 had changed the weights
    assert_same_tensors(weights(run(config)), whole, 0)


def test_the_version_1_run_folder_resumes_and_exports(tmp_path, monkeypatch):
    """Never regenerate this fixture. A new format version gets a fixture of its own."""
    from finetune.train import main
    from tests.support.reference import their_eval_loss

    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1"))
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 1
    export.main(["--checkpoint", "run", "--model", "model", "--format", "hf", "--out", "merged"])
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained("merged")
    assert their_eval_loss(tiny.load_hf("merged"), "eval.jsonl", tokenizer) == pytest.approx(
        metric("run", "eval_loss", "eval")[-1], abs=1e-5
    )
    assert (
        last_step("run") == 3
        and main(["config.yaml"]) == 0
        and main(["config.yaml", "--run_dir", "fresh"]) == 0
    )
    assert metric("run") == pytest.approx(metric("fresh"), abs=1e-5) and last_step("run") == 6
    assert_same_tensors(weights("run"), weights("fresh"))


def test_a_signal_saves_before_an_evaluation_and_the_resumed_run_makes_it_up(zoo, tmp_path):
    config = zoo.config(tmp_path / "run", max_steps=4, eval_freq=2)
    run_cases(1, [config | {"stop_after": 2}])
    assert metric(tmp_path / "run", "step", "eval") == [0]
    assert_identical(run(config), run(config | {"run_dir": str(tmp_path / "whole")}))
