"""The config's data keys -> lists of files, which are fetched if they lie elsewhere."""

import glob
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config.data_schema import DataConfig, Sources
from finetune.config.secrets import comma_parts
from finetune.data.copies import Copy, DataFile
from finetune.data.folders import Listing, is_a_runs_output, list_folder
from finetune.data.hub_data import check_dataset, fetch_dataset
from finetune.data.hub_names import DatasetName, dataset_in_entry, dataset_in_text, prefix_advice
from finetune.data.suffixes import COMPRESSIONS, SUFFIXES
from finetune.data.urls import check_url, fetch_url, is_url
from finetune.errors import MissingFile, UserError, brief
from finetune.files import expand_path
from finetune.stores import without_credentials

_EVAL_KEYS = ("data.eval_instruct_data", "data.eval_data")
_MAX_COMMA_PARTS = 16  # in one path

Record = dict[str, Any]  # of a source, as run.json has it under data_files


@dataclass(frozen=True)
class Source:
    name: str  # without credentials
    files: tuple[DataFile, ...]
    weight: float
    shuffle: bool
    is_eval: bool
    left_out: tuple[Path | str, ...] = ()  # in its folders, and not read
    key: str = ""  # or the flag, that names it
    dataset: str | None = None  # on the hub
    revision: str | None = None

    def file_names(self) -> list[str]:
        """Each file's, from the folder that they share."""
        if copies := [file for file in self.files if isinstance(file, Copy)]:
            return [copy.name for copy in copies]
        paths = [os.path.abspath(file) for file in self.files]
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return [os.path.relpath(path, root) for path in paths]


@dataclass(frozen=True)
class Entry:
    """A source as the user named it. Nothing is fetched yet."""

    key: str
    name: str  # without credentials
    weight: float
    place: Listing | DatasetName | str  # local files, a data set or a URL


def weights_differ(sources: Iterable[Source | Entry]) -> bool:
    return len({source.weight for source in sources}) > 1


class _WeightedPath(NamedTuple):
    path: str | DatasetName
    weight: Any = 1.0  # as the user wrote it


def _matches(name: str) -> list[str]:
    if os.path.exists(name):
        return [name]
    matches = glob.glob(name, recursive=True)
    return sorted(match for match in matches if not is_a_runs_output(Path(match)))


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


def _with_weight(text: str) -> tuple[str, float]:
    path, _, weight = text.rpartition(":")
    if not path or os.path.exists(text):
        return text, 1.0
    try:
        return path.strip(), float(weight)
    except ValueError:
        return text, 1.0


def _parts_in_first_path(parts: list[str]) -> int:
    """The most that together name something that exists, or else one."""
    for count in range(min(len(parts), _MAX_COMMA_PARTS), 0, -1):
        path, _ = _with_weight(",".join(parts[:count]).strip())
        if path and expand(path):
            return count
    return 1


def _split(text: str) -> list[_WeightedPath]:
    """At commas, except where the text on both sides together names something that exists."""
    parts = comma_parts(text)
    entries = []
    while parts:
        count = _parts_in_first_path(parts)
        entry = _WeightedPath(*_with_weight(",".join(parts[:count]).strip()))
        if entry.path:
            entries.append(entry)
        parts = parts[count:]
    return entries


