"""An adapter's AdapterInfo and provenance, kept in the metadata of its safetensors file."""

import json
from dataclasses import asdict
from pathlib import Path

from finetune.weights import provenance
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.tensors import read_metadata

_KEY = "shardtune"


def as_metadata(trained: Trained) -> dict[str, str]:
    return {_KEY: json.dumps(asdict(trained.info))} | provenance.as_metadata(trained.provenance)


def read_info(path: Path) -> AdapterInfo | None:
    """None for a file that another trainer wrote."""
    saved = read_metadata(path).get(_KEY)
    if not saved:
        return None
    return AdapterInfo(**json.loads(saved))
