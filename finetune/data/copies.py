"""Local copies of remote files, which messages still call by the user's name for them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from finetune.errors import UserError
from finetune.io.files import cache_root, file_digest, private_folder, publish, scratch


@dataclass(frozen=True)
class Copy:
    """As text it is its label, and as a path it is the copy."""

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
    files: tuple[Copy, ...]
    revision: str | None  # a commit, or a single file's ETag
    left_out: tuple[str, ...] = ()
    query_sha256: str | None = None  # of its URL


class TooLarge(UserError):
    """For a command that would rather do without the data than wait for it."""


def require_within(size: int, max_bytes: int | None) -> None:
    if max_bytes is not None and size > max_bytes:
        raise TooLarge("The data is large; `finetune validate-data` counts them.")


def copies_folder() -> Path:
    return private_folder(cache_root() / "sources")


def note_path(*about: object) -> Path:
    """Where to note which copies something has. Its name shows no part of a URL."""
    return copies_folder() / "notes" / hashlib.sha256(repr(about).encode()).hexdigest()


def _place(sha256: str, name: str) -> Path:
    """It keeps its suffixes, by which it is read."""
    return copies_folder() / sha256 / f"data{''.join(Path(name).suffixes[-2:])}"


def is_intact(path: Path, sha256: str) -> bool:
    return path.is_file() and file_digest(path) == sha256


def kept_copy(sha256: str, label: str, name: str) -> Copy | None:
    path = _place(sha256, name)
    return Copy(path, label, name, sha256) if is_intact(path, sha256) else None


def keep_copy(write: Callable[[Path], None], label: str, name: str) -> Copy:
    """By its content, so a newer version never replaces the one that a run began with."""
    with scratch(copies_folder() / "download") as partial:
        write(partial)
        sha256 = file_digest(partial)
        path = _place(sha256, name)
        path.parent.mkdir(exist_ok=True)
        publish(partial, path)
    return Copy(path, label, name, sha256)
