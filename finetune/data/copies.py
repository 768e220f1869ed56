"""Local copies of remote files, which messages still call by the user's name for them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from finetune.errors import UserError
from finetune.io.files import cache_root, file_digest, private_folder, publish, scratch

_COPIES = "sources"


@dataclass(frozen=True)
class Copy:
    """A local copy of a remote file. `str` gives its label, and `os.fspath` the copy's path."""

    path: Path
    label: str
    name: str  # within its source
    sha256: str
    rows: range | None = None  # the records that a slice takes, counted from 0

    def __str__(self) -> str:
        return self.label

    def __fspath__(self) -> str:
        return str(self.path)


DataFile = Path | Copy


@dataclass(frozen=True)
class Fetched:
    """The local copies of one remote source."""

    files: tuple[Copy, ...]
    revision: str | None  # a commit, or a single file's ETag
    left_out: tuple[str, ...] = ()
    query_sha256: str | None = None  # of its URL


class TooLarge(UserError):
    """The data is over `max_bytes`, which a command sets if it would rather not wait for it."""


def require_within(size: int, max_bytes: int | None) -> None:
    if max_bytes is not None and size > max_bytes:
        raise TooLarge("The data is large; `finetune validate-data` counts them.")


def copies_folder() -> Path:
    return private_folder(cache_root() / _COPIES)


def holds_saved_records(path: Path) -> bool:
    """Says whether it is the file in which data that was given in Python is saved."""
    return path.name.startswith("records-") and path.parent.name == _COPIES


def index_path(*about: object) -> Path:
    """Returns the file that records which copies a source has. Its name hides any URL."""
    return copies_folder() / "notes" / hashlib.sha256(repr(about).encode()).hexdigest()


def _copy_path(sha256: str, name: str) -> Path:
    """Returns the path of a copy, which keeps the suffixes that choose its reader."""
    return copies_folder() / sha256 / f"data{''.join(Path(name).suffixes[-2:])}"


def is_intact(path: Path, sha256: str) -> bool:
    return path.is_file() and file_digest(path) == sha256


def find_copy(sha256: str, label: str, name: str) -> Copy | None:
    """Returns the stored copy with this digest, or None if it is missing or damaged."""
    path = _copy_path(sha256, name)
    return Copy(path, label, name, sha256) if is_intact(path, sha256) else None


def store_copy(write: Callable[[Path], None], label: str, name: str) -> Copy:
    """Stores what `write` writes under its digest, so that no newer version replaces a run's."""
    with scratch(copies_folder() / "download") as partial:
        write(partial)
        sha256 = file_digest(partial)
        path = _copy_path(sha256, name)
        path.parent.mkdir(exist_ok=True)
        publish(partial, path)
    return Copy(path, label, name, sha256)
