"""Parses the config's data keys into entries: local files, URLs, hub datasets or Python data."""

import glob
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.secrets import comma_parts
from finetune.config.sections import DataConfig, Sources
from finetune.data import media
from finetune.data.copies import copies_folder
from finetune.data.formats.folders import Listing, is_a_runs_output, list_folder
from finetune.data.formats.rows import COMPRESSIONS, SUFFIXES
from finetune.data.sources.hub import (
    DatasetName,
    check_dataset,
    dataset_in_entry,
    dataset_in_text,
    prefix_advice,
)
from finetune.data.sources.urls import is_url
from finetune.data.values import as_json, without_nulls
from finetune.errors import BadData, MissingFile, UserError, brief
from finetune.io.files import expand_path, file_digest, publish, scratch
from finetune.io.stores import check_url, without_credentials

_KEYS_OF_A_SOURCE = {"path", "dataset", "config", "split", "revision", "weight"}

_MAX_COMMA_PARTS = 16  # in one path


@dataclass(frozen=True)
class Entry:
    """A source as the user named it. Nothing is fetched yet."""

    key: str
    name: str  # without credentials
    weight: float
    place: Listing | DatasetName | str  # local files, a data set or a URL


def _matches(name: str) -> list[str]:
    if os.path.exists(name):
        return [name]
    matches = glob.glob(name, recursive=True)
    return sorted(match for match in matches if not is_a_runs_output(Path(match)))


def local_files(name: str) -> Listing:
    """Lists the files that a path or a glob pattern names, including those in its folders."""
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


def _with_weight(text: str) -> tuple[str, float]:
    """Splits `path:weight`, unless the text as it is names a file. The default weight is 1."""
    path, _, weight = text.rpartition(":")
    if not path or os.path.exists(text):
        return text, 1.0
    try:
        return path.strip(), float(weight)
    except ValueError:
        return text, 1.0


def _parts_in_first_path(parts: list[str]) -> int:
    """Returns the most parts that together name something that exists, or else 1."""
    for count in range(min(len(parts), _MAX_COMMA_PARTS), 0, -1):
        path, _ = _with_weight(",".join(parts[:count]).strip())
        if path and local_files(path).files:
            return count
    return 1


def _split(text: str) -> Iterator[tuple[str, float]]:
    """Yields each path with its weight. A comma separates paths, unless a file's name has it."""
    parts = comma_parts(text)
    while parts:
        count = _parts_in_first_path(parts)
        path, weight = _with_weight(",".join(parts[:count]).strip())
        if path:
            yield path, weight
        parts = parts[count:]


def _weighted_path(key: str, item: Any) -> tuple[str | DatasetName, Any]:
    """Returns what an item of a list of sources names, and its weight as the user wrote it."""
    if isinstance(item, str):
        return _with_weight(item)
    if isinstance(item, dict):
        if isinstance(item.get("path"), str) and item.keys() <= {"path", "weight"}:
            return item["path"], item.get("weight", 1.0)
        if "dataset" in item:
            return dataset_in_entry(item, key), item.get("weight", 1.0)
    raise UserError(
        f"{key}: each entry should be a path, or `path:` with an optional `weight:`, "
        "or `dataset:` with any of `config:`, `split:`, `revision:` and `weight:`."
    )


def no_data_file(key: str, name: str, left_out: Sequence[object]) -> MissingFile:
    others = f", only others such as {left_out[0]}" if left_out else ""
    advice = ""
    if any(media.kind_of_file(str(file)) == "image" for file in left_out):
        advice = " Beside images, put a metadata.csv with the columns file_name and answer."
    return MissingFile(
        f"{key}: {name} holds no data file ({' '.join(SUFFIXES)}, "
        f"or a text one with {' '.join(COMPRESSIONS)}){others}.{advice}"
    )


def _place_of(key: str, name: str) -> Listing | DatasetName | str:
    """Returns what a name refers to. Local files come first, so a path never changes meaning."""
    if "\0" not in name:
        listing = local_files(name)
        if listing.files:
            return listing
        if is_url(name):
            return name
        name = expand_path(name, key)  # an unset variable is the truer cause
        if listing.left_out or os.path.isdir(name):
            raise no_data_file(key, name, listing.left_out)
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
    weighted = _split(value) if isinstance(value, str) else [_weighted_path(key, v) for v in value]
    return [_entry(key, path, weight) for path, weight in weighted]


def entries_of(data: DataConfig, with_eval: bool = True) -> list[Entry]:
    keys = ["instruct_data", "data"]
    if with_eval:
        keys += ["eval_instruct_data", "eval_data"]
    return [entry for key in keys for entry in entries_in(f"data.{key}", getattr(data, key))]


def entries_of_flag(flag: str, value: Sources) -> list[Entry]:
    """Returns the entries of a command's flag, which takes what the config's keys take."""
    entries = entries_in(flag, value)
    if not entries:
        raise UserError(f"{flag} is empty. Give a data file.")
    return entries


def _is_from_package(value: Any, package: str) -> bool:
    """Says whether the value's class comes from the package, which this does not import."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def _names_a_source(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return not isinstance(item, list)  # A list is a conversation.
    return item.keys() <= _KEYS_OF_A_SOURCE and bool(item.keys() & {"path", "dataset"})


def holds_records(value: Any) -> bool:
    """Says whether it is data in memory (a list of dicts, a DataFrame or a Dataset)."""
    if isinstance(value, list | tuple):
        return not all(map(_names_a_source, value))
    return _is_from_package(value, "pandas") or _is_from_package(value, "datasets")


def _records(table: Any, key: str) -> Iterable[Any]:
    if _is_from_package(table, "pandas"):
        if not hasattr(table, "columns"):
            raise UserError(f"{key} is a single column. Give a DataFrame, such as its to_frame().")
        return _rows_of_frame(table)
    if _is_from_package(table, "datasets"):
        if isinstance(table, Mapping):
            splits = ", ".join(map(str, table))
            raise UserError(f"{key} has the splits {splits}. Give one, as in dataset['train'].")
        if "Image(" in repr(table.features):  # Their files' own bytes are the smallest.
            stream = table if hasattr(table, "decode") else table.to_iterable_dataset()
            table = stream.decode(False)
        return map(without_nulls, table.with_format(None))  # Arrow padded them with nulls.
    return table


def _rows_of_frame(frame: Any) -> Iterator[dict[str, Any]]:
    if frame.columns.has_duplicates:
        raise BadData("Two of the DataFrame's columns have the same name. Rename one.")
    # A named index is a column too.
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    for row in frame.astype(object).where(frame.notna(), None).to_dict("records"):
        yield {str(name): value for name, value in row.items()}


def saved_as_a_file(table: Any, key: str) -> str:
    """Saves data in memory to a private file, named for its content for a run to find again."""
    with scratch(copies_folder() / "records") as partial:
        partial.chmod(0o600)
        with partial.open("w") as file:
            for number, record in enumerate(_records(table, key), 1):
                try:
                    file.write(as_json(record) + "\n")
                except (TypeError, ValueError) as error:
                    raise BadData(f"{key}, record {number}: {error}. Make it text.") from None
        path = copies_folder() / f"records-{file_digest(partial)[:12]}.jsonl"
        publish(partial, path)
    return str(path.absolute())
