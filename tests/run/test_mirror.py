"""A run's copy in a bucket, or in another folder, and resuming from it."""

import errno
import json
import os
import shutil
import signal
import threading
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import pytest

from finetune import api
from finetune.backends.cpu import CpuRuntime
from finetune.checkpoint import format
from finetune.config.parsing import config_from
from finetune.config.request import grid
from finetune.errors import DifferentRun, MissingFile, Unavailable, UserError
from finetune.run.folder import RunFolder
from finetune.run.launch import Launch
from finetune.run.mirror.remote import RemoteRun
from finetune.run.mirror.uploading import Uploader
from finetune.training.stopping import StopOnSignal, StopRequest
from finetune.training.trainer import train
from finetune.weights.opening import open_base
from tests.support.launch import (
    assert_identical,
    assert_same_tensors,
    execute,
    newest,
    run,
    run_cases,
    run_file,
    train_command,
    weights,
)
from tests.support.processes import kill_tree, start, wait_for
from tests.support.s3 import serve_bucket


@pytest.fixture
def bucket(monkeypatch):
    with serve_bucket(monkeypatch) as served:
        yield served


def mirrored(zoo, run_dir, mirror, **changes):
    settings = dict(max_steps=8, ckpt_freq=2, eval_freq=4, lora__dropout=0.2)
    return zoo.config(run_dir, mirror=mirror and str(mirror), **settings | changes)


@pytest.fixture(scope="module")
def unbroken(zoo, tmp_path_factory):
    return run(mirrored(zoo, tmp_path_factory.mktemp("unbroken") / "run", None))


def run_until(config, step, before_step):
    stop = StopRequest()
    before_step(step, stop.request)
    assert train(config_from(config), CpuRuntime(), stop=stop).step == step


@pytest.fixture
def launch(unbroken, tmp_path):
    """A launch on a copy of the finished run, which has its checkpoints without any training."""
    run_dir = shutil.copytree(unbroken, tmp_path / "run")
    with closing(RunFolder(run_dir)) as folder, closing(Launch(folder)) as launch:
        yield launch


def contents(folder):
    skipped = ("run.log", ".lock")  # the log goes on to say that the run is mirrored
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in skipped]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_killed_during_an_upload_resumes_on_a_new_machine(
    zoo, tmp_path, bucket, unbroken, ranks
):
    config = mirrored(zoo, tmp_path / "run", f"{bucket.url}/run")
    if ranks > 1:
        unbroken = tmp_path / "unbroken"
        run_cases(ranks, [mirrored(zoo, unbroken, None, quiet=True)])
    run_cases(ranks, [config | {"stop_after": 2, "quiet": True}])
    is_uploading, killed = threading.Event(), threading.Event()

    def hang_halfway(method, path):
        if method == "PUT" and "state/part_001" in path and not killed.is_set():
            is_uploading.set()
            killed.wait()
            return 400

    bucket.intercept = hang_halfway
    process = start(train_command(config, ranks if ranks > 1 else 0), tmp_path / "log")
    try:
        wait_for(is_uploading.is_set, process)
        kill_tree(process)
    finally:
        killed.set()
    there = bucket.files("run")
    begun = {name.split("/")[1] for name in there if name.startswith("checkpoints/")}
    whole = {name.split("/")[1] for name in there if name.endswith("manifest.json")}
    assert whole == {"checkpoint_000002"} and len(begun) == 2
    assert json.loads(bucket.store.cat(f"{bucket.name}/run/run.json"))["status"] == "live"

    shutil.rmtree(tmp_path / "run")
    run_cases(ranks, [config | {"quiet": True}])
    assert "Fetching step 2 from" in (tmp_path / "run/run.log").read_text()
    assert_identical(tmp_path / "run", unbroken)
    assert json.loads(bucket.store.cat(f"{bucket.name}/run/run.json")) == run_file(tmp_path / "run")


