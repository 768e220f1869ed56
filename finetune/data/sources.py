"""A source's files, which are fetched if they lie elsewhere."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune.config.data_schema import DataConfig, Sources
from finetune.data.copies import Copy, DataFile
from finetune.data.entries import Entry, entries_of, entries_of_flag, no_data_file
from finetune.data.folders import Listing
from finetune.data.hub_data import fetch_dataset
from finetune.data.hub_names import DatasetName
from finetune.data.urls import fetch_url
from finetune.errors import UserError

_EVAL_KEYS = ("data.eval_instruct_data", "data.eval_data")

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
    query_sha256: str | None = None  # of its URL

    def file_names(self) -> list[str]:
        """Each file's, from the folder that they share."""
        if copies := [file for file in self.files if isinstance(file, Copy)]:
            return [copy.name for copy in copies]
        paths = [os.path.abspath(file) for file in self.files]
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return [os.path.relpath(path, root) for path in paths]


def weights_differ(sources: Iterable[Source | Entry]) -> bool:
    return len({source.weight for source in sources}) > 1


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
        raise no_data_file(key, entry.name, fetched.left_out)
    return replace(
        source,
        files=fetched.files,
        left_out=fetched.left_out,
        revision=fetched.revision,
        query_sha256=fetched.query_sha256,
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
