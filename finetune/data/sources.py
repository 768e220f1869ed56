"""The config's data keys -> lists of files."""

import glob
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config.data_schema import DataConfig, Sources
from finetune.data.folders import Listing, list_folder
from finetune.data.suffixes import COMPRESSIONS, SUFFIXES
from finetune.errors import UserError, brief
from finetune.files import expand_path

_EVAL_KEYS = ("data.eval_instruct_data", "data.eval_data")
_MAX_COMMA_PARTS = 16  # in one path


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    weight: float
    shuffle: bool
    is_eval: bool
    left_out: tuple[Path, ...] = ()  # in its folders, and not read
    key: str = ""  # or the flag, that names it


def weights_differ(sources: Iterable[Source]) -> bool:
    return len({source.weight for source in sources}) > 1


class _WeightedPath(NamedTuple):
    path: str
    weight: Any = 1.0  # as the user wrote it


def _matches(name: str) -> list[str]:
    if os.path.exists(name):
        return [name]
    return sorted(glob.glob(name, recursive=True))


def _listing(name: str) -> Listing:
    name = os.path.expanduser(name)
    paths = _matches(name) or _matches(os.path.expandvars(name))
    files = []
    left_out = []
    for path in paths:
        if os.path.isdir(path):
            folder = list_folder(Path(path))
            files += folder.files
            left_out += folder.left_out
        else:
            files.append(Path(path))
    return Listing(list(dict.fromkeys(files)), list(dict.fromkeys(left_out)))


def expand(name: str) -> list[Path]:
    return _listing(name).files


def _with_weight(text: str) -> _WeightedPath:
    path, _, weight = text.rpartition(":")
    if not path or os.path.exists(text):
        return _WeightedPath(text)
    try:
        return _WeightedPath(path.strip(), float(weight))
    except ValueError:
        return _WeightedPath(text)


def _parts_in_first_path(parts: list[str]) -> int:
    """The most that together name something that exists, or else one."""
    for count in range(min(len(parts), _MAX_COMMA_PARTS), 0, -1):
        path = _with_weight(",".join(parts[:count]).strip()).path
        if path and expand(path):
            return count
    return 1


def _split(text: str) -> list[_WeightedPath]:
    """At commas, except where the text on both sides together names something that exists."""
    parts = text.split(",")
    entries = []
    while parts:
        count = _parts_in_first_path(parts)
        entry = _with_weight(",".join(parts[:count]).strip())
        if entry.path:
            entries.append(entry)
        parts = parts[count:]
    return entries


def _is_path_with_weight(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return isinstance(item.get("path"), str) and item.keys() <= {"path", "weight"}


def _entries(key: str, value: Sources) -> list[_WeightedPath]:
    if isinstance(value, str):
        return _split(value)
    entries = []
    for item in value:
        if isinstance(item, str):
            entries.append(_with_weight(item))
        elif _is_path_with_weight(item):
            entries.append(_WeightedPath(**item))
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
    files, left_out = Listing([], []) if "\0" in name else _listing(name)
    if not files and "\0" not in name:
        name = expand_path(name, key)  # an unset variable is the truer cause
    if not files and (left_out or os.path.isdir(name)):
        others = f", only others such as {left_out[0]}" if left_out else ""
        raise UserError(
            f"{key}: {name} holds no data file ({' '.join(SUFFIXES)}, "
            f"or a text one with {' '.join(COMPRESSIONS)}){others}."
        )
    if not files:
        raise UserError(
            f"{key}: {brief(name)} does not exist. Relative paths start from {Path.cwd()}."
        )
    is_eval = key in _EVAL_KEYS
    return Source(name, tuple(files), weight, shuffle, is_eval, left_out=tuple(left_out), key=key)


def _require_listed_once(sources: list[Source]) -> None:
    seen = set()
    for source in sources:
        for file in source.files:
            use = (file.resolve(), source.is_eval)
            if use in seen:
                raise UserError(
                    f"{file} is listed twice. List it once, with a weight if it should count more."
                )
            seen.add(use)


def sources_in(flag: str, value: Sources) -> list[Source]:
    """Of a command's flag, which takes what the config's keys take."""
    sources = [_source(flag, name, weight, False) for name, weight in _entries(flag, value)]
    if not sources:
        raise UserError(f"{flag} is empty. Give a data file.")
    _require_listed_once(sources)
    return sources


def sources_of(data: DataConfig, with_eval: bool = True) -> list[Source]:
    shuffle_by_key = {"instruct_data": data.instruct.shuffle, "data": data.shuffle}
    if with_eval:
        shuffle_by_key |= {"eval_instruct_data": False, "eval_data": False}
    sources = []
    for key, shuffle in shuffle_by_key.items():
        for name, weight in _entries(f"data.{key}", getattr(data, key)):
            sources.append(_source(f"data.{key}", name, weight, shuffle))
    _require_listed_once(sources)
    return sources
