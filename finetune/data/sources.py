"""The config's data keys -> lists of files."""

import glob
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.schema import DataConfig, Sources
from finetune.errors import UserError, brief

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    weight: float
    shuffle: bool
    is_eval: bool


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _in_folder(folder: Path) -> list[Path]:
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        names = [name for name in names if not name.startswith(".")]
        found += [Path(parent, name) for name in names if suffix_of(Path(name)) in SUFFIXES]
    return sorted(found)


def expand(name: str) -> list[Path]:
    name = os.path.expanduser(name)
    paths = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    files = (
        file
        for path in paths
        for file in (_in_folder(Path(path)) if os.path.isdir(path) else [Path(path)])
    )
    return list(dict.fromkeys(files))


def _with_weight(text: str) -> tuple[str, Any]:
    path, _, weight = text.rpartition(":")
    try:
        return (path.strip(), float(weight)) if path and not os.path.exists(text) else (text, 1.0)
    except ValueError:
        return text, 1.0


def _split(text: str) -> list[tuple[str, Any]]:
    """At commas, except where the text on both sides together names something that exists."""
    parts, entries = text.split(","), []
    while parts:
        joined = [
            _with_weight(",".join(parts[:count]).strip())
            for count in range(min(len(parts), 16), 0, -1)
        ]
        entry = next((entry for entry in joined if entry[0] and expand(entry[0])), joined[-1])
        parts = parts[len(joined) - joined.index(entry) :]
        entries += [entry] if entry[0] else []
    return entries


def _entries(key: str, value: Sources) -> list[tuple[str, Any]]:
    if isinstance(value, str):
        return _split(value)
    entries = []
    for item in value:
        if isinstance(item, str):
            entries.append(_with_weight(item))
        elif (
            isinstance(item, dict)
            and isinstance(item.get("path"), str)
            and item.keys() <= {"path", "weight"}
        ):
            entries.append((item["path"], item.get("weight", 1.0)))
        else:
            raise UserError(
                f"{key}: each entry should be a path, or `path:` with an optional `weight:`."
            )
    return entries


def _source(key: str, name: str, weight: Any, shuffle: bool) -> Source:
    try:
        weight = float(weight)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 < weight < math.inf:
        raise UserError(f"{key}: the weight of {name} should be a number above 0.")
    files = [] if "\0" in name else expand(name)
    if not files and os.path.isdir(name):
        raise UserError(
            f"{key}: {name} holds no data file ({' '.join(SUFFIXES)}, or any of them with .gz)."
        )
    if not files:
        raise UserError(
            f"{key}: {brief(name)} does not exist. Relative paths start from {Path.cwd()}."
        )
    return Source(name, tuple(files), weight, shuffle, "eval" in key)


def sources_of(data: DataConfig, with_eval: bool = True) -> list[Source]:
    keys = {
        "instruct_data": data.instruct.shuffle,
        "data": data.shuffle,
        "eval_instruct_data": False,
        "eval_data": False,
    }
    sources = [
        _source(f"data.{key}", name, weight, shuffle)
        for key, shuffle in keys.items()
        if with_eval or "eval" not in key
        for name, weight in _entries(f"data.{key}", getattr(data, key))
    ]
    seen = set()
    for source in sources:
        for file in source.files:
            if (file.resolve(), source.is_eval) in seen:
                raise UserError(
                    f"{file} is listed twice. List it once, with a weight if it should count more."
                )
            seen.add((file.resolve(), source.is_eval))
    return sources