def _is_path_with_weight(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return isinstance(item.get("path"), str) and item.keys() <= {"path", "weight"}


def _weighted_paths(key: str, value: Sources) -> list[_WeightedPath]:
    if isinstance(value, str):
        return _split(value)
    entries = []
    for item in value:
        if isinstance(item, str):
            entries.append(_WeightedPath(*_with_weight(item)))
        elif _is_path_with_weight(item):
            entries.append(_WeightedPath(**item))
        elif isinstance(item, dict) and "dataset" in item:
            entries.append(_WeightedPath(dataset_in_entry(item, key), item.get("weight", 1.0)))
        else:
            raise UserError(
                f"{key}: each entry should be a path, or `path:` with an optional `weight:`, "
                "or `dataset:` with any of `config:`, `split:`, `revision:` and `weight:`."
            )
    return entries


def _no_data_file(key: str, name: str, left_out: Sequence[object]) -> MissingFile:
    others = f", only others such as {left_out[0]}" if left_out else ""
    return MissingFile(
        f"{key}: {name} holds no data file ({' '.join(SUFFIXES)}, "
        f"or a text one with {' '.join(COMPRESSIONS)}){others}."
    )


def _place_of(key: str, name: str) -> Listing | DatasetName | str:
    """What exists here comes first, so that a local path never changes its meaning."""
    if "\0" not in name:
        listing = _listing(name)
        if listing.files:
            return listing
        if is_url(name):
            return name
        name = expand_path(name, key)  # an unset variable is the truer cause
        if listing.left_out or os.path.isdir(name):
            raise _no_data_file(key, name, listing.left_out)
        if is_url(name):
            return name
        if dataset := dataset_in_text(name, key):
            return dataset
    raise MissingFile(
        f"{key}: {brief(without_credentials(name))} does not exist. "
        f"Relative paths start from {Path.cwd()}.{prefix_advice(name)}"
    )


def _entry(key: str, path: str | DatasetName, weight: Any) -> Entry:
    name = without_credentials(str(path))
    try:
        weight = float(weight)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 < weight < math.inf:
        raise UserError(f"{key}: the weight of {name} should be a number above 0.")
    place = path if isinstance(path, DatasetName) else _place_of(key, path)
    if isinstance(place, DatasetName):
        check_dataset(place, key)
    elif isinstance(place, str):
        check_url(place, key)
    return Entry(key, name, weight, place)


def entries_in(key: str, value: Sources) -> list[Entry]:
    return [_entry(key, path, weight) for path, weight in _weighted_paths(key, value)]


def entries_of(data: DataConfig, with_eval: bool = True) -> list[Entry]:
    keys = ["instruct_data", "data"]
    if with_eval:
        keys += ["eval_instruct_data", "eval_data"]
    return [entry for key in keys for entry in entries_in(f"data.{key}", getattr(data, key))]


def _source(entry: Entry, shuffle: bool, earlier: Record | None, max_bytes: int | None) -> Source:
    key = entry.key
    place = entry.place
    source = Source(entry.name, (), entry.weight, shuffle, is_eval=key in _EVAL_KEYS, key=key)
    if isinstance(place, Listing):
        return replace(source, files=tuple(place.files), left_out=tuple(place.left_out))
    if isinstance(place, DatasetName):
        fetched = fetch_dataset(place, key, earlier["revision"] if earlier else None, max_bytes)
        source = replace(source, dataset=place.dataset)
    else:
        fetched = fetch_url(place, key, earlier, max_bytes)
    if not fetched.files:
        raise _no_data_file(key, entry.name, fetched.left_out)
    return replace(
        source, files=fetched.files, left_out=fetched.left_out, revision=fetched.revision
    )


def _require_listed_once(sources: list[Source]) -> None:
    seen = set()
    for source in sources:
        for file in source.files:
            use = (file if isinstance(file, Copy) else file.resolve(), source.is_eval)
            if use in seen:
                raise UserError(
                    f"{file} is listed twice. List it once, with a weight if it should count more."
                )
            seen.add(use)


def fetched_sources(entries: list[Entry]) -> list[Source]:
    sources = [_source(entry, False, None, None) for entry in entries]
    _require_listed_once(sources)
    return sources


def entries_of_flag(flag: str, value: Sources) -> list[Entry]:
    """A command's flag takes what the config's keys take."""
    entries = entries_in(flag, value)
    if not entries:
        raise UserError(f"{flag} is empty. Give a data file.")
    return entries


def sources_in(flag: str, value: Sources) -> list[Source]:
    return fetched_sources(entries_of_flag(flag, value))


def _is_of(record: Record, entry: Entry) -> bool:
    dataset = entry.place.dataset if isinstance(entry.place, DatasetName) else None
    return record["source"] == entry.name and record["dataset"] == dataset


def sources_of(
    data: DataConfig,
    with_eval: bool = True,
    recorded: Sequence[Record] = (),
    max_bytes: int | None = None,
) -> list[Source]:
    """A remote source that is in `recorded` is read as it was then.

    With `max_bytes`, a remote source that is larger raises TooLarge, and is not fetched.
    """
    shuffle_by_key = {"data.instruct_data": data.instruct.shuffle, "data.data": data.shuffle}
    unused = [record for record in recorded if record.get("remote")]
    sources = []
    for entry in entries_of(data, with_eval):  # all are checked before any is fetched
        earlier = next((record for record in unused if _is_of(record, entry)), None)
        if earlier:
            unused.remove(earlier)  # two URLs may differ only in the query, which no name has
        sources.append(_source(entry, shuffle_by_key.get(entry.key, False), earlier, max_bytes))
    _require_listed_once(sources)
    return sources


def record_of(source: Source, digests: Sequence[str]) -> Record:
    files = []
    for file, name, digest in zip(source.files, source.file_names(), digests, strict=True):
        described: dict[str, Any] = {"name": name, "sha256": digest}
        if isinstance(file, Copy) and file.rows:
            described["rows"] = [file.rows.start, file.rows.stop]
        if isinstance(file, Copy) and not source.dataset:
            described["url"] = file.label
        files.append(described)
    return {
        "key": source.key,
        "source": source.name,
        "remote": isinstance(source.files[0], Copy),
        "dataset": source.dataset,
        "revision": source.revision,
        "files": files,
    }


def records_of_remote(sources: list[Source]) -> list[Record]:
    """For `sources_of`, so that what a command has fetched is not asked for again."""
    records = []
    for source in sources:
        if digests := [file.sha256 for file in source.files if isinstance(file, Copy)]:
            records.append(record_of(source, digests))
    return records
