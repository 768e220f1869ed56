"""Turns a user's file into text: UTF-8, UTF-16 or UTF-32, and never a guessed code page."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

_SAMPLE_BYTES = 256


class DamagedFile(Exception):
    """A compressed file can't be unpacked to its end."""


class _Unpacked(io.RawIOBase):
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


def _encoding_of(start: bytes) -> str:
    # Not charset-normalizer: even when held to Unicode, it takes some short or damaged UTF-8 for
    # UTF-16, and some UTF-16 for the other byte order. The result would train as Chinese text.
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even_zeros = start[::2].count(0)
    odd_zeros = start[1::2].count(0)
    if max(even_zeros, odd_zeros) <= len(start) / 4:
        return "utf-8-sig"
    if odd_zeros > even_zeros:
        return "utf-16-le"
    return "utf-16-be"


@contextmanager
def open_text(path: Path, utf8_errors: str = "strict") -> Iterator[IO[str]]:
    """Streams the text, unpacked if need be. Reading it may raise UnicodeError or DamagedFile."""
    with (
        path.open("rb") as named,
        # xopen trusts a name over the content, so it gets a file without one.
        open(named.fileno(), "rb", closefd=False) as nameless,
        # Without threads, since the process forks while files are open.
        xopen(nameless, "rb", threads=0) as stream,
    ):
        binary = io.BufferedReader(_Unpacked(stream))
        encoding = _encoding_of(binary.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES])
        errors = utf8_errors if encoding == "utf-8-sig" else "strict"
        yield io.TextIOWrapper(binary, encoding, errors)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
