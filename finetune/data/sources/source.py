"""Resolves each source to its files, fetching remote ones, and to how its records are read."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from finetune.config.sections import DataConfig, Sources
from finetune.data import media
from finetune.data.copies import Copy, DataFile
from finetune.data.formats.folders import (
    Listing,
    describes_the_data,
    is_ignored,
    names_training,
    splits_among,
)
from finetune.data.formats.reading import ignore_remark, is_a_document
from finetune.data.formats.rows import DOCUMENTS, suffix_of
from finetune.data.sources.entries import Entry, entries_of, entries_of_flag, no_data_file
from finetune.data.sources.hub import DatasetName, fetch_dataset
from finetune.data.sources.mapping import KEY as MAP_KEY
from finetune.data.sources.mapping import RecordMapping, map_file
from finetune.data.sources.urls import fetch_url
from finetune.data.suggestions import flags_line, listed
from finetune.errors import BadData, MissingFile, UserError
from finetune.io.user_functions import load_function

# A run keeps the rules that it began with, and its identity says which. Version 1 holds out each
# sample by itself, gives BOS to a text's first piece alone, and shuffles every epoch anew. Up to
# version 2, a split goes by the first answer, all of a folder's files are trained on, a false
# label leaves a record out, columns are not found by their names, a workbook gives one sheet,
# reasoning that has no place is dropped, and a control token's text is that token.
DATA_VERSION = 3
_STRAYS_NAMED = 10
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
    has_held_out_files: bool = False  # in its folder, which are not among `files`
    mapping: RecordMapping = field(default_factory=RecordMapping)

    def file_names(self) -> list[str]:
        """Returns each file's path relative to the folder that they share."""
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


def _held_out_files(source: Source, ignore_files: list[str]) -> set[str]:
    if source.dataset:
        return set()
    held_out, doubtful = splits_among(source.file_names())
    if doubtful:
        flags = flags_line({"ignore_files": [*ignore_files, *doubtful]})
        raise BadData(
            f"{source.name}: {listed(doubtful)} may be test data, or only have such a word in its "
            "name. To train on it, list the files one by one. To evaluate on it, move it into a "
            f"folder named test there. To leave it out, add:\n    {flags}"
        )
    return held_out


def _split_by_file_name(sources: list[Source], ignore_files: list[str]) -> list[Source]:
    """Leaves test files out of each training source, and training files out of the others."""
    trained = {source.name for source in sources if not source.is_eval}
    split = []
    for source in sources:
        names = source.file_names()
        held_out = _held_out_files(source, ignore_files)
        wanted = set(names) - held_out
        if source.is_eval:
            is_also_trained = source.name in trained
            others = {name for name in wanted if is_also_trained or names_training(name)}
            wanted = set(names) - others if held_out else set(names)
        files = tuple(
            file for file, name in zip(source.files, names, strict=True) if name in wanted
        )
        has_more = bool(held_out) and not source.is_eval
        split.append(replace(source, files=files, has_held_out_files=has_more))
    return split


def _path_of(file: DataFile | str) -> str:
    """Returns what a file is called, without the archive that it lies in."""
    return str(file).partition("::")[0]


def _without_strays(source: Source, data: DataConfig) -> Source:
    """Moves documents that lie beside records to `left_out`, and drops what may be ignored."""
    if len(source.files) + len(source.left_out) == 1 or source.dataset:
        return replace(source, left_out=())
    files = [file for file in source.files if not is_ignored(_path_of(file), data.ignore_files)]
    if not files:
        raise UserError(f"data.ignore_files leaves no file of {source.name}. Name fewer.")
    files = [file for file in files if not describes_the_data(_path_of(file))] or files
    strays = []
    if any(suffix_of(file) not in DOCUMENTS for file in files):
        options = RecordMapping.of(data).file_options
        strays = [file for file in files if is_a_document(file, options)]
    left_out = [
        str(file)
        for file in (*strays, *source.left_out)
        if not describes_the_data(_path_of(file))
        and not is_ignored(_path_of(file), data.ignore_files)
    ]
    kept = set(files) - set(strays)
    return replace(
        source, files=tuple(file for file in files if file in kept), left_out=tuple(left_out)
    )


def _is_media(file: Path | str) -> bool:
    return media.kind_of_file(_path_of(file)) is not None


def _without_its_images(source: Source) -> Source:
    """Drops the images from `left_out` if the source's records name any, as they are then data."""
    others = tuple(file for file in source.left_out if not _is_media(file))
    if len(others) == len(source.left_out):
        return source
    for file in source.files:
        if suffix_of(file) not in DOCUMENTS or source.mapping.mapped:
            rows = source.mapping.rows(file, ignore_remark)
            if any(media.MENTIONS_A_FILE.search(str(raw)) for _, raw in rows):
                return replace(source, left_out=others)
    return source


