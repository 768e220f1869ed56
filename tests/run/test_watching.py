"""The trackers through their real clients, and the report in a real browser."""

import json
import os
import pty
import re
import resource
import shutil
import struct
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.run.trackers import Trackers
from tests.support.launch import ROOT, execute, metric, newest, run, run_cases, train_command
from utils import report

SECRET = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(scope="module")
def resumed(zoo, tmp_path_factory):
    """Stopped after step 5, and resumed from step 3, so that two steps run twice."""
    root = tmp_path_factory.mktemp("tracked")
    config = zoo.config(
        root / "run",
        max_steps=6,
        ckpt_freq=3,
        eval_freq=3,
        wandb={"project": "p", "offline": True, "key": SECRET},
        mlflow={"tracking_uri": (root / "mlruns").as_uri(), "experiment_name": "e"},
    )
    run_cases(1, [config | {"stop_after": 5}], env={})
    shutil.rmtree(newest(root / "run"))
    result = execute([*train_command(config), "--wandb.key", SECRET])
    assert "failed" not in result.stderr and SECRET not in result.stdout + result.stderr
    return root / "run"


def test_tensorboard_holds_each_step_once(resumed):
    events = EventAccumulator(str(resumed / "tb")).Reload()
    assert (
        [event.step for event in events.Scalars("train.loss")]
        == [1, 2, 3, 4, 5, 6]
        == metric(resumed, "step")
    )
    for tag, values in (
        ("train.grad_norm", metric(resumed, "grad_norm")),
        ("eval.eval_loss", metric(resumed, "eval_loss", "eval")),
    ):
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(values)


