"""Keeps this machine's paths out of an export's files, and out of an adapter's metadata."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from finetune.io.files import read_json, write_json
from finetune.io.hub import NOTES_FILE
from finetune.weights import provenance
from finetune.weights.base import BaseModel, recall_folders, remember_folders
from finetune.weights.merge import AdapterInfo, Provenance, Trained
from finetune.weights.provenance import shareable
from finetune.weights.tensors import read_metadata

# Where transformers notes the folder that it loaded from.
_NAME_KEYS = ("_name_or_path", "name_or_path")
_BASE_KEY = "base_model_name_or_path"  # of an adapter, whose writer gives it only a hub id
_PATH_ENDINGS = ("_file", "_path", "_dir")
_SETTINGS_FILES = ("*config.json", "params.json", "special_tokens_map.json")
_SEARCHED_BYTES = 2**26  # of a file's start, where a weights file has its metadata
_KEY = "shardtune"  # holds the AdapterInfo, in an adapter's metadata


def hub_base(base: BaseModel, made_by: Provenance | None) -> tuple[str | None, str | None]:
    """Returns the base's hub id and commit, even if the export was given a local copy of it."""
    if base.files.on_hub:
        return base.files.name, base.files.commit
    recorded = shareable(made_by or {}).get("base", {})
    return recorded.get("name"), recorded.get("commit")


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        is_path = key.endswith(_PATH_ENDINGS) and isinstance(item, str) and "/" in item
        if key not in _NAME_KEYS and not is_path:
            kept[key] = _without_paths(item)
    return kept


def remove_paths(folder: Path) -> None:
    """Removes local paths from an export's JSON files, some of which are copies of the base's."""
    for pattern in _SETTINGS_FILES:
        for path in folder.glob(pattern):
            content = read_json(path)
            cleaned = _without_paths(content)
            if _BASE_KEY in content:
                cleaned[_BASE_KEY] = content[_BASE_KEY]
            if cleaned != content:
                write_json(path, cleaned)
    if not (folder / NOTES_FILE).exists():
        return
    notes = read_json(folder / NOTES_FILE)
    stages = notes.get("made_from", [])
    for holder in (notes, *stages):
        if "provenance" in holder:
            holder["provenance"] = shareable(holder["provenance"])
    models = [stage["model"] for stage in stages]
    for stage in stages:
        if not stage["commit"]:
            stage["model"] = None
    if any(models):
        remember_folders(notes, models)
    write_json(folder / NOTES_FILE, notes)


def _local_paths(base: BaseModel, trained: Trained | None, made_by: Provenance) -> set[str]:
    """Returns the local paths that the run and this export are known to have used."""
    config = made_by.get("config", {})
    paths: list[Path | str | None] = [base.files.folder, Path.cwd(), Path.home()]
    paths += [config.get(key) for key in ("model_id_or_path", "run_dir", "init_from")]
    paths += [source.get("source") for source in made_by.get("data", [])]
    if trained and trained.origin:
        paths += [trained.origin.absolute(), trained.info.base]
    texts = [str(path) for path in paths if path]
    # One as short as /root may be a word of the vocabulary.
    return {text for text in texts if os.path.isabs(text) and text.count("/") > 1}


def find_leak(
    export: Path, base: BaseModel, trained: Trained | None, made_by: Provenance, token: str = ""
) -> tuple[str, str] | None:
    """Looks for what can't be removed, such as a path in a chat template's text.

    Returns the first file that holds a local path or the token, and a phrase for which it holds.
    """
    paths = _local_paths(base, trained, made_by)
    sought = {path: f"the local path {path}" for path in sorted(paths)}
    if token:
        sought[token] = "your Hugging Face token"
    files = [export] if export.is_file() else sorted(export.rglob("*"))
    for file in filter(Path.is_file, files):
        with file.open("rb") as opened:
            start = opened.read(_SEARCHED_BYTES)
        for text, what in sought.items():
            if os.fsencode(text) in start or json.dumps(text)[1:-1].encode() in start:
                return file.name, what
    return None


def as_metadata(base: BaseModel, trained: Trained) -> dict[str, str]:
    """Returns an adapter's metadata. A local base is not named, but keeps its fingerprint."""
    base_name, _ = hub_base(base, trained.provenance)
    info = asdict(replace(trained.info, base=base_name))
    if record := info["base_record"]:
        record["config"] = _without_paths(record["config"])
    metadata = {_KEY: json.dumps(info)} | provenance.as_metadata(trained.provenance)
    if base_name is None:
        remember_folders(metadata, [base.files.name])
    return metadata


def read_info(path: Path) -> AdapterInfo | None:
    """Returns the settings in an adapter's metadata, or None if another trainer wrote it."""
    metadata = read_metadata(path)
    if not metadata.get(_KEY):
        return None
    info = AdapterInfo(**json.loads(metadata[_KEY]))
    ours = {key: metadata[key] for key in (_KEY, provenance.KEY) if key in metadata}
    for folder in recall_folders(ours):
        if folder and Path(folder).is_dir():
            return replace(info, base=folder)
    return info
