"""Fetches one split of a data set, named OWNER/NAME@REVISION#CONFIG:SPLIT, from the hub.

`datasets` says which files the split has, and our own readers read them. Through Arrow, a date
would lose its format and a call would gain nulls, so the tokens would not be the file's.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.data.copies import Copy, Fetched, index_path, is_intact, require_within, store_copy
from finetune.data.formats.reading import count_records
from finetune.data.formats.rows import SUFFIXES, suffix_of
from finetune.data.values import with_data_urls
from finetune.errors import (
    BadData,
    MissingFile,
    Unavailable,
    UserError,
    brief,
    explain,
    log,
    nearest,
    need,
    note,
)
from finetune.io.files import file_digest, read_json, write_json
from finetune.io.hub import COMMIT
from finetune.io.hub_errors import LOG_IN, causes, download_error, naming_a_full_cache
from finetune.io.stores import without_credentials

PREFIX = "hf:"
_KEYS = ("dataset", "config", "split", "revision", "weight")
_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_NAME = re.compile(
    rf"(?P<dataset>{_ID.pattern})(?:@(?P<revision>[^#:\s]+))?"
    r"(?:#(?P<config>[^:]+))?(?::(?P<split>.+))?",
    re.ASCII,
)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{2,}\d?$")  # not a version, as in name-2.5 or name.v2

_FROM_THE_START = re.compile(r"\[[\d_]*:([\d_]+)\]")  # This needs no count of the split.

# These builders of `datasets` are allowed. The others read media, or unpickle.
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_NEUTRAL_SETTINGS = ("name", "version", "description", "data_dir", "data_files", "features")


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
    """Returns the dataset that a text names, or None. A likely typo in a path is not a dataset."""
    if text.startswith(PREFIX):
        name = _parsed(text.removeprefix(PREFIX))
        if name is None:
            raise UserError(
                f"{key}: {brief(text)} names no data set. Write {PREFIX}OWNER/NAME, "
                "and then any of @REVISION, #CONFIG and :SPLIT, in that order."
            )
        return name
    is_local = os.path.lexists(text.partition("/")[0])
    return _parsed(text) if _may_be_a_dataset(text) and not is_local else None


def _may_be_a_dataset(text: str) -> bool:
    name = _parsed(text)
    return name is not None and "/" in name.dataset and not _FILE_SUFFIX.search(name.dataset)


def prefix_advice(text: str) -> str:
    """Returns advice for a missing path that could also be a dataset's name, or else ""."""
    if not _may_be_a_dataset(text):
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


@contextmanager
def _hub_errors(dataset: str, revision: str | None, key: str) -> Iterator[None]:
    try:
        with naming_a_full_cache():
            yield
    except Exception as error:
        if explain(error):  # ours, or the disk's
            raise
        # Not chained: the addresses in a library's message may hold a signature.
        raise _user_error(dataset, revision, key, error) from None


