"""What made a checkpoint, as its manifest and its exports record it."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from finetune.checkpoint.format import Manifest, RunRecord

# These read the data, make the tokens, or do the arithmetic.
_LIBRARIES = (
    "shardtune",
    "torch",
    "transformers",
    "tokenizers",
    "mistral-common",
    "safetensors",
    "huggingface_hub",
    "numpy",
    "datasets",
    "torchao",
    "triton",
    "torch-xla",
    "torch-neuronx",
    "neuronx-cc",
)


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def provenance_of(record: RunRecord) -> dict[str, Any]:
    config = dict(record["config"])
    del config["sample_prompts"]  # they may be rows of the data, and an adapter is passed around
    return {
        "versions": record["versions"],
        "base": {
            "name": record["model"],
            "commit": record["base"]["commit"],
            "fingerprint": record["identity"]["model weights"],
        },
        "data": record["data_files"],
        "config": config,
        "labels": config["labels"],
    }


def provenance_in(manifest: Manifest) -> dict[str, Any]:
    """Returns a checkpoint's provenance. One that recorded none still names its base."""
    recipe = manifest["recipe"]
    commit = (recipe.get("base_record") or {}).get("commit")
    base = {"name": recipe["base"], "commit": commit, "fingerprint": recipe["fingerprint"]}
    recorded = manifest.get("provenance") or {"base": base}
    return recorded | {"step": manifest["step"], "eval_loss": manifest["eval_loss"]}
