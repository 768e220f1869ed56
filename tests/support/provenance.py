"""A run whose checkpoints record what made them, and what each kind of export holds of that."""

import json

import gguf
from safetensors import safe_open


def provenance_in(path):
    """Read with each format's own library."""
    if path.is_dir():
        return json.loads((path / "shardtune.json").read_text())["provenance"]
    if path.suffix == ".gguf":
        return json.loads(gguf.GGUFReader(path).get_field("shardtune.provenance").contents())
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["shardtune.provenance"])
