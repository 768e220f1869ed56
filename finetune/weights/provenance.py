"""What made a trained model, and the part of that record which may leave this machine.

A run records it in each checkpoint's manifest, without the parts that are not known. Exports and
trackers get only what `shareable` returns.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import pydantic

from finetune.config.sections import BUILT_IN_METRICS
from finetune.errors import UserError, brief, log
from finetune.io.hub import NOTES_FILE
from finetune.io.stores import without_credentials
from finetune.weights.base import BaseModel, read_optional_json
from finetune.weights.merge import Provenance, Trained
from finetune.weights.tensors import read_metadata

KEY = "shardtune.provenance"  # in the metadata of safetensors and GGUF files
# The keys whose text may be shared. Other text in a config is paths, addresses and prompts.
_CHOICES = (
    "backbone",
    "tokenizer",
    "device",
    "dtype",
    "quantize",
    "compile",
    "checkpoint",
    "data.on_error",
    "data.too_long",
    "lora.targets",
    "lora.train_embeddings",
    "objective.kind",
    "objective.scale_rewards",
    "optim.schedule",
    "parallel.pipeline_schedule",
    "parallel.reshard",
    "parallel.reshard_adapters",
)
_QUANTIZE_CHOICES = "objective.quantize_"  # begins the key for how a second model is quantised
_A_FUNCTION = "a function"  # stands for a reward of the user's, whose name holds a path
_SECTIONS = ("data", "data.instruct", "lora", "objective", "optim", "parallel")
_PATH = re.compile(r"""(?:^|[\s=:,;("'\[`])(?:~|\.\.?|file://)?/[\w.~-]""")
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{16,}")


def as_metadata(provenance: Provenance | None) -> dict[str, str]:
    return {KEY: json.dumps(shareable(provenance))} if provenance else {}


def in_file(path: Path) -> Provenance | None:
    """Returns the provenance in a weights file's metadata."""
    text = read_metadata(path).get(KEY)
    if text is None:
        return None
    try:
        return _if_readable(json.loads(text), path)
    except ValueError:
        return _if_readable(text, path)


def in_folder(folder: Path) -> Provenance | None:
    path = folder / NOTES_FILE
    return _if_readable(read_optional_json(path).get("provenance"), path)


def _if_readable(recorded: Any, origin: Path) -> Provenance | None:
    if recorded is None or isinstance(recorded, dict):
        return recorded
    log.warning(f"{origin}: its provenance is damaged, so it is not carried on.")
    return None


def of_export(base: BaseModel, trained: Trained | None) -> Provenance | None:
    """Returns what an export records. For another trainer's adapter, only the base is known."""
    if trained is None:
        return in_folder(base.files.folder)
    if trained.provenance:
        return trained.provenance
    files = base.files
    return {"base": {"name": files.name, "commit": files.commit, "fingerprint": base.fingerprint}}


class _Base(pydantic.BaseModel):
    name: str | None = None
    commit: str | None = None
    fingerprint: str | None = None


class _File(pydantic.BaseModel):
    name: str | None = None
    sha256: str | None = None


class _Source(pydantic.BaseModel):
    key: str = ""
    dataset: str | None = None
    revision: str | None = None
    files: list[_File] = []


class _Record(pydantic.BaseModel):
    """The shareable fields of a provenance. Any other is dropped."""

    versions: dict[str, str | None] = {}
    base: _Base = _Base()
    data: list[_Source] = []
    config: dict[str, Any] = {}
    labels: dict[str, Any] = {}
    step: int | None = None
    eval_loss: float | None = None
    eval_reward: float | None = None


def shareable(provenance: Provenance) -> Provenance:
    """Returns the provenance without local paths, prompts, addresses and credentials."""
    try:
        record = _Record.model_validate(provenance)
    except pydantic.ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"provenance.{brief(key)} is not as shardtune writes it. Fix it in the model's "
            f"{NOTES_FILE}, or export from the checkpoint."
        ) from None
    if not record.base.commit:  # only a folder has none
        record.base.name = None
    for source in record.data:
        if not source.dataset:
            for file in source.files:
                file.name = None
    record.config = _settings(record.config)
    if record.config.get("objective", {}).get("kind") == "grpo" and record.eval_loss is not None:
        record.eval_reward = -record.eval_loss  # which is how a checkpoint records it
        record.eval_loss = None
    record.labels = {
        name: value for name, value in record.labels.items() if not _is_private([name, value])
    }
    return record.model_dump(exclude_defaults=True)


def _settings(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in section.items():
        key = prefix + name
        is_choice = key in _CHOICES or key.startswith(_QUANTIZE_CHOICES)
        if key in _SECTIONS and isinstance(value, dict):
            kept[name] = _settings(value, f"{key}.")
        elif key in _SECTIONS:
            continue
        elif key == "objective.rewards" and value and isinstance(value, list):
            kept[name] = [each if each in BUILT_IN_METRICS else _A_FUNCTION for each in value]
        elif key == "objective.reward_weights" and value and isinstance(value, list):
            kept[name] = [each for each in value if isinstance(each, int | float)]
        elif isinstance(value, bool | int | float) or is_choice:
            kept[name] = value
    return kept


def _is_private(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_private(list(value.items()))
    if isinstance(value, list | tuple):
        return any(map(_is_private, value))
    if not isinstance(value, str):
        return False
    if _PATH.search(value) or _TOKEN.search(value) or without_credentials(value) != value:
        return True
    return "/" in value and os.path.exists(value)