def _user_error(dataset: str, revision: str | None, key: str, error: Exception) -> UserError:
    from huggingface_hub import errors

    for cause in causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return Unavailable(
                f"{key}: {dataset} is neither a local path nor in the cache, and HF_HUB_OFFLINE "
                "is set. Unset it, or run `finetune validate-data` first, with the network."
            )
        if isinstance(cause, errors.GatedRepoError):
            return Unavailable(
                f"{key}: {dataset} is gated. Accept its terms at "
                f"https://huggingface.co/datasets/{dataset}, then {LOG_IN}."
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return MissingFile(
                f"{key}: {dataset} has no revision {revision or 'main'} on the Hugging Face hub. "
                "Give one of its branches, tags or commits."
            )
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return MissingFile(
                f"{key}: {dataset} does not exist, as a path from {Path.cwd()} or as a data set "
                f"on the Hugging Face hub. Check the spelling; for a private one, {LOG_IN}."
            )
        if isinstance(cause, errors.HfHubHTTPError):
            return Unavailable(f"{key}: {download_error(dataset, revision, cause)}")
    *_, first_cause = causes(error)
    return Unavailable(
        f"{key}: {dataset} is not a local path, and could not be downloaded from the Hugging Face "
        f"hub ({type(first_cause).__name__}). Check the path and the network, and try again."
    )


@dataclass(frozen=True)
class _Slice:
    """A split and the part of it that is wanted, as in `train[:1000]`."""

    split: str
    text: str  # what follows the split's name
    instruction: Any  # datasets' ReadInstruction

    def taken_from(self, files: Iterable[Copy]) -> list[Copy]:
        """Returns the files with the rows that the slice takes, fetching none past its end."""
        if not self.text:
            return list(files)
        end = _FROM_THE_START.fullmatch(self.text)
        counted = []
        total = 0
        for file in files:
            count = count_records(file)
            counted.append((file, total, count))
            total += count
            if end and total >= int(end[1]):
                break
        try:
            (bounds,) = self.instruction.to_absolute({self.split: total})
        except ValueError as error:
            raise BadData(f"{self.split}{self.text}: {brief(error)} Change the slice.") from None
        taken = []
        for file, first, count in counted:
            rows = range(max(bounds.from_ - first, 0), min(bounds.to - first, count))
            if rows:
                taken.append(replace(file, rows=rows))
        return taken


def _slices_of(name: DatasetName, key: str) -> list[_Slice]:
    from datasets import ReadInstruction

    slices = []
    for part in (name.split or "train").split("+"):
        part = part.strip()
        try:
            instruction = ReadInstruction.from_spec(part)
        except ValueError:
            raise UserError(
                f"{key}: the split of {brief(name)} can't be read. "
                "Write it as train, train[:1000], train[10%:20%] or train+test."
            ) from None
        split = re.split(r"[\[(]", part)[0]
        slices.append(_Slice(split, part.removeprefix(split), instruction))
    return slices


def check_dataset(name: DatasetName, key: str) -> None:
    """Makes the checks that need no network."""
    need("datasets", f"{key}: {name} is no local path, and a data set from the hub", "hub")
    _slices_of(name, key)


def fetch_dataset(
    name: DatasetName, key: str, commit: str | None, max_bytes: int | None
) -> Fetched:
    """Returns local copies of a split's files, at `commit` if a run recorded one."""
    from huggingface_hub import dataset_info, is_offline_mode

    revision = commit or name.revision or "main"
    with _hub_errors(name.dataset, revision, key):
        is_commit = COMMIT.fullmatch(revision)
        if (is_commit or is_offline_mode()) and (cached := _from_index(name, revision)):
            if not is_commit:
                log.warning(
                    f"HF_HUB_OFFLINE is set, so {name} is read from the cache, at commit "
                    f"{str(cached.revision)[:12]}. The hub may have a newer one."
                )
            return cached
        info = dataset_info(name.dataset, revision=revision)
        if not COMMIT.fullmatch(info.sha or ""):
            raise ValueError("its answer names no commit")
        fetched = (
            _from_index(name, str(info.sha)) or _Download(name, key, info, max_bytes).fetched()
        )
    for known_as in {revision, str(info.sha)}:
        _write_index(name, known_as, fetched)
    return fetched


def _label(name: DatasetName, file: str) -> str:
    return f"{name} ({file})"


def _index_path(name: DatasetName, revision: str) -> Path:
    return index_path(name.dataset, name.config, name.split or "train", revision)


def _write_index(name: DatasetName, revision: str, fetched: Fetched) -> None:
    files = []
    for file in fetched.files:
        rows = [file.rows.start, file.rows.stop] if file.rows else None
        files.append({"path": str(file.path), "name": file.name, "sha": file.sha256, "rows": rows})
    write_json(_index_path(name, revision), {"commit": fetched.revision, "files": files})


def _from_index(name: DatasetName, revision: str) -> Fetched | None:
    if not _index_path(name, revision).exists():
        return None
    index = read_json(_index_path(name, revision))
    copies = []
    for file in index["files"]:
        path = Path(file["path"])
        if not is_intact(path, file["sha"]):
            return None
        rows = range(*file["rows"]) if file["rows"] else None
        copies.append(Copy(path, _label(name, file["name"]), file["name"], file["sha"], rows))
    return Fetched(tuple(copies), index["commit"])


@dataclass
class _Download:
    name: DatasetName
    key: str
    info: Any  # the hub's DatasetInfo
    max_bytes: int | None
    size: int = 0

    def fetched(self) -> Fetched:
        from huggingface_hub import auth_check

        if self.info.gated:  # datasets would hide the reason
            auth_check(self.info.id, repo_type="dataset")
        slices = _slices_of(self.name, self.key)
        for part in slices:
            self._require_split(part)
        note(f"Fetching {self.name}, at commit {self.info.sha[:12]}.")
        files = [file for part in slices for file in part.taken_from(self._files(part.split))]
        if not files:
            raise BadData(f"{self.key}: {self.name} holds no records. Check the slice.")
        return Fetched(tuple(files), self.info.sha)

    @cached_property
    def _builder(self) -> Any:
        import datasets

        counts_downloads = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
        # That is a request to another host. With a commit, the hub's viewer isn't asked either.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        try:
            # With a cache of its own, datasets would answer a failure with any revision it holds.
            with tempfile.TemporaryDirectory() as empty:
                builder = datasets.load_dataset_builder(
                    f"hf://datasets/{self.info.id}",
                    self.name.config,
                    revision=self.info.sha,
                    cache_dir=empty,
                )
        except (datasets.exceptions.DataFilesNotFoundError, datasets.data_files.EmptyDatasetError):
            raise MissingFile(f"{self.key}: {self.name} holds no data file. Check it.") from None
        except (RuntimeError, ValueError) as error:
            raise self._explained(error) from None
        finally:
            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts_downloads
        if builder.info.builder_name == "imagefolder":
            raise BadData(
                f"{self.key}: {self.name} is a folder of images, which is read only from the disk. "
                f"Run `hf download {self.info.id} --repo-type dataset --local-dir FOLDER`, and "
                "give that folder."
            )
        if builder.info.builder_name not in _BUILDERS:
            raise BadData(
                f"{self.key}: {self.name} is in the {builder.info.builder_name} format, which is "
                f"not read. Give a data set in one of: {', '.join(_BUILDERS)}."
            )
        return builder

    def _explained(self, error: Exception) -> UserError:
        """Returns our message for an error of `datasets`, which only its text identifies."""
        text = without_credentials(str(error))
        start = f"{self.key}: {self.name}"
        if "scripts are no longer supported" in text:
            return BadData(
                f"{start} is made by a script, which is never run. Give its data files as hf:// "
                "URLs, or the revision refs/convert/parquet if it has one."
            )
        listed = re.search(r"(?:Available|available configs): \[(.*?)\]", text)
        if listed is None:
            return BadData(f"{start} can't be read ({brief(text)}). Give its files as hf:// URLs.")
        known = brief(listed[1].replace("'", ""), 400)
        if self.name.config:
            return MissingFile(f"{start} has no config {self.name.config}. It has: {known}.")
        return UserError(
            f"{start} has several configs: {known}. "
            f"Choose one with `config:`, or as {self.name.dataset}#CONFIG."
        )

    def _require_split(self, part: _Slice) -> None:
        splits = [str(split) for split in self._builder.config.data_files]
        if part.split not in splits:
            raise MissingFile(
                f"{self.key}: {self.name.dataset} has no split {part.split}. "
                f"It has: {brief(', '.join(splits), 400)}."
            )

    def _files(self, split: str) -> Iterator[Copy]:
        """Yields the split's files, and downloads each only when it is asked for."""
        root = f"hf://datasets/{self.info.id}@{self.info.sha}/"
        urls = self._builder.config.data_files[split]
        if not all(url.startswith(root) for url in urls):
            raise BadData(
                f"{self.key}: the card of {self.name} names files outside its repository, which "
                "no revision covers. Give their URLs as sources."
            )
        names = [url.removeprefix(root) for url in urls]
        if self._is_plain(names):
            yield from map(self._file, names)
        else:
            for name in names:
                self._count_size(name)
            yield self._rows_by_datasets(split)

    def _is_plain(self, names: list[str]) -> bool:
        """Says whether our readers find the same rows, with no archive, text builder or setting."""
        config = self._builder.config
        usual = type(config)()
        for field in fields(config):
            value = getattr(config, field.name)
            is_tsv = field.name == "sep" and value == "\t"
            is_usual = value == getattr(usual, field.name)
            if field.name not in _NEUTRAL_SETTINGS and not is_usual and not is_tsv:
                return False
        is_text = self._builder.info.builder_name == "text"
        return not is_text and all(suffix_of(name) in SUFFIXES for name in names)

    def _from_hub(self, name: str, **options: Any) -> Any:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(
            self.info.id, name, repo_type="dataset", revision=self.info.sha, **options
        )

    def _count_size(self, name: str) -> None:
        if self.max_bytes is not None:
            self.size += self._from_hub(name, dry_run=True).file_size
            require_within(self.size, self.max_bytes)

    def _file(self, name: str) -> Copy:
        self._count_size(name)
        # If there is an index and its copies were not used, they are missing or damaged.
        is_suspect = _index_path(self.name, self.info.sha).exists()
        path = Path(self._from_hub(name, force_download=is_suspect))
        return Copy(path, _label(self.name, name), name, file_digest(path))

    def _rows_by_datasets(self, split: str) -> Copy:
        def write(path: Path) -> None:
            with path.open("w", encoding="utf-8") as file:
                try:
                    rows = self._builder.as_streaming_dataset(split)
                    # Decoding an image would open whatever file the row names.
                    for row in rows.decode(False) if rows.features else rows:
                        file.write(json.dumps(with_data_urls(row), default=str) + "\n")
                except (ValueError, KeyError, TypeError) as error:
                    raise self._explained(error) from None

        return store_copy(write, _label(self.name, f"the rows of {split}"), f"{split}.jsonl")