def test_a_mirror_is_a_run_folder_with_the_same_checkpoints(zoo, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/mine.yaml").write_text("wandb: {key: hush}")
    config = mirrored(
        zoo, tmp_path / "run", tmp_path / "far", num_ckpt_keep=2, keep_optimizer=False
    )
    run(config)
    here = contents(tmp_path / "run")
    del here["mine.yaml"]
    assert contents(tmp_path / "far") == here
    assert list(format.checkpoints(tmp_path / "far")) == [8, 6]
    assert run_file(tmp_path / "far")["mirror"] == {"step": 8, "error": None}

    shutil.rmtree(tmp_path / "run")
    run(config)  # a finished run comes back, and what was not fetched stays
    assert list(format.checkpoints(tmp_path / "run")) == [8]
    assert list(format.checkpoints(tmp_path / "far")) == [8, 6]
    assert run_file(tmp_path / "run")["result"]["step"] == 8


def test_a_checkpoint_that_is_damaged_there_is_passed_over_and_replaced(
    zoo, tmp_path, unbroken, before_step, capsys
):
    config = mirrored(zoo, tmp_path / "run", tmp_path / "far")
    run_until(config, 6, before_step)
    shutil.rmtree(tmp_path / "run")
    damaged = format.checkpoint_path(tmp_path / "far", 6)
    (damaged / "state/part_000/__0_0.distcp").write_bytes(b"cut short")
    run(config)
    assert "Step 6 is damaged" in capsys.readouterr().err
    assert_identical(tmp_path / "run", unbroken)
    format.read_manifest(damaged)


def test_a_machine_that_is_behind_takes_up_what_another_has_done(
    zoo, tmp_path, unbroken, before_step, capsys
):
    first, second = (mirrored(zoo, tmp_path / name, tmp_path / "far") for name in "ab")
    run_until(first, 1, before_step)
    run_until(second, 5, before_step)
    capsys.readouterr()
    run(first)
    assert "checkpoint_000005" in capsys.readouterr().out
    assert_identical(tmp_path / "a", unbroken)
    log = (tmp_path / "far/run.log").read_text()
    assert [log.count(f"step {step}/8") for step in (1, 5, 8)] == [1, 1, 1]


def test_a_failing_store_is_reported_and_retried(zoo, tmp_path, bucket, launch, capsys):
    launch.look_at_mirror(config_from(mirrored(zoo, tmp_path / "run", f"{bucket.url}/run")))
    bucket.intercept = lambda method, path: 403
    launch.start_mirroring()
    wait_for(lambda: "is not up to date" in (tmp_path / "run/run.log").read_text())
    bucket.intercept = lambda method, path: None
    launch.ended(stopped_by=0)
    said = capsys.readouterr()
    assert said.err.count("is not up to date") == 1 and "works again" in said.out
    assert "checkpoints/checkpoint_000008/state/manifest.json" in bucket.files("run")


@pytest.mark.slow
def test_a_store_that_stays_down_costs_only_a_warning(
    zoo, tmp_path, bucket, unbroken, before_step, capsys
):
    config = mirrored(zoo, tmp_path / "run", f"{bucket.url}/run")
    before_step(1, lambda: setattr(bucket, "intercept", lambda method, path: 403))
    run_until(config, 3, before_step)
    run(config)
    assert "run the same command to try again" in capsys.readouterr().err
    assert_identical(tmp_path / "run", unbroken)
    standing = run_file(tmp_path / "run")
    assert standing["status"] == "finished" and "PermissionError" in standing["mirror"]["error"]
    with pytest.raises(Unavailable):  # it may hold the run, so a new machine does not start anew
        run(config | {"run_dir": str(tmp_path / "new")})

    bucket.intercept = lambda method, path: None
    run(config)
    assert run_file(tmp_path / "run")["mirror"] == {"step": 8, "error": None}


def test_a_mirror_that_is_not_this_runs_is_refused_and_left_alone(zoo, tmp_path, unbroken):
    far = Path(shutil.copytree(unbroken, tmp_path / "far"))
    before = contents(far)
    with pytest.raises(DifferentRun, match="seed was 0"):
        run(mirrored(zoo, tmp_path / "run", far, seed=1))
    assert run_file(tmp_path / "run")["status"] == "failed"
    run(mirrored(zoo, tmp_path / "run", None, seed=1, max_steps=1))  # nothing of it stayed here
    with pytest.raises(DifferentRun, match="holds another run"):
        run(mirrored(zoo, tmp_path / "run", far, seed=1, max_steps=1))
    assert contents(far) == before
    (far / "run.json").unlink()
    with pytest.raises(UserError, match="but no run of ours"):
        run(mirrored(zoo, tmp_path / "other", far))
    with pytest.raises(UserError, match="lies in run_dir"):
        run(mirrored(zoo, tmp_path / "other", tmp_path / "other/copy"))


def test_a_bucket_that_does_not_exist_is_named_and_not_made(zoo, tmp_path, bucket):
    with pytest.raises(MissingFile, match="mirror: s3://mistyped/run"):
        run(mirrored(zoo, tmp_path / "run", "s3://mistyped/run"))
    assert "mistyped" not in bucket.store.ls("", refresh=True)


def test_a_server_without_bulk_deletes_is_written_pruned_and_resumed_from(
    zoo, tmp_path, bucket, unbroken, before_step
):
    bucket.takes_bulk_deletes = False
    config = mirrored(zoo, tmp_path / "run", f"{bucket.url}/run", num_ckpt_keep=1, no_eval=True)
    run_until(config | {"ckpt_freq": 0}, 3, before_step)
    shutil.rmtree(tmp_path / "run")
    run(config | {"ckpt_freq": 0})
    assert "Fetching step 3 from" in (tmp_path / "run/run.log").read_text()
    assert_same_tensors(weights(tmp_path / "run"), weights(unbroken), 0)
    assert run_file(tmp_path / "run")["mirror"] == {"step": 8, "error": None}
    assert list(format.checkpoints(tmp_path / "run")) == [8]
    assert bucket.files("run") == sorted([*contents(tmp_path / "run"), "run.log"])


@pytest.mark.parametrize("refused", ["listing", "reading", "replacing", "removing"])
def test_the_probe_finds_each_call_that_a_store_refuses(bucket, refused):
    written = set()

    def refuse(method, path):
        is_bucket = path.strip("/") == bucket.name
        calls = {
            "listing": method == "GET" and is_bucket,
            "reading": method == "GET" and not is_bucket,
            "replacing": method == "PUT" and path in written,
            "removing": method == "DELETE",
        }
        if method == "PUT":
            written.add(path)
        return 403 if calls[refused] else None

    remote = RemoteRun(f"{bucket.url}/run")
    remote.probe()
    assert bucket.files("run") == []
    bucket.intercept = refuse
    with pytest.raises(PermissionError):
        remote.probe()


def test_the_probe_finds_a_store_that_ignores_an_overwrite(tmp_path):
    with mock.patch.object(RemoteRun, "write"), pytest.raises(OSError, match="does not read back"):
        RemoteRun(str(tmp_path)).probe()
    assert not list(tmp_path.iterdir())


def test_a_folder_never_shows_a_file_half_written(tmp_path):
    def fill_the_disk(path, content):
        Path(path).write_bytes(content[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    remote = RemoteRun(str(tmp_path))
    remote.write("run.json", b"whole")
    pipe_file = "fsspec.implementations.local.LocalFileSystem.pipe_file"
    with mock.patch(pipe_file, side_effect=fill_the_disk), pytest.raises(OSError):
        remote.write("run.json", b"another")
    assert remote.read("run.json") == b"whole"


@pytest.mark.parametrize(
    "url",
    [
        "hf://owner/model/run",
        "sftp://me:hush@127.0.0.1:1/run",
        "ftp://127.0.0.1:1/run",
        "http://127.0.0.1:1/run",
        "memory://run",
        "zip://run::far.zip",
        "simplecache::file://far",
        "simplecache::far",
    ],
)
def test_a_store_that_cannot_keep_a_mirror_is_refused_before_any_request(
    zoo, tmp_path, monkeypatch, url
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("finetune.run.mirror.remote.open_store", None)
    for launch in (
        lambda: run(mirrored(zoo, tmp_path / "run", url)),
        lambda: api.train(model=zoo.hf(), data=zoo.train, run_dir=tmp_path / "new", mirror=url),
    ):
        with pytest.raises(UserError, match="can't hold a mirror. Give a folder") as refusal:
            launch()
        assert "hush" not in str(refusal.value)


def test_a_later_launch_takes_the_mirror_over(zoo, tmp_path, launch, capsys):
    far = tmp_path / "far"
    launch.look_at_mirror(config_from(mirrored(zoo, tmp_path / "run", far)))
    far.mkdir(exist_ok=True)
    (far / "run.json").write_text(json.dumps(run_file(tmp_path / "run") | {"launch": 2}))
    launch.start_mirroring()
    launch.ended(stopped_by=0)
    assert "mirrored no further" in capsys.readouterr().err and not format.checkpoints(far)


def test_an_upload_that_is_cut_short_leaves_no_manifest_and_resumes(tmp_path, unbroken):
    far = tmp_path / "far"
    uploader = Uploader(RemoteRun(str(far)), keep=None)
    with mock.patch.object(RemoteRun, "commit", side_effect=OSError), pytest.raises(OSError):
        uploader.upload(unbroken)
    assert list(far.rglob("*.distcp")) and not list(far.rglob("manifest.json"))
    assert not run_file(far)["finished"]
    uploader.upload(unbroken)
    assert contents(far) == contents(unbroken)


def test_each_run_of_a_sweep_has_a_mirror_of_its_own(zoo, tmp_path):
    _, points = grid(mirrored(zoo, tmp_path, "s3://bucket/runs/"), [("seed", [1, 2])], "config")
    assert [dict(point.flags)["mirror"] for point in points] == [
        "s3://bucket/runs/seed=1",
        "s3://bucket/runs/seed=2",
    ]


def test_a_signal_does_not_cut_the_last_upload_short(zoo, tmp_path, bucket):
    signalled = threading.Event()

    def signal_during_the_last_upload(method, path):
        if "report.html" in path and not signalled.is_set():
            signalled.set()
            os.kill(os.getpid(), signal.SIGINT)

    bucket.intercept = signal_during_the_last_upload
    config = mirrored(zoo, tmp_path / "run", f"{bucket.url}/run", max_steps=1)
    train(config_from(config), CpuRuntime(), stop=StopOnSignal())
    there = json.loads(bucket.store.cat(f"{bucket.name}/run/run.json"))
    assert signalled.is_set() and there["status"] == "finished"


def test_what_is_fetched_is_what_the_mirror_holds_by_then(zoo, tmp_path, unbroken, before_step):
    """Tokenizing and the weights' download lie between the first look and the fetching."""
    first, second = (
        mirrored(zoo, tmp_path / name, tmp_path / "far", num_ckpt_keep=1, no_eval=True)
        for name in "ab"
    )
    run_until(first, 2, before_step)

    def open_slowly(model):
        run_until(first, 6, before_step)
        return open_base(model)

    train(config_from(second), CpuRuntime(), open_base=open_slowly)
    assert "Fetching step 6" in (tmp_path / "b/run.log").read_text()
    assert_same_tensors(weights(tmp_path / "b"), weights(unbroken), 0)


def test_a_launch_that_did_not_see_the_mirror_spoils_no_later_work(
    zoo, tmp_path, before_step, monkeypatch
):
    # Containers can share a host name and a pid, and start in the same second.
    stopped_clock = mock.Mock(now=mock.Mock(return_value=datetime.now(UTC)))
    monkeypatch.setattr("finetune.run.launch.datetime", stopped_clock)
    far = tmp_path / "far"
    first, second = (mirrored(zoo, tmp_path / name, far) for name in "ab")
    run_until(first, 2, before_step)
    run(second)
    before = contents(far)
    with mock.patch.object(RemoteRun, "probe", side_effect=FileNotFoundError):
        run_until(first, 4, before_step)
    assert (
        contents(far) == before and "Another launch" in run_file(tmp_path / "a")["mirror"]["error"]
    )


def test_a_fetch_that_fails_leaves_no_finished_run(zoo, tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path / "far")
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(RemoteRun, "download", side_effect=full), pytest.raises(OSError):
        run(mirrored(zoo, tmp_path / "b", tmp_path / "far"))
    left = run_file(tmp_path / "b")
    assert (left["finished"], left["status"], left["error"]["kind"]) == (False, "failed", "disk")


def test_a_new_machine_takes_the_chosen_settings_from_the_mirror(zoo, tmp_path):
    keys = {"model": zoo.hf(), "data": zoo.train, "mirror": tmp_path / "far", "device": "cpu"}
    api.train(run_dir=tmp_path / "a", max_steps=1, lora={"rank": 3}, sample_prompts=[], **keys)
    again = api.train(run_dir=tmp_path / "b", **keys)
    assert_same_tensors(weights(again.run_dir), weights(tmp_path / "a"), 0)


@pytest.mark.parametrize(("mirror", "cause"), [("run/far", "lies in"), ("notes.txt", "is a file")])
def test_no_config_is_chosen_for_a_mirror_in_the_wrong_place(zoo, tmp_path, mirror, cause):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=cause):
        api.train(
            model=zoo.hf(), data=zoo.train, run_dir=tmp_path / "run", mirror=tmp_path / mirror
        )
    assert not (tmp_path / "run/config.yaml").exists()


def test_a_mirrors_login_reaches_no_file(zoo, tmp_path, capsys):
    with pytest.raises(UserError, match="takes no login"):
        run(mirrored(zoo, tmp_path / "run", "s3://me:hush@bucket/run"))
    api.init(zoo.hf(), zoo.train, tmp_path / "c.yaml", mirror="sftp://me:hush@127.0.0.1/runs")
    assert "hush" not in "".join(capsys.readouterr())
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


_FAILING_RANK = """
import os, time
from finetune import command, train
from finetune.run.mirror.remote import RemoteRun
from finetune.training.loop import Stepper
step, upload = Stepper.train, RemoteRun.upload_file
RemoteRun.upload_file = lambda *arguments: time.sleep(0.5) or upload(*arguments)
if os.environ["RANK"] == "1":
    Stepper.train = lambda self, own: 1 / 0 if own.number == 6 else step(self, own)
command.run(train.main)
"""


@pytest.mark.slow
def test_another_ranks_failure_is_recorded_and_waits_for_the_upload(zoo, tmp_path):
    (tmp_path / "failing.py").write_text(_FAILING_RANK)
    config = mirrored(zoo, tmp_path / "run", tmp_path / "far")
    *launcher, _, _, path = train_command(config, 2)
    assert execute([*launcher, tmp_path / "failing.py", path], check=False).returncode == 1
    there = run_file(tmp_path / "far")
    assert there["status"] == "failed" and there["error"]["kind"] == "internal"
    assert "ZeroDivisionError" in there["error"]["message"]
    assert list(format.checkpoints(tmp_path / "far")) == list(format.checkpoints(tmp_path / "run"))
    assert format.read_manifest(newest(tmp_path / "far"))["step"] >= 2


def test_extending_a_finished_run_keeps_its_final_checkpoint_here_and_there(zoo, tmp_path):
    def steps_after(machine, max_steps):
        settings = dict(max_steps=max_steps, ckpt_freq=1, num_ckpt_keep=1, no_eval=True)
        run_dir = run(zoo.config(tmp_path / machine, mirror=str(tmp_path / "mirror"), **settings))
        return [sorted(format.checkpoints(folder)) for folder in (run_dir, tmp_path / "mirror")]

    assert steps_after("first", 2) == [[2], [2]]
    assert steps_after("first", 4) == [[2, 4], [2, 4]]
    assert steps_after("second", 6) == [[4, 6], [2, 4, 6]]
