"""A YAML file and flags -> a validated Config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from finetune.config.flags import read_flags
from finetune.config.messages import first_mistake
from finetune.config.schema import Config
from finetune.config.yaml_text import parse_yaml
from finetune.errors import UserError

_MAX_BYTES = 2**20
_VALIDATOR = TypeAdapter(Config)
# An override also replaces the file's other way of saying the same thing.
_REPLACES = {
    "max_steps": "num_epochs",
    "num_epochs": "max_steps",
    "scaling": "alpha",
    "alpha": "scaling",
}


def config_from(raw: Any) -> Config:
    try:
        return _VALIDATOR.validate_python(raw)
    except ValidationError as error:
        raise UserError(first_mistake(error)) from None


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    raw = parse_yaml(_read(path), str(path))
    if raw is None:
        raw = {}
    if isinstance(raw, dict):
        for key, value in read_flags(overrides):
            _override(raw, key, value)
    try:
        return config_from(raw)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _read(path: Path) -> bytes:
    if path.is_dir() or not path.exists():
        raise UserError(
            f"{path} is not a file. Give a YAML config; example_configs/ has some to start from."
        )
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise UserError(
            f"{path} is over 1 MiB, which is too large for a config. Is it a data file?"
        )
    return content


def _override(raw: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    entries = raw
    for section in sections:
        if not isinstance(entries.get(section), dict):
            entries[section] = {}
        entries = entries[section]
    entries[name] = value
    if name in _REPLACES and value is not None:
        entries.pop(_REPLACES[name], None)