def test_mlflow_continues_the_same_run(resumed, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    client = MlflowClient((resumed.parent / "mlruns").as_uri())
    (only,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    history = sorted(
        (entry.step, entry.value)
        for entry in client.get_metric_history(only.info.run_id, "train.loss")
    )
    assert history == list(enumerate(metric(resumed), 1)) and only.info.status == "FINISHED"


def only_mlflow_run(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (only,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    return only


def test_mlflow_hears_how_a_launch_ended_and_every_key_whole(zoo, tmp_path, before_step):
    def fail():
        raise UserError("a fault")

    uri = (tmp_path / "mlruns").as_uri()
    labels = {"note": "long " * 1500}
    config = zoo.config(
        tmp_path / "run",
        labels=labels,
        mlflow={"tracking_uri": uri, "experiment_name": "e"},
        wandb={"key": SECRET},
    )
    import mlflow  # noqa: F401  (on a busy machine, this takes longer than a run waits)

    run_cases(1, [config | {"stop_after": 1}])
    assert only_mlflow_run(uri).info.status == "KILLED"
    before_step(2, fail)
    with pytest.raises(UserError, match="a fault"):
        run(config)
    assert only_mlflow_run(uri).info.status == "FAILED"
    params = only_mlflow_run(uri).data.params
    assert params["optim.lr"] == "0.003" and params["data.instruct.shuffle"] == "true"
    assert json.loads(params["labels"] + params["labels.2"]) == labels
    assert SECRET not in str(params)


def test_mlflow_in_a_database(zoo, tmp_path):
    pytest.importorskip("alembic")
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    from mlflow import MlflowClient

    MlflowClient(uri).create_experiment("e", str(tmp_path / "artifacts"))
    run(zoo.config(tmp_path / "run", mlflow={"tracking_uri": uri, "experiment_name": "e"}))
    assert only_mlflow_run(uri).data.metrics["train.step"] == 3


def test_a_database_without_its_packages_is_refused_before_training(zoo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "alembic", None)
    tracker = {"tracking_uri": f"sqlite:///{tmp_path}/mlflow.db", "experiment_name": "e"}
    with pytest.raises(UserError, match=r"pip install .shardtune\[mlflow]"):
        run(zoo.config(tmp_path / "run", mlflow=tracker))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_in_tensorboard_is_one_warning(zoo, tmp_path, capsys):
    import tensorboard.summary.writer.record_writer  # noqa: F401  (before files are limited)

    config = config_from(zoo.config(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        trackers = Trackers(config, tmp_path, "id", first_step=0)
        for step in range(100):
            trackers.log("train", {"step": step, "loss": 1.0})
        trackers.close("finished")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert "TensorBoard failed" in line and "File too large" in line


def wandb_history(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""  # LevelDB's log format, in blocks of 32 KiB
    while at + 7 <= len(content):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        length, kind = struct.unpack_from("<HB", content, at + 4)
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            yield {
                item.key or item.nested_key[0]: json.loads(item.value_json)
                for item in record.history.item
            }


def test_wandb_continues_the_same_run(resumed):
    files = sorted(resumed.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 2 and len({path.name for path in files}) == 1
    losses = {
        row["_step"]: row["train/loss"]
        for path in files
        for row in wandb_history(path)
        if "train/loss" in row
    }
    assert losses == dict(enumerate(metric(resumed), 1))


def test_no_file_holds_the_key(resumed):
    assert not [
        path
        for path in resumed.rglob("*")
        if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def test_a_failing_tracker_stops_nothing_and_shows_no_password(zoo, tmp_path, capsys):
    run_dir = run(
        zoo.config(
            tmp_path / "run",
            mlflow={"tracking_uri": "nosuch://me:hunter2@127.0.0.1/x", "experiment_name": "e"},
        )
    )
    err = capsys.readouterr().err
    assert "MLflow failed" in err and metric(run_dir, "step") == [1, 2, 3]
    assert "hunter2" not in err and not [
        p for p in run_dir.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()
    ]


def test_utilisation_is_logged_where_the_peak_is_known(
    zoo, tmp_path, monkeypatch, countable_products
):
    from torch.utils.flop_counter import FlopCounterMode

    monkeypatch.setattr("finetune.backends.runtime.Runtime.peak_flops", lambda _: 1e9)
    with FlopCounterMode(display=False) as counter:
        run_dir = run(
            zoo.config(
                tmp_path / "run",
                zoo.hf("llama-tied-deep"),
                max_steps=1,
                no_eval=True,
                checkpoint=False,
                lora__rank=1,
            )
        )
    claimed = metric(run_dir, "mfu")[0] * 1e9 * metric(run_dir, "step_seconds")[0]
    assert claimed == pytest.approx(counter.get_total_flops(), rel=0.25)


def test_a_terminal_gets_a_progress_bar(zoo, tmp_path):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(
        train_command(zoo.config(tmp_path / "run")), stdout=theirs, stderr=theirs, cwd=ROOT, env=env
    )
    os.close(theirs)
    shown = b""
    try:
        while chunk := os.read(ours, 4096):
            shown += chunk
    except OSError:
        os.close(ours)
    assert process.wait() == 0 and re.search(r"━.*3/3.*loss \d.*tokens/s.*left", shown.decode())


def test_the_report_in_a_browser(zoo, tmp_path, real_plots):
    browser = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not browser:
        pytest.skip("needs Chromium")
    markup = "<script>document.title='ran'</script><img src=x><b>bold</b>"
    run_cases(
        1,
        [
            zoo.config(
                tmp_path / "run",
                sample_prompts=[markup],
                sample_max_tokens=4,
                max_steps=9,
                stop_after=4,
            )
        ],
    )
    (tmp_path / "run/report.html").unlink()
    report.main([str(tmp_path / "run")])
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    options = [
        "--headless",
        *quiet,
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    page = execute(
        [browser, *options, "--dump-dom", (tmp_path / "run/report.html").as_uri()], timeout=120
    ).stdout
    tags = set(re.findall(r"<(\w+)", page))
    assert {"svg", "path", "table", "pre"} <= tags and not tags & {
        "script",
        "img",
        "b",
        "link",
        "iframe",
    }
    assert (
        "<title>run</title>" in page
        and "&lt;b&gt;bold&lt;/b&gt;" in page
        and "At step 4 of 9" in page
    )
    assert page.count("<svg") == 4 and not re.search(r"https?:|url\(|@import", page)
