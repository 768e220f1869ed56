"""The console script, and the installed package."""

import shutil
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from finetune.errors import abandoned_a_call
from tests.support import tiny
from tests.support.launch import ROOT, config_file, execute, metric, torchrun
from tests.support.reference import their_eval_loss
from utils.cli import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, monkeypatch, capsys):
    from utils import cli

    abandoned_a_call.clear()  # or an earlier test's timeout would end this process soon after
    monkeypatch.setattr(sys, "argv", ["finetune", name, "--help"])
    with pytest.raises(SystemExit) as exit_:
        cli.main()
    assert exit_.value.code == 0 and "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(flag):
    program = "from utils.cli import main; main()"
    imports = execute([sys.executable, "-X", "importtime", "-c", program, flag]).stderr
    assert " finetune.command\n" in imports
    assert not [name for name in ("torch", "numpy", "pydantic") if f" {name}\n" in imports]


def lend_what_is_required(site_packages):
    """Links to this environment's copy of each package that an install without extras brings."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [Requirement(text) for text in [*project["dependencies"], "pip"]]
    seen = set()
    while wanted:
        requirement = wanted.pop()
        if str(requirement) in seen:
            continue
        seen.add(str(requirement))
        package = metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / top).exists():
                (site_packages / top).symlink_to(package.locate_file(top))
        for own in map(Requirement, package.requires or []):
            extras = ["", *requirement.extras]
            if not own.marker or any(own.marker.evaluate({"extra": name}) for name in extras):
                wanted.append(own)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@pytest.mark.extended
def test_an_install_without_extras_trains_and_exports_from_an_empty_folder(
    zoo, tmp_path, monkeypatch, source
):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it may name this checkout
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
    lend_what_is_required(next(venv.glob("lib/*/site-packages")))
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
    said = execute([*train, config], cwd=work).stdout
    assert "shardtune[plots]" in said and "shardtune[tensorboard]" in said
    before, after = metric(tmp_path / "run", "eval_loss", "eval")
    verdict = f"the base model: loss {after:.4f} against {before:.4f}"
    assert verdict in (tmp_path / "run/report.html").read_text()
    (work / "utils.py").write_text("raise SystemExit('a user file shadowed the package')")
    export = [venv / "bin/finetune", "export", "--checkpoint", tmp_path / "run", "--out", "merged"]
    refused = execute([*export, "--format", "gguf"], cwd=work, check=False)
    assert refused.returncode == 1 and "pip install 'shardtune[gguf]'" in refused.stderr
    execute([*export, "--format", "hf"], cwd=work)
    loss = their_eval_loss(tiny.load_hf(work / "merged"), zoo.eval, tiny.tokenizer())
    assert loss == pytest.approx(metric(tmp_path / "run", "eval_loss", "eval")[-1], abs=1e-5)
