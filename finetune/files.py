"""Writing that leaves either the whole result or nothing."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from finetune.errors import UserError

PARTIAL = ".partial"


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SHARDTUNE_CACHE") or user_cache / "shardtune")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON ({error}). Mend it or get the file again."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Mend it or get the file again.")
    return content


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, folder: bool = False) -> Iterator[Path]:
    """Yields a sibling to fill, and renames it to `path` once all of it is on disk."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}{PARTIAL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    if folder:
        partial.mkdir()
    try:
        yield partial
        if folder:
            for written in partial.rglob("*"):
                _sync(written)
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        if os.path.lexists(partial):
            remove(partial)


def require_new(path: Path, flag: str) -> None:
    """An output never replaces anything, so it can't replace an input."""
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
        raise UserError(
            f"{path}: {what} needs {size / 2**20:,.1f} MiB, "
            f"and the disk has {free / 2**20:,.1f} MiB free. "
            "Free some space or choose another path."
        )
