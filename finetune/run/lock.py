"""Keeps a second launch out of a run folder, for as long as the first one lives."""

import os
from pathlib import Path
from typing import IO

from finetune.files import still_names, try_lock

_LOCK_FILE = ".lock"


class FolderLock:
    def __init__(self) -> None:
        self._file: IO[str] | None = None
        self._identity: os.stat_result | None = None

    def take(self, folder: Path) -> bool:
        """In place of the one that it holds. False if a live process has it."""
        file = (folder / _LOCK_FILE).open("a")
        if not try_lock(file.fileno()):
            file.close()
            return False
        self.release()
        self._file = file
        self._identity = os.fstat(file.fileno())
        return True

    def is_on(self, folder: Path) -> bool:
        """False once its file was removed or replaced. From any thread."""
        identity = self._identity
        return identity is not None and still_names(folder / _LOCK_FILE, identity)

    def release(self) -> None:
        self._identity = None
        if self._file:
            self._file.close()
            self._file = None
