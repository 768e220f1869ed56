"""The console script, and the installed package."""

import shutil
import sys
import sysconfig

import pytest

from tests.support import tiny
from tests.support.launch import ROOT, config_file, execute, metric, torchrun
from tests.support.reference import their_eval_loss
from utils.cli import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, monkeypatch, capsys):
    from utils import cli

    monkeypatch.setattr(sys, "argv", ["finetune", name, "--help"])
    with pytest.raises(SystemExit) as exit_:
        cli.main()
    assert exit_.value.code == 0 and "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains_and_merges_from_an_empty_folder(zoo, tmp_path, source):
    checkout, venv, work = tmp_path / "checkout", tmp_path / "venv", tmp_path / "work"
    for name in ("finetune", "model", "utils"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if source == "git":
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test"],
        ):
            execute(["git", *command], cwd=checkout)
    else:
        execute([sys.executable, "-m", "build", "--wheel"], cwd=checkout)
    execute([sys.executable, "-m", "venv", "--without-pip", venv])
    # The dependencies are borrowed, but not their folder's .pth files, and so not the checkout.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    python, target = (
        venv / "bin/python",
        f"git+{checkout.as_uri()}" if source == "git" else next(checkout.glob("dist/*.whl")),
    )
    execute(
        [python, "-m", "pip", "install", "--no-deps", "--ignore-installed", target], cwd=tmp_path
    )
    shutil.rmtree(checkout)
    work.mkdir()
    assert (
        str(venv)
        in execute([python, "-c", "import finetune; print(finetune.__file__)"], cwd=work).stdout
    )
    config = config_file(zoo.config(tmp_path / "run"))
    train = (
        [python, *torchrun(2)[1:], "-m", "finetune.train"]
        if source == "wheel"
        else [venv / "bin/finetune", "train"]
    )
    execute([*train, config], cwd=work)
    (work / "utils.py").write_text("raise SystemExit('a user file shadowed the package')")
    execute(
        [
            venv / "bin/finetune",
            "merge-lora",
            "--initial_model_ckpt",
            zoo.hf(),
            "--lora_ckpt",
            tmp_path / "run",
            "--dump_ckpt",
            "merged",
        ],
        cwd=work,
    )
    loss = their_eval_loss(tiny.load_hf(work / "merged"), zoo.eval, tiny.tokenizer())
    assert loss == pytest.approx(metric(tmp_path / "run", "eval_loss", "eval")[-1], abs=1e-5)
