"""The folder of tokens, mapped data and images: readable by its owner alone, and bounded in size.

Past the bound, the entries that were used longest ago are removed. A process lists those that it
uses in a file that it keeps locked, and they stay for as long as it lives.
"""

import fcntl
import math
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

from finetune.errors import UserError, brief
from finetune.io.files import cache_root, discard, private_folder, try_lock

LIMIT_VARIABLE = "SHARDTUNE_CACHE_GB"
_DEFAULT_LIMIT_GB = 20
_IN_USE = ".in-use-"

_holder_of: dict[int, int] = {}  # for a worker, the process that holds entries in its place


def folder() -> Path:
    return cache_root() / "data"


def create() -> Path:
    return private_folder(folder())


@cache
def _in_use_file(parent: Path, process: int) -> IO[str]:
    """Returns this process's list of entries, which stays open and locked until it ends."""
    with _prune_lock(parent):
        file = (parent / f"{_IN_USE}{uuid.uuid4().hex}").open("w")
        try_lock(file.fileno())
    return file


def _prune_lock(parent: Path) -> IO[str]:
    """Returns a locked file, so that no entry is taken into use while another process prunes."""
    lock = (parent / ".prune.lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def hold(*names: str) -> None:
    """Keeps entries, which need not exist yet, from being pruned while this process lives."""
    with suppress(OSError, UserError):  # a cache that can't be written is not pruned either
        in_use = _in_use_file(create(), _holder_of.get(os.getpid(), os.getpid()))
        with _prune_lock(folder()):
            print(*names, file=in_use, flush=True)
    parent = folder()
    for name in names:
        with suppress(OSError):
            os.utime(parent / name)


def hold_through(parent: int) -> None:
    """Makes this forked worker's holds last as long as its parent, which has called `hold`."""
    _holder_of[os.getpid()] = parent


def store(name: str, content: bytes) -> None:
    """Writes an entry that is one file, and that its reader checks against a digest.

    Unlike `atomic`, it neither waits for the disk nor lists the folder, which may be very large.
    """
    partial = create() / f"partial-{uuid.uuid4().hex}"
    hold(partial.name)
    try:
        partial.touch(0o600)
        partial.write_bytes(content)
        partial.replace(folder() / name)
    finally:
        partial.unlink(missing_ok=True)


def _limit_in_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 1e9
    raise UserError(f"{LIMIT_VARIABLE} should be a number of gigabytes, not {brief(text, 40)}.")


def _entries_in_use() -> set[str]:
    """Returns the names of the entries in use, and removes the lists of ended processes."""
    names = set()
    for path in folder().glob(f"{_IN_USE}*"):
        with path.open() as file:
            if try_lock(file.fileno(), shared=True):
                path.unlink()
            else:
                names.update(file.read().split())
    return names


def _size(entry: Path) -> int:
    files = list(entry.iterdir()) if entry.is_dir() else [entry]
    return sum(file.stat().st_size for file in files)


def room() -> float:
    """Returns how many bytes the limit leaves beside the entries that are in use."""
    used = 0
    with _prune_lock(create()):
        for name in _entries_in_use():
            with suppress(OSError):  # it is not written yet
                used += _size(folder() / name)
    return _limit_in_bytes() - used


def prune() -> None:
    """Removes the least recently used entries that are not in use, until the folder fits."""
    limit = _limit_in_bytes()
    with suppress(OSError), _prune_lock(folder()):
        in_use = _entries_in_use()
        entries = [path for path in folder().iterdir() if "." not in path.name]
        entries.sort(key=lambda entry: entry.stat().st_mtime_ns)
        sizes = {entry: _size(entry) for entry in entries}
        total = sum(sizes.values())
        for entry in entries:
            if total > limit and entry.name not in in_use:
                discard(entry)
                entry.with_suffix(".lock").unlink(missing_ok=True)
                total -= sizes[entry]
