"""Every export says what made it."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from finetune.checkpoint import format
from finetune.checkpoint.history import Checkpoint
from finetune.checkpoint.locating import open_model
from finetune.config.parsing import config_from
from finetune.errors import MissingFile
from finetune.io.files import file_digest
from finetune.run.writer import ServingFiles
from finetune.weights.provenance import shareable
from tests.support.launch import ROOT, newest, run
from tests.support.provenance import provenance_in
from tests.support.serving import exported
from utils import merge_lora

LABELS = {"ticket": 'é "7"\n}}', "round": 2}
V1 = ROOT / "tests/fixtures/v1"


def merge(base, adapter, out):
    arguments = ["--initial_model_ckpt", base, "--lora_ckpt", adapter, "--dump_ckpt", out]
    merge_lora.main(list(map(str, arguments)))
    return out


def recorded(run_dir):
    manifest = format.read_manifest(newest(run_dir))
    facts = {"step": manifest["step"], "eval_loss": manifest["eval_loss"]}
    return shareable(manifest["provenance"] | facts)


@pytest.fixture(scope="module")
def run_dir(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("provenance") / "run"
    return run(zoo.config(folder, labels=LABELS, max_steps=2))


@pytest.mark.parametrize("through_adapter", [False, True])
def test_every_format_records_it(zoo, run_dir, tmp_path, through_adapter):
    source = run_dir
    if through_adapter:
        source = exported(tmp_path / "adapter", "peft", "--checkpoint", run_dir)
        (source / "shardtune.json").unlink()  # the weights file is enough
    names = {"peft": "peft", "hf": "hf", "mistral": "mistral", "gguf": "m.gguf", "ollama": "ollama"}
    paths = [
        exported(tmp_path / name, kind, "--checkpoint", source) for kind, name in names.items()
    ]
    paths += [tmp_path / "peft/adapter_model.safetensors", tmp_path / "ollama/model.gguf"]
    paths += [merge(zoo.hf(), source, tmp_path / name) for name in ("merged", "m.safetensors")]
    paths += [exported(tmp_path / "converted.gguf", "gguf", "--model", tmp_path / "hf")]
    want = recorded(run_dir)
    assert (want["labels"], want["step"]) == (LABELS, 2) and want["eval_loss"] > 0
    assert want["data"][0]["files"][0]["sha256"] == file_digest(zoo.root / "train.jsonl")
    for path in paths:
        assert provenance_in(path) == want, path


@pytest.mark.parametrize("save_adapters", [True, False])
@pytest.mark.parametrize("in_mistrals_format", [True, False])
def test_a_checkpoints_serving_files_record_it(
    zoo, run_dir, tmp_path, in_mistrals_format, save_adapters
):
    model = zoo.hf()
    if in_mistrals_format:
        model = exported(tmp_path / "base", "mistral", "--model", model)
    path = shutil.copytree(newest(run_dir) / "state", tmp_path / "checkpoint/state").parent
    base, trained = open_model(str(model), path)
    config = config_from(zoo.config(tmp_path / "run", save_adapters=save_adapters))
    ServingFiles(config, base, trained.info).add_to(Checkpoint(path, format.read_manifest(path)))
    (folder,) = (folder for folder in path.iterdir() if folder.name != "state")
    is_one_file = in_mistrals_format and save_adapters
    want = recorded(run_dir)
    del want["eval_loss"]
    assert provenance_in(folder / "lora.safetensors" if is_one_file else folder) == want
    if is_one_file:
        bare = shutil.copy(model / "consolidated.safetensors", tmp_path)
        merged = merge(bare, folder / "lora.safetensors", tmp_path / "m.safetensors")
        assert provenance_in(merged) == want


def test_a_model_trained_again_keeps_the_first_runs_in_its_lineage(zoo, run_dir, tmp_path):
    first = exported(tmp_path / "first", "hf", "--checkpoint", run_dir)
    again = run(zoo.config(tmp_path / "run", first, max_steps=1, labels={"round": 3}))
    second = exported(tmp_path / "second", "hf", "--checkpoint", again)
    notes = json.loads((second / "shardtune.json").read_text())
    assert notes["provenance"]["labels"] == {"round": 3}
    assert notes["made_from"][-1]["provenance"] == recorded(run_dir)


def test_the_first_releases_checkpoint_gives_what_is_known(tmp_path):
    old = shutil.copytree(V1 / "run", tmp_path / "run")
    manifest = format.read_manifest(newest(old))
    out = exported(tmp_path / "peft", "peft", "--checkpoint", old, "--model", V1 / "model")
    got = provenance_in(out)
    assert (got["step"], got["eval_loss"]) == (manifest["step"], manifest["eval_loss"])
    assert got["base"]["fingerprint"] == manifest["recipe"]["fingerprint"]
    config = json.loads((old / "run.json").read_text())["config"]
    assert got["config"] == shareable({"config": config})["config"]
    assert got["config"]["lora"]["rank"] == config["lora"]["rank"]
    assert "versions" not in got and "data" not in got


def test_another_trainers_adapter_gives_only_its_base(zoo, run_dir, tmp_path):
    adapter = exported(tmp_path / "adapter", "peft", "--checkpoint", run_dir)
    (adapter / "shardtune.json").unlink()
    weights = adapter / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items()}, weights)
    out = exported(tmp_path / "hf", "hf", "--checkpoint", adapter, "--model", zoo.hf())
    assert provenance_in(out) == {"base": recorded(run_dir)["base"]}


def test_a_missing_checkpoint_is_of_that_kind(run_dir, tmp_path):
    for source in ([tmp_path / "none"], [tmp_path], [run_dir, "--step", "9"]):
        with pytest.raises(MissingFile):
            exported(tmp_path / "out", "hf", "--checkpoint", *source)
