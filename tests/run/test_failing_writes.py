"""Each write of a checkpoint and of each export fails in turn."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from finetune.checkpoint import format
from finetune.errors import UserError, explain
from finetune.io.files import atomic, write_text
from tests.support.launch import ROOT, assert_same_tensors, metric, newest, run, run_cases, weights
from utils import export, merge_lora


class Disk:
    """Counts what creates, renames or syncs a file under a folder, and fails one of those."""

    def __init__(self):
        self.folder = None
        self.left = 0
        self.failed = None
        sys.addaudithook(self.hear)

    def hear(self, event, arguments):
        if self.folder is None:
            return
        opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        makes_a_folder = event == "os.mkdir" and not os.path.exists(arguments[0])
        is_write = opens_to_write or makes_a_folder or event in ("os.rename", "os.link")
        if is_write and str(arguments[0]).startswith(self.folder):
            self.count(f"{event} {arguments[0]}")

    def count(self, what):
        self.left -= 1
        if self.left == 0:
            self.failed = what
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def failing(self, folder, number):
        sync = os.fsync

        def counted_sync(descriptor):
            path = os.path.realpath(f"/dev/fd/{descriptor}")
            if path.startswith(str(folder)):
                self.count(f"sync {path}")
            sync(descriptor)

        self.folder, self.left, self.failed = str(folder), number, None
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(os, "fsync", counted_sync)
                yield
        finally:
            self.folder = None


@pytest.fixture(scope="module")
def disk():
    return Disk()


@contextmanager
def files_up_to(size):
    """Cuts a write short, whichever library makes it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(path):
    if path.is_file():
        return {"": path.read_bytes()}
    files = [file for file in path.rglob("*") if file.is_file()]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def message_of(action, *arguments):
    try:
        action(*arguments)
    except Exception as error:
        assert explain(error), f"this would be a traceback: {error!r}"
        return explain(error)
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    "served, keys",
    [
        ("peft", {}),
        ("hf", {"save_adapters": False}),
        ("hf", {"lora__enable": False}),
        ("consolidated", {}),
    ],
)
def test_each_write_of_a_checkpoint(zoo, tmp_path, disk, capsys, served, keys):
    model = zoo.mistral()[0] if served == "consolidated" else zoo.hf()
    keys = keys | {"max_steps": 2, "num_ckpt_keep": 1, "lora__targets": ["wq"]}
    config = zoo.config(tmp_path / "stopped", model, **keys)
    run_cases(1, [config | {"stop_after": 1}])
    run_dir = tmp_path / "run"
    config["run_dir"] = str(run_dir)
    shutil.copytree(tmp_path / "stopped", run_dir)
    want = weights(run(config))
    want_served = contents(newest(run_dir) / served)
    want_losses = metric(run_dir, "eval_loss", "eval")

    endings = set()
    for number in itertools.count(1):
        shutil.rmtree(run_dir)
        shutil.copytree(tmp_path / "stopped", run_dir)
        capsys.readouterr()
        with disk.failing(run_dir / "checkpoints", number):
            message = message_of(run, config)
        if not disk.failed:
            break
        told = f"{message} {capsys.readouterr().err}"
        is_the_probe = number <= 2 and not message  # tempfile tries another way
        assert "No space left on device" in told or is_the_probe, disk.failed
        assert not list(run_dir.rglob("*.partial")), disk.failed
        for checkpoint in format.checkpoints(run_dir).values():
            format.read_manifest(checkpoint)
        if "serving" in disk.failed:
            assert not message and 2 in format.checkpoints(run_dir), disk.failed
        last = format.checkpoint_path(run_dir, 2)
        if (last / served).exists():
            assert contents(last / served) == want_served, disk.failed
        endings.add((last.exists(), (last / served).exists()))

        assert_same_tensors(weights(run(config)), want, 0)
        assert metric(run_dir, "step") == [1, 2]
        assert metric(run_dir, "eval_loss", "eval") == want_losses
        assert contents(last / served) == want_served, disk.failed
    assert number > 25 and endings == {(False, False), (True, False), (True, True)}


@pytest.fixture(scope="module")
def trained(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    models = {"hf": zoo.hf(), "native": zoo.mistral()[0]}
    return {
        name: (model, run(zoo.config(root / name, model, max_steps=1, no_eval=True)))
        for name, model in models.items()
    }


@pytest.mark.parametrize(
    "base, kind",
    [
        ("hf", "peft"),
        ("hf", "hf"),
        ("hf", "one file"),
        ("native", "mistral"),
        ("hf", "gguf"),
        pytest.param("native", "hf", marks=pytest.mark.slow),
        pytest.param("native", "gguf", marks=pytest.mark.slow),
    ],
)
@pytest.mark.quick_every(3)
def test_each_write_of_an_export(tmp_path, disk, trained, capsys, base, kind):
    model, run_dir = trained[base]
    out = tmp_path / "exports" / ("out.safetensors" if kind == "one file" else "out")

    def write():
        shutil.rmtree(out.parent, ignore_errors=True)
        if kind == "one file":
            inputs = ["--initial_model_ckpt", str(model), "--lora_ckpt", str(run_dir)]
            merge_lora.main([*inputs, "--dump_ckpt", str(out)])
        else:
            export.main(["--checkpoint", str(run_dir), "--format", kind, "--out", str(out)])

    write()
    want = contents(out)
    for number in itertools.count(1):
        with disk.failing(out.parent, number):
            message = message_of(write)
        if not disk.failed:
            break
        if message:
            assert "No space left on device. Free some space" in message, disk.failed
        else:
            assert disk.failed.startswith("os.link")  # for which a rename does as well
        assert list(out.parent.glob("*")) in ([], [out]), disk.failed
        assert not out.exists() or contents(out) == want, disk.failed
    assert number > 4 and contents(out) == want

    sizes = {len(content) for content in want.values()}
    for size in (max(sizes) // 2, *(size - 1 for size in sizes)):
        with files_up_to(size):
            message = message_of(write)
        assert message.startswith(str(out)) and "File too large" in message
        assert not list(out.parent.iterdir())


@pytest.mark.parametrize("folder", [True, False])
def test_of_two_writers_of_one_output_the_first_to_finish_wins_whole(tmp_path, folder):
    def write(partial, text):
        with (partial / "file" if folder else partial).open("a") as file:
            file.write(text)

    out = tmp_path / "out"
    with (
        pytest.raises(UserError, match="out was written by another command"),
        atomic(out, folder, new=True) as slow,
    ):
        write(slow, "slow ")
        with atomic(out, folder, new=True) as quick:
            write(quick, "quick")
            write(slow, "and ")
        write(slow, "late")
    assert list(contents(out).values()) == [b"quick"] and list(tmp_path.iterdir()) == [out]


def test_a_folder_that_is_removed_and_made_again_is_not_published(tmp_path):
    with pytest.raises(FileNotFoundError), atomic(tmp_path / "out", folder=True) as partial:
        (partial / "first").touch()
        shutil.rmtree(partial)
        partial.mkdir()
        (partial / "second").touch()
    assert not list(tmp_path.iterdir())


def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    code = (
        "import os, pathlib, signal, sys\nfrom finetune.io.files import atomic\n"
        "with atomic(pathlib.Path(sys.argv[1])):\n    os.kill(os.getpid(), signal.SIGKILL)"
    )
    killed = subprocess.run([sys.executable, "-c", code, tmp_path / "out"], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL and len(list(tmp_path.iterdir())) == 1
    write_text(tmp_path / "out", "whole")
    assert os.listdir(tmp_path) == ["out"]
