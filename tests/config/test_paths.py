"""Paths as people type them: with ~, with variables, or looking like numbers."""

from operator import attrgetter
from pathlib import Path

import pytest

from finetune.config.parsing import load_config
from finetune.data.sources.source import sources_of
from finetune.errors import UserError
from finetune.io.files import cache_root

PATH_KEYS = ["run_dir", "model_id_or_path", "chat_template", "mlflow.tracking_uri"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SCRATCH", str(tmp_path / "home"))
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def load(*flags, run_dir="r"):
    text = f"model_id_or_path: m\nrun_dir: {run_dir}\ndata: {{data: 2025_12}}\nmax_steps: 1_000\n"
    Path("c.yaml").write_text(text + "mlflow: {experiment_name: 1.10}")
    return load_config(Path("c.yaml"), flags)


@pytest.mark.parametrize("start", ["~", "$SCRATCH", "${SCRATCH}"])
def test_every_path_is_expanded(home, monkeypatch, start):
    for key in PATH_KEYS:
        assert attrgetter(key)(load(f"--{key}", f"{start}/a")) == f"{home}/a"
    for name in ("a.txt", "b.txt"):
        (home / name).write_text("Text")
    sources = sources_of(load("--data.data", f"{start}/a.txt:3,{start}/b*").data)
    assert [source.files for source in sources] == [(home / "a.txt",), (home / "b.txt",)]
    monkeypatch.setenv("SHARDTUNE_CACHE", f"{start}/c")
    assert cache_root() == home / "c"


@pytest.mark.parametrize("name", ["UNSET", "EMPTY"])
@pytest.mark.parametrize("key", [*PATH_KEYS, "data.data"])
def test_a_variable_without_a_value_is_named(key, name):
    with pytest.raises(UserError, match=f"{key.split('.')[-1]} names the .* variable {name}"):
        sources_of(load(f"--{key}", f"${name}/a").data)


def test_a_dollar_that_is_no_variable_stays():
    Path("$SCRATCH/run").mkdir(parents=True)
    for key, text in (
        ("run_dir", "$SCRATCH/run"),
        ("run_dir", "runs/$5"),
        ("chat_template", "{% if 1 %}$UNSET{% endif %}"),
        ("mlflow.tracking_uri", "https://me:pa$UNSET@host"),
    ):
        assert attrgetter(key)(load(f"--{key}", text)) == text


@pytest.mark.parametrize("name", ["2026_01_31", "0x1F", "1.10", "007"])
def test_a_name_that_looks_like_a_number_stays_as_typed(name):
    config = load(run_dir=name)
    assert (config.run_dir, config.data.data) == (name, "2025_12")
    assert (config.mlflow.experiment_name, config.max_steps) == ("1.10", 1000)
