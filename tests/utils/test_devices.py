"""`train --devices`, which starts torchrun itself, and `finetune.api`."""

import json
import signal
import sys
import threading

import pytest

from finetune import api, train
from finetune.errors import UserError
from tests.support.launch import config_file, execute, metric, run, torchrun
from tests.support.processes import last_step, start, wait_for


@pytest.mark.slow
def test_a_signal_reaches_the_ranks_and_the_run_goes_on_to_the_same_result(zoo, tmp_path):
    settings = dict(max_steps=60, records_per_step=4, checkpoint=False)
    config = zoo.config(tmp_path / "run", **settings)
    (tmp_path / "model.py").write_text("raise SystemExit('a user file shadowed the package')")
    command = [sys.executable, "-P", "-m", "finetune.train", config_file(config), "--devices", "2"]
    process = start(command, tmp_path / "log", cwd=tmp_path)
    wait_for(lambda: last_step(tmp_path / "run") >= 2, process)
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == 128 + signal.SIGUSR1
    said = (tmp_path / "log").read_text()
    assert "2 cpu rank(s)" in said and "Stopped by SIGUSR1" in said
    assert "Traceback" not in said and "torch/distributed" not in said
    result = api.train(config, devices=2)
    alone = run(zoo.config(tmp_path / "alone", **settings))
    assert metric(result.run_dir) == pytest.approx(metric(alone), abs=1e-4)


@pytest.mark.extended
def test_a_ranks_mistake_is_the_only_message(zoo, tmp_path, capfd):
    config = config_file(zoo.config(tmp_path / "run", data__instruct_data="missing.jsonl"))
    assert train.main([str(config), "--devices", "2"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "missing.jsonl does not exist" in line
    with pytest.raises(UserError, match="--devices takes a whole number"):
        train.main([str(config), "--devices", "two"])


@pytest.mark.slow
def test_under_torchrun_rank_0_writes_the_config(zoo, tmp_path):
    flags = ["--model", zoo.hf(), "--data", zoo.train, "--run_dir", tmp_path, "--max_steps", 2]
    execute([*torchrun(2), "-m", "--", "finetune.train", *flags])
    assert "2 x cpu" in (tmp_path / "config.yaml").read_text() and len(metric(tmp_path)) == 2


def test_the_api_twice_in_one_process_and_off_the_main_thread(zoo, tmp_path):
    config = zoo.config(tmp_path / "a")
    handler = signal.getsignal(signal.SIGINT)
    first = api.train(config_file(config), optim={"weight_decay": 0.0})
    results = []
    keys = {"optim.weight_decay": 0.0, "run_dir": tmp_path / "b"}
    thread = threading.Thread(target=lambda: results.append(api.train(config, **keys)))
    thread.start()
    thread.join()
    (second,) = results
    assert config == zoo.config(tmp_path / "a") and signal.getsignal(signal.SIGINT) is handler
    assert first.metrics["eval_loss"] == second.metrics["eval_loss"]
    assert first.checkpoint == first.best_checkpoint and first.checkpoint.is_dir()
    optim = json.loads((first.run_dir / "run.json").read_text())["config"]["optim"]
    assert (optim["lr"], optim["weight_decay"]) == (3e-3, 0)

    answers = api.generate(first, input=zoo.eval, output=tmp_path / "a.jsonl", max_tokens=3)
    merged = api.export(first, tmp_path / "merged")
    again = api.generate(model=merged, input=zoo.eval, output=tmp_path / "b.jsonl", max_tokens=3)
    assert answers == again and len(answers) == 7
    assert api.report(first, second, out=tmp_path / "both.html").exists()
    assert api.plan(config).fits and api.plan(config, memory=0.01).advice
    for mistake in (dict(seq_length=3), dict(optim={"lr": "fast"}), dict(devices=0)):
        with pytest.raises(api.UserError):
            api.train(config, **mistake)


@pytest.fixture
def as_in_a_terminal():
    """A shell's background job starts with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_in_the_api_saves_and_then_raises(zoo, tmp_path, as_in_a_terminal):
    def interrupt():
        wait_for(lambda: last_step(tmp_path / "run") >= 1)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        api.train(zoo.config(tmp_path / "run", max_steps=10_000))
    assert (tmp_path / f"run/checkpoints/checkpoint_{last_step(tmp_path / 'run'):06}").is_dir()
