"""An adapter's AdapterInfo, kept in the metadata of its safetensors file."""

import json
from dataclasses import asdict
from pathlib import Path

from finetune.weights.merge import AdapterInfo
from finetune.weights.tensors import read_metadata

_KEY = "shardtune"


def as_metadata(info: AdapterInfo) -> dict[str, str]:
    return {_KEY: json.dumps(asdict(info))}


def read_info(path: Path) -> AdapterInfo | None:
    """None for a file that another trainer wrote."""
    saved = read_metadata(path).get(_KEY)
    if not saved:
        return None
    return AdapterInfo(**json.loads(saved))