def _require_no_strays(sources: list[Source], ignore_files: list[str], of_media: bool) -> None:
    """Stops at files that are not read. Only the records show whether those of media are."""
    read = {os.path.abspath(str(file)) for source in sources for file in source.files}
    left_out = [str(file) for source in sources for file in source.left_out]
    strays = [file for file in dict.fromkeys(left_out) if os.path.abspath(file) not in read]
    strays = [file for file in strays if _is_media(file) == of_media]
    if not strays:
        return
    names = [Path(_path_of(file)).name for file in strays]
    if len(names) > _STRAYS_NAMED:
        names = [f"*{Path(name).suffix}" if Path(name).suffix else name for name in names]
    flags = flags_line({"ignore_files": [*ignore_files, *dict.fromkeys(names)]})
    raise BadData(
        f"{len(strays):,} file(s) lie among the data, and are of another kind or can't be read: "
        f"{listed(strays, _STRAYS_NAMED)}. To train on a text file too, list it as a source of "
        f"its own. To leave them out, add:\n    {flags}"
    )


def _for_files(mapping: RecordMapping, source: Source) -> RecordMapping:
    is_metadata = any(
        Path(name).name.lower().startswith("metadata.") for name in source.file_names()
    )
    return replace(mapping, lists_files=is_metadata and not mapping.is_of_an_earlier_run)


def _with_mappings(sources: list[Source], data: DataConfig, **others: bool) -> list[Source]:
    """Gives each source the config's way to read records, and runs data.map over its files."""
    for file in (file for source in sources for file in source.files):
        if not Path(file).is_file():  # a pipe can be read only once
            kind = BadData if Path(file).exists() else MissingFile  # as a broken link is
            raise kind(f"{file} is not a regular file. Save the data to one first.")
    mapping = RecordMapping.of(data, **others)
    if not data.map:
        return [replace(source, mapping=_for_files(mapping, source)) for source in sources]
    function = load_function(data.map, MAP_KEY)
    as_saved = replace(mapping, columns={}, templates={})  # those name the function's columns
    with_mappings = []
    for source in sources:
        mapped = {
            file: map_file(function, data.map, file, as_saved.rows(file, None), mapping.asks)
            for file in source.files
        }
        own = replace(_for_files(mapping, source), mapped=mapped)
        with_mappings.append(replace(source, mapping=own))
    return with_mappings


def fetched_sources(
    entries: list[Entry], data: DataConfig, evaluates: bool = False, asks: bool = False
) -> list[Source]:
    """Returns the sources of a command's flag. `data` says only how they are read.

    With `evaluates`, a folder gives its test files. With `asks` it gives all, to be answered.
    """
    sources = [_source(entry, False, None, None) for entry in entries]
    sources = [_without_strays(source, data) for source in sources]
    _require_no_strays(sources, data.ignore_files, of_media=False)
    if not asks:
        sources = [replace(source, is_eval=evaluates) for source in sources]
        sources = _split_by_file_name(sources, data.ignore_files)
        sources = [replace(source, is_eval=False) for source in sources]
    _require_listed_once(sources)
    sources = list(map(_without_its_images, _with_mappings(sources, data, asks=asks)))
    _require_no_strays(sources, data.ignore_files, of_media=True)
    return sources


def sources_in(
    flag: str,
    value: Sources,
    data: DataConfig | None = None,
    evaluates: bool = False,
    asks: bool = False,
) -> list[Source]:
    return fetched_sources(entries_of_flag(flag, value), data or DataConfig(), evaluates, asks)


def _is_of(record: Record, entry: Entry) -> bool:
    dataset = entry.place.dataset if isinstance(entry.place, DatasetName) else None
    return record["source"] == entry.name and record["dataset"] == dataset


def sources_of(
    data: DataConfig,
    with_eval: bool = True,
    recorded: Sequence[Record] = (),
    max_bytes: int | None = None,
    version: int | None = None,
) -> list[Source]:
    """Returns the config's sources. A remote one in `recorded` is read as it was then.

    With `max_bytes`, a remote source that is larger raises TooLarge, and is not fetched.
    `version` is the data version of a resumed run, which no stray file stops.
    """
    shuffle_by_key = {"data.instruct_data": data.instruct.shuffle, "data.data": data.shuffle}
    unused = [record for record in recorded if record.get("remote")]
    sources = []
    for entry in entries_of(data, with_eval):  # all are checked before any is fetched
        earlier = next((record for record in unused if _is_of(record, entry)), None)
        if earlier:
            unused.remove(earlier)  # two URLs may differ only in the query, which no name has
        sources.append(_source(entry, shuffle_by_key.get(entry.key, False), earlier, max_bytes))
    is_earlier = version is not None and version < DATA_VERSION
    if not is_earlier:
        sources = [_without_strays(source, data) for source in sources]
        if version is None:
            _require_no_strays(sources, data.ignore_files, of_media=False)
        sources = _split_by_file_name(sources, data.ignore_files)
    _require_listed_once(sources)
    sources = _with_mappings(sources, data, is_of_an_earlier_run=is_earlier)
    sources = list(map(_without_its_images, sources))
    if version is None:
        _require_no_strays(sources, data.ignore_files, of_media=True)
    return sources
