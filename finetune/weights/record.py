"""What a run records of its base, beside the weights' fingerprint, and how a base differs."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypedDict

from finetune.errors import UserError, brief
from finetune.io.files import file_digest, read_json
from finetune.io.hub import Format, ModelFiles, matching, split_revision
from finetune.tokenizer.files import TokenizerChoice, mistral_tokenizer_file, saved_template
from finetune.weights.base import BaseModel

_HF_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "*.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_SETTINGS_FILE = "tokenizer_config.json"  # recorded by key, since it may hold the template too
# They say who saved a file or how to run the model, at any depth of either config.
_HARMLESS_KEYS = (
    "_name_or_path",
    "name_or_path",
    "_commit_hash",
    "is_local",
    "transformers_version",
    "auto_map",
    "architectures",
    "dtype",
    "torch_dtype",
    "use_cache",
    "initializer_range",
    "_attn_implementation_autoset",
)
_NAMED_KEYS = 8
_UNSET = "not set"

_json_digests: dict[str, str] = {}  # by the digest of the bytes, since each save asks again


class BaseRecord(TypedDict):
    """The base's identity. It is stored in run.json, and with each checkpoint and adapter."""

    commit: str | None  # None for a folder
    revision: str | None  # what the user wrote after the @
    format: Format
    config: dict[str, Any]
    tokenizer: dict[str, str]  # a digest for each file, or for each of its keys


def record_of(base: BaseModel, model: str, tokenizer: TokenizerChoice) -> BaseRecord:
    """Returns the record of a base. `model` is its name as the user gave it."""
    files = base.files
    _, revision = split_revision(model)
    return {
        "commit": files.commit,
        "revision": revision if files.on_hub else None,
        "format": files.format,
        "config": _recorded_config(base),
        "tokenizer": _tokenizer_digests(files, tokenizer),
    }


def at_recorded_commit(model: str, recorded_name: str | None, record: BaseRecord | None) -> str:
    """Returns `model`, pinned if it is the recorded hub model and asks for no other revision."""
    if record is None or record["commit"] is None:
        return model
    repo, revision = split_revision(model)
    if repo != recorded_name or revision not in (None, record["revision"]) or Path(repo).is_dir():
        return model
    return f"{repo}@{record['commit']}"


def _recorded_config(base: BaseModel) -> dict[str, Any]:
    config = {key: value for key, value in base.config.items() if key != "_name_or_path"}
    # JSON has no infinity. This is how transformers writes one.
    return json.loads(json.dumps(config), parse_constant=lambda name: {"__float__": name})


def config_changes(record: BaseRecord, base: BaseModel) -> list[str]:
    """Describes how the config differs from the record, unless both mean the same model."""
    config = _recorded_config(base)
    changes = _differences(record["config"], config)
    if not changes:
        return []
    try:
        then = base.effective_config(record["config"], record["format"])
    except UserError:
        pass  # the recorded model is not even one for this backbone
    else:
        effective_changes = _differences(then, base.effective_config(config, base.files.format))
        if not effective_changes or record["format"] != base.files.format:
            changes = effective_changes
    if len(changes) > _NAMED_KEYS:
        changes[_NAMED_KEYS:] = [f"{len(changes) - _NAMED_KEYS} more keys differ"]
    return [f"model config ({base.files.config.name}): {change}" for change in changes]


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _HARMLESS_KEYS:
            continue
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _differences(old_settings: dict[str, Any], new_settings: dict[str, Any]) -> list[str]:
    old = _flattened(old_settings)
    new = _flattened(new_settings)
    differences = []
    for key in old | new:
        was = old.get(key, _UNSET)
        now = new.get(key, _UNSET)
        if was != now:
            differences.append(f"{brief(key)} was {brief(was, 60)}, and is now {brief(now, 60)}")
    return differences


def tokenizer_changes(
    record: BaseRecord, files: ModelFiles, tokenizer: TokenizerChoice, has_custom_template: bool
) -> list[str]:
    """Describes how the tokenizer differs. The template counts only if the run used the base's."""
    old = record["tokenizer"]
    new = _tokenizer_digests(files, tokenizer)
    # One cache may hold more of a commit's files than another.
    is_same_commit = files.on_hub and files.commit == record["commit"]
    old_files = set(map(_file_of, old))
    new_files = set(map(_file_of, new))
    changes = []
    for entry in old | new:
        if old.get(entry) == new.get(entry) or (has_custom_template and "chat_template" in entry):
            continue
        name = _file_of(entry)
        if name in old_files and name in new_files:
            changes.append(f"{brief(entry)} has changed")
        elif not is_same_commit:
            changes.append(f"{name} is {'new' if name in new_files else 'no longer used'}")
    return [f"model tokenizer: {change}" for change in dict.fromkeys(changes)]


def _file_of(entry: str) -> str:
    return entry.rpartition(" in ")[2]


def _tokenizer_digests(files: ModelFiles, tokenizer: TokenizerChoice) -> dict[str, str]:
    """Returns digests of the files that training reads, where a folder has several tokenizers."""
    if native := mistral_tokenizer_file(files, tokenizer=tokenizer):
        digests = {_name_with_version(native): _content_digest(native)}
        if saved_template(files, tokenizer):
            digests["chat_template.jinja"] = _content_digest(files.folder / "chat_template.jinja")
        return digests
    digests = {}
    names = [path.name for path in files.folder.iterdir() if path.is_file()]
    for name in matching(names, _HF_TOKENIZER):
        if name != _SETTINGS_FILE:
            digests[name] = _content_digest(files.folder / name)
            continue
        for key, value in read_json(files.folder / name).items():
            if key not in _HARMLESS_KEYS:
                digests[f"{key} in {name}"] = _value_digest(value)
    return digests


def _name_with_version(native: Path) -> str:
    """Reduces the name of a Mistral tokenizer file to what matters: its kind and version."""
    if native.suffix == ".json":
        return "tekken.json"
    return f"tokenizer.model{native.name.rpartition('.model')[2]}"


def _value_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _content_digest(path: Path) -> str:
    """Returns a digest of a file, which reformatting its JSON does not change."""
    of_bytes = file_digest(path)
    if path.suffix != ".json":
        return of_bytes[:16]
    if of_bytes not in _json_digests:
        _json_digests[of_bytes] = _value_digest(read_json(path))
    return _json_digests[of_bytes]
