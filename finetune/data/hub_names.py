"""How a data set on the Hugging Face hub is named: OWNER/NAME@REVISION#CONFIG:SPLIT."""

import os
import re
from dataclasses import dataclass
from typing import Any

from finetune.errors import UserError, brief, nearest

PREFIX = "hf:"
_KEYS = ("dataset", "config", "split", "revision", "weight")
_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_NAME = re.compile(
    rf"(?P<dataset>{_ID.pattern})(?:@(?P<revision>[^#:\s]+))?"
    r"(?:#(?P<config>[^:]+))?(?::(?P<split>.+))?",
    re.ASCII,
)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{2,}\d?$")  # not a version, as in name-2.5 or name.v2


@dataclass(frozen=True)
class DatasetName:
    dataset: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        text = self.dataset
        for mark, part in (("@", self.revision), ("#", self.config), (":", self.split)):
            if part:
                text += mark + part
        return text


def _parsed(text: str) -> DatasetName | None:
    match = _NAME.fullmatch(text)
    return DatasetName(**match.groupdict()) if match else None


def dataset_in_text(text: str, key: str) -> DatasetName | None:
    """Of a text that names nothing local. A likely slip in a path is not sent to the hub."""
    if text.startswith(PREFIX):
        name = _parsed(text.removeprefix(PREFIX))
        if name is None:
            raise UserError(
                f"{key}: {brief(text)} names no data set. Write {PREFIX}OWNER/NAME, "
                "and then any of @REVISION, #CONFIG and :SPLIT, in that order."
            )
        return name
    name = _parsed(text)
    if name is None or "/" not in name.dataset:
        return None
    owner = name.dataset.partition("/")[0]
    if os.path.lexists(owner) or _FILE_SUFFIX.search(name.dataset):
        return None
    return name


def prefix_advice(text: str) -> str:
    """For a missing path that could also be a data set's name."""
    name = _parsed(text)
    if name is None or "/" not in name.dataset or _FILE_SUFFIX.search(name.dataset):
        return ""
    return f" For a data set on the Hugging Face hub, write {PREFIX}{text}."


def dataset_in_entry(entry: dict[Any, Any], key: str) -> DatasetName:
    parts = {}
    for field, value in entry.items():
        if field not in _KEYS:
            raise UserError(
                f"{key}: {brief(field, 40)} is not a key of a data set. "
                f"{nearest(str(field), _KEYS)}"
            )
        if field == "weight" or value is None:
            continue
        if not isinstance(value, str) or not value.strip():
            # YAML reads the tag 1.10 as 1.1, so a number is not turned back into text.
            raise UserError(f"{key}: a data set's {field} should be text. Put it in quotes.")
        parts[field] = value.strip()
    if not _ID.fullmatch(parts.get("dataset", "")):
        raise UserError(f"{key}: `dataset:` takes OWNER/NAME. Give a file or a URL as `path:`.")
    return DatasetName(**parts)
