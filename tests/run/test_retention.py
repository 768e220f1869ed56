"""Which checkpoints a run keeps. All but the last test prune copies of one run's checkpoints."""

import shutil

import pytest

from finetune.checkpoint import format, locating
from finetune.errors import UserError
from finetune.run.writer import Retention
from tests.support import tiny
from tests.support.launch import (
    assert_same_tensors,
    metric,
    newest,
    run,
    run_cases,
    run_file,
    weights,
)


@pytest.fixture(scope="module")
def every_step(zoo, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("every-step") / "run"
    return run(zoo.config(run_dir, max_steps=8, ckpt_freq=1, num_ckpt_keep=None, no_eval=True))


class Replay:
    """A run folder that gets the checkpoints of a finished run one by one, and prunes them."""

    def __init__(self, source, path):
        self.source = source
        self.path = shutil.copytree(source, path, ignore=shutil.ignore_patterns("checkpoints"))
        self.retention = Retention(path, run_file(path)["id"])
        self.step = 0

    def advance(self, last_step, keep):
        """Returns the steps whose checkpoints are left after `last_step`."""
        for step in range(self.step + 1, last_step + 1):
            path = format.checkpoint_path(self.path, step)
            shutil.copytree(format.checkpoint_path(self.source, step), path)
            self.retention.manifests[path] = format.read_manifest(path)
            self.retention.prune(keep, [])
        self.step = last_step
        return sorted(format.checkpoints(self.path))


@pytest.fixture
def replay(every_step, tmp_path):
    return Replay(every_step, tmp_path / "run")


def test_a_read_only_checkpoint_is_kept_whole_with_one_warning(replay, capsys):
    def files_in(folder):
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    replay.advance(2, keep=2)
    old = format.checkpoint_path(replay.path, 1)
    before = files_in(old)
    (old / "peft").chmod(0o555)
    assert replay.advance(6, keep=2) == [1, 5, 6] and files_in(old) == before
    assert capsys.readouterr().err.count(f"Keeping {old}, since it is read-only") == 1


def test_a_checkpoint_is_not_pruned_from_under_its_reader(replay):
    place = format.checkpoint_path(replay.path, 1)
    replay.advance(1, keep=1)
    want = weights(replay.path)
    assert locating.find(replay.path) == place
    replay.advance(3, keep=1)
    tensors = format.read_tensors(place, "weights")
    assert replay.advance(6, keep=1) == [1, 6]
    assert_same_tensors({name: lazy.load() for name, lazy in tensors.items()}, want, 0)
    del tensors
    assert replay.advance(8, keep=1) == [8]
    with pytest.raises(UserError, match="has just been removed.*Give the run folder"):
        format.read_tensors(place, "weights")


def test_a_reader_that_comes_too_late_takes_the_newer_checkpoint(replay, monkeypatch):
    replay.advance(2, keep=2)
    hold = format.hold

    def rotate_first(path):
        monkeypatch.setattr(format, "hold", hold)
        replay.advance(6, keep=2)
        hold(path)

    monkeypatch.setattr(format, "hold", rotate_first)
    assert locating.find(replay.path).name == "checkpoint_000006"


def test_retention_keeps_the_best_and_whatever_is_not_ours(zoo, tmp_path):
    one_row = tiny.write_jsonl(
        tmp_path / "a.jsonl", tiny.chats(1)
    )  # soon memorised, so evaluation gets worse again
    settings = dict(
        max_steps=20,
        ckpt_freq=1,
        eval_freq=1,
        num_ckpt_keep=1,
        optim={"lr": 0.01, "schedule": "constant"},
    )
    config = zoo.config(tmp_path / "run", data__instruct_data=one_row, **settings)
    run_cases(1, [config | {"stop_after": 1}])
    (newest(tmp_path / "run") / "notes.txt").touch()
    for name in ("checkpoint_000000", "mine"):
        (tmp_path / "run/checkpoints" / name).mkdir()
    losses = metric(run(config), "eval_loss", "eval")[1:]
    best = losses.index(min(losses)) + 1
    assert 1 < best < 20
    assert (
        sorted(format.checkpoints(tmp_path / "run")) == [0, 1, best, 20]
        and (tmp_path / "run/checkpoints/mine").exists()
    )
