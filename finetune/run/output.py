"""Keeps a closed terminal, a broken pipe or a full log from ending a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_FAILURES = (OSError, ValueError)  # a closed stream raises ValueError


class _Tolerant:
    """A stream that drops what it can't write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(*_FAILURES):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(*_FAILURES):
            self._stream.flush()

    def isatty(self) -> bool:
        return not self._stream.closed and self._stream.isatty()


def _silence_if_broken(stream: TextIO) -> None:
    """Or Python would fail to flush it at exit, and change the exit status."""
    try:
        stream.flush()
    except _FAILURES:
        with suppress(*_FAILURES), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def tolerant_output() -> Iterator[None]:
    """It replaces the streams, so that it covers the progress bar and libraries too."""
    with open(os.devnull, "w") as nowhere:
        # Python has None for a stream that was closed before it started.
        out = sys.stdout or nowhere
        err = sys.stderr or nowhere
        try:
            with redirect_stdout(_Tolerant(out)), redirect_stderr(_Tolerant(err)):
                yield
        finally:
            _silence_if_broken(out)
            _silence_if_broken(err)
