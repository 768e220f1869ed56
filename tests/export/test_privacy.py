"""Nothing private reaches a tracker or an export. Every byte that they hold is searched."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pytest

from finetune import api
from finetune.errors import UserError
from finetune.weights import lineage
from finetune.weights.opening import open_base
from finetune.weights.provenance import shareable
from tests.support import tiny
from tests.support.launch import newest, run
from tests.support.serving import exported, extended
from utils import merge_lora

PRIVATE = "confidential"  # in the name of every local file, and in the data


@pytest.fixture(scope="module")
def run_dir(zoo, tmp_path_factory):
    import mlflow  # noqa: F401  (on a busy machine, these take longer than a run waits)
    import wandb

    root = tmp_path_factory.mktemp(PRIVATE)
    original = shutil.copytree(zoo.hf(), root / f"{PRIVATE}-original")
    base = extended(original, root / f"{PRIVATE}-base", ["Größenplan"])
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"_name_or_path": str(base)}))
    rows = [tiny.chat(f"{PRIVATE} {number}", "stone") for number in range(8)]
    files = [tiny.write_jsonl(root / f"{PRIVATE}-{number}.jsonl", rows) for number in range(3)]
    config = zoo.config(
        root / f"{PRIVATE}-run",
        base,
        max_steps=1,
        data={"instruct_data": files[0], "eval_instruct_data": files[1:]},
        sample_prompts=[f"{PRIVATE} 1"],
        sample_max_tokens=1,
        labels={"team": "search", "from": f"see {root}/a"},
        wandb={"project": "p", "offline": True},
        mlflow={"tracking_uri": (root / "mlruns").as_uri(), "experiment_name": "e"},
    )
    yield run(config)
    wandb.teardown()


def assert_nothing_private(content, run_dir):
    for text in (PRIVATE, str(run_dir.parent.parent), str(Path.cwd()), sys.prefix):
        assert text.encode() not in content, text


def bytes_in(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert files
    return b"".join(file.name.encode() + file.read_bytes() for file in files)


def test_wandb_gets_the_settings_and_nothing_private(run_dir):
    (folder,) = run_dir.glob("wandb/offline-run-*")
    sent = bytes_in(*folder.glob("run-*.wandb"), folder / "files")  # what `wandb sync` uploads
    assert_nothing_private(sent, run_dir)
    assert socket.gethostname().encode() not in sent and b"pytest" not in sent
    assert not list((folder / "files").iterdir())
    for text in (b"seq_len", b"search", b"eval/eval_loss.source_2"):
        assert text in sent


def test_mlflow_gets_the_settings_and_nothing_private(run_dir):
    (folder,) = (path.parent for path in run_dir.parent.glob("mlruns/*/*/params"))
    # The store notes where it keeps a run's artifacts, which is its own place.
    sent = bytes_in(folder).replace((folder / "artifacts").as_uri().encode(), b"")
    assert_nothing_private(sent, run_dir)
    assert (folder / "params/optim.lr").read_text() == "0.003"
    assert json.loads((folder / "params/labels").read_text()) == {"team": "search"}
    assert (folder / "metrics/eval.eval_loss.source_2").exists()


@pytest.mark.parametrize("kind", ["peft", "hf", "mistral", "gguf", "ollama"])
def test_an_export_holds_nothing_private(run_dir, tmp_path, capsys, kind):
    out = exported(tmp_path / "out", kind, "--checkpoint", run_dir)
    assert_nothing_private(bytes_in(out), run_dir)
    assert "1 label(s)" in capsys.readouterr().err


def test_nor_does_any_other_model_that_is_written(run_dir, tmp_path):
    base = run_dir.parent / f"{PRIVATE}-base"
    for name in ("merged", "merged.safetensors"):
        flags = [f"--initial_model_ckpt={base}", f"--lora_ckpt={run_dir}"]
        merge_lora.main([*flags, f"--dump_ckpt={tmp_path / name}"])
    extended(base, tmp_path / "extended", ["Zeitplan"])
    assert_nothing_private(bytes_in(tmp_path, newest(run_dir) / "peft"), run_dir)


def test_text_under_a_key_that_is_not_listed_stays_at_home():
    config = {"seq_len": 8, "new": PRIVATE, "data": {"prompt": PRIVATE, "header": [PRIVATE]}}
    assert shareable({"config": config}) == {"config": {"seq_len": 8, "data": {}}}


def test_an_export_finds_its_base_on_this_machine_only(zoo, run_dir, tmp_path, monkeypatch):
    adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    merged = exported(tmp_path / "hf", "hf", "--checkpoint", adapter)
    original = lineage.before_extension(open_base(str(merged)))
    assert lineage.name_of(original) == str(run_dir.parent / f"{PRIVATE}-original")
    scores = api.evaluate(adapter, zoo.eval, loss_only=True, out=tmp_path / "scores.json")
    assert [model["role"] for model in scores["models"]] == ["base", "original", "checkpoint"]

    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "another machine's"))
    with pytest.raises(UserError, match="does not name its base. Give --model"):
        exported(tmp_path / "again", "hf", "--checkpoint", adapter)
    base = run_dir.parent / f"{PRIVATE}-base"
    exported(tmp_path / "again", "hf", "--checkpoint", adapter, "--model", base)


def test_a_path_in_a_templates_text_is_pointed_out(zoo, tmp_path, capsys):
    base = shutil.copytree(zoo.hf(), tmp_path / "base")
    (base / "chat_template.jinja").write_text(f"{{# from {base} #}}{tiny.TEMPLATE}")
    exported(tmp_path / "out", "hf", "--model", base)
    assert f"holds the local path {base}" in capsys.readouterr().err
