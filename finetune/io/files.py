"""Reads the user's text files, and writes files atomically, so that none is ever half written."""

import codecs
import errno
import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from finetune.errors import DiskError, UserError, os_error_behind

PARTIAL = ".partial"
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
# UTF-32's mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def expand_path(path: str, origin: str) -> str:
    """Expands ~ and $NAME, unless the path exists as typed. An error names `origin`."""
    if path.startswith("~/") or not os.path.exists(path):
        path = os.path.expanduser(path)
    if os.path.exists(path):
        return path

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2]
        if not os.environ.get(name):
            raise UserError(
                f"{origin} names the environment variable {name}, which is not set. "
                "Export it, or write the path out."
            )
        return os.environ[name]

    return _VARIABLE.sub(value_of, path)


def cache_root() -> Path:
    if chosen := os.environ.get("SHARDTUNE_CACHE"):
        return Path(expand_path(chosen, "SHARDTUNE_CACHE"))
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(expand_path(user_cache, "XDG_CACHE_HOME"), "shardtune")


def private_folder(folder: Path) -> Path:
    """Creates and returns a cache folder that only its owner can enter."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        raise UserError(
            f"{folder}: {error.strerror}. Set SHARDTUNE_CACHE to a writable folder of your own."
        ) from error
    return folder


class DamagedFile(Exception):
    """A compressed file can't be decompressed to its end."""


class _Decompressed(io.RawIOBase):
    """Raises DamagedFile, where each of xopen's back ends has an exception type of its own."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            return self.stream.readinto(buffer)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise  # the disk's fault, not the content's
            raise DamagedFile(str(error)) from error


@contextmanager
def open_text(path: Path, encoding: str = "utf-8", errors: str = "strict") -> Iterator[IO[str]]:
    """Streams the text, in the encoding of its byte-order mark or else in `encoding`.

    Reading it may raise UnicodeError or DamagedFile.
    """
    with (
        path.open("rb") as named,
        # xopen trusts a name over the content, so it gets a file without one.
        open(named.fileno(), "rb", closefd=False) as nameless,
        # It gets no threads, because the process forks while files are open.
        xopen(nameless, "rb", threads=0) as stream,
    ):
        binary = io.BufferedReader(_Decompressed(stream))
        start = binary.peek(4)
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
        yield io.TextIOWrapper(binary, next(marked, encoding), errors)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the complete rows. A kill may have cut one off, or a run may be writing it."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON ({error}). Fix it or get the file again."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Fix it or get the file again.")
    return content


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """Locks until the descriptor is closed. Returns False if another lock is in the way."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)  # or else the disk has no locks
    return True


def still_names(path: Path, opened: os.stat_result) -> bool:
    """Returns whether `path` is still the open file, and has not been replaced."""
    try:
        return os.path.samestat(path.stat(), opened)
    except OSError:
        return False


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def discard(path: Path) -> None:
    """Removes `path`, renaming it first so that it is never half there under its name."""
    remove(path.rename(_partial_name(path)))


def _remove_abandoned(path: Path) -> None:
    """Removes what killed writers of `path` left behind. A live writer holds a lock."""
    pattern = re.compile(rf"\.{re.escape(path.name)}(\.[0-9a-f]{{8}})?{re.escape(PARTIAL)}")
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(path.parent)):
            sibling = path.with_name(name)
            with _opened(sibling) as descriptor:
                is_abandoned = try_lock(descriptor)
            if is_abandoned:
                remove(sibling.rename(_partial_name(path)))


def make_parents(path: Path) -> None:
    """Creates the parents, but not a removed partial folder, which would lack its files."""
    for parent in path.parents:
        is_partial = parent.name.startswith(".") and parent.name.endswith(PARTIAL)
        if is_partial and not parent.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def scratch(path: Path, folder: bool = False) -> Iterator[Path]:
    """Yields an empty sibling of `path` that is this writer's alone, and removes it afterwards."""
    _remove_abandoned(path)
    partial = _partial_name(path)
    try:
        if folder:
            partial.mkdir()
        else:
            partial.touch()
        with _opened(partial) as descriptor:
            try_lock(descriptor, shared=True)
            yield partial
    except Exception as error:
        failure = os_error_behind(error)
        if failure is None or isinstance(error, UserError):
            raise
        # A copy that fails names its source first.
        name = str(failure.filename2 or failure.filename or path).replace(str(partial), str(path))
        raise OSError(failure.errno, failure.strerror, name) from error
    finally:
        with suppress(OSError):  # it must not hide the error that led here
            remove(partial)


def _rename_to_new(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)  # unlike a rename, it fails if the name is taken
    except OSError:
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        partial.replace(path)  # this disk has no hard links


def publish(partial: Path, path: Path, new: bool = False) -> None:
    """Syncs `partial` to disk, and then renames it to `path`."""
    is_folder = partial.is_dir()
    if is_folder:
        for written in partial.rglob("*"):
            _sync(written)
    _sync(partial)
    try:
        if new and not is_folder:
            _rename_to_new(partial, path)
        else:
            partial.replace(path)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        raise UserError(
            f"{path} was written by another command in the meantime, and is left as it is. "
            "Choose a new path."
        ) from error
    _sync(path.parent)


@contextmanager
def atomic(path: Path, folder: bool = False, new: bool = False) -> Iterator[Path]:
    """Yields a sibling to fill, and renames it to `path` once all of it is on disk.

    Of two writers of a folder or of a `new` file, the first to finish wins, and the other is told.
    Any other file replaces what is there.
    """
    path = path.resolve()
    make_parents(path)
    with scratch(path, folder) as partial, _opened(partial) as descriptor:
        yield partial
        if folder and not still_names(partial, os.fstat(descriptor)):
            raise FileNotFoundError(errno.ENOENT, "It was removed while it was being written")
        publish(partial, path, new)


def require_new(path: Path, flag: str) -> None:
    """Refuses an output path that is in use, so that no output can replace an input."""
    is_empty_folder = path.is_dir() and not any(path.iterdir())
    if path.exists() and not is_empty_folder:
        raise UserError(f"{flag}: {path} already exists. Choose a new path, or remove it first.")
    if path.is_mount() or path.resolve() == Path.cwd():  # the finished output is renamed into place
        raise UserError(
            f"{flag}: {path} is a mount point or the working folder. Choose a new folder inside it."
        )


def require_space(path: Path, size: int, what: str) -> None:
    existing = path.resolve()
    while not existing.exists():
        existing = existing.parent
    free = shutil.disk_usage(existing).free
    if free < size:
        raise DiskError(
            f"{path}: {what} needs {size / 2**20:,.1f} MiB, "
            f"and the disk has {free / 2**20:,.1f} MiB free. "
            "Free some space or choose another path."
        )
