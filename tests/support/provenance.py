"""A run whose checkpoints record what made them, and what each kind of export holds of that."""

import json
from pathlib import Path

import gguf
from safetensors import safe_open

from finetune.config.parsing import config_from
from finetune.config.secrets import public_dict
from finetune.files import file_digest
from finetune.weights import state
from tests.support.launch import newest, run


def recorded_run(config):
    """Gives the run's folder. Where training recorded no provenance, this adds one."""
    checkpoint = newest(run(config))
    manifest = state.read_manifest(checkpoint)
    if "provenance" not in manifest:
        recipe = manifest["recipe"]
        data = Path(config["data"]["instruct_data"])
        files = [{"name": data.name, "sha256": file_digest(data)}]
        source = {"key": "data.instruct_data", "source": str(data), "files": files}
        manifest["provenance"] = {
            "versions": {"shardtune": "0.1.0"},
            "base": {
                "name": recipe["base"],
                "commit": recipe["base_record"]["commit"],
                "fingerprint": recipe["fingerprint"],
            },
            "data": [source | {"dataset": None, "revision": None}],
            "config": public_dict(config_from(config)),
            "labels": config.get("labels", {}),
        }
        state.write_manifest(checkpoint, manifest)
    return Path(config["run_dir"])


def provenance_in(path):
    """Read with each format's own library."""
    if path.is_dir():
        return json.loads((path / "shardtune.json").read_text())["provenance"]
    if path.suffix == ".gguf":
        return json.loads(gguf.GGUFReader(path).get_field("shardtune.provenance").contents())
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["shardtune.provenance"])
