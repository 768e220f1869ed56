"""Turns a user's file into text: UTF-8, UTF-16 or UTF-32, and a code page only on request."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from xopen import xopen

WINDOWS_1252 = "cp1252"

_SAMPLE_BYTES = 256
_BLOCK = 2**20
# xopen goes by the first three letters alone, with which a text may start too.
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
# In text read as UTF-8 with surrogateescape: a character that was UTF-8 after all, a byte that
# Windows-1252 doesn't have, or the runs of high bytes that other scripts' code pages make.
_NOT_WINDOWS_1252 = re.compile(
    "[^\x01-\x7f\udc80-\udcff]|[\udc81\udc8d\udc8f\udc90\udc9d]|[\udca1-\udcff]{4}"
)
_WORD_WITH_HIGH_BYTE = re.compile("[A-Za-z]{0,20}[\udc80-\udcff][A-Za-z\udc80-\udcff]{0,20}")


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


def _unpacked(file: io.BufferedReader) -> Any:
    start = file.peek(_SAMPLE_BYTES)
    if start.startswith(b"BZh") and not _BZIP2.match(start):
        return nullcontext(file)
    return xopen(file, "rb", threads=0)  # without threads: the process forks while files are open


@contextmanager
def open_text(
    path: Path, utf8_errors: str = "strict", encoding: str | None = None
) -> Iterator[IO[str]]:
    """Streams the text, unpacked if need be. Reading it may raise UnicodeError or DamagedFile."""
    with (
        path.open("rb") as named,
        # xopen trusts a name over the content, so it gets a file without one.
        open(named.fileno(), "rb", closefd=False) as nameless,
        _unpacked(nameless) as stream,
    ):
        binary = io.BufferedReader(_Unpacked(stream))
        encoding = encoding or _encoding_of(binary.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES])
        errors = utf8_errors if encoding in ("utf-8", "utf-8-sig") else "strict"
        yield io.TextIOWrapper(binary, encoding, errors)


def windows_1252_word(path: Path) -> str | None:
    """If the file can only be read in a code page, and this one fits, a word that depends on it.

    Nothing proves a code page right, so whoever reads the file in it shows the user this word.
    """
    word = None
    with open_text(path, "surrogateescape", "utf-8") as file:
        while block := file.read(_BLOCK):
            if block.isascii() and "\0" not in block:
                continue
            if _NOT_WINDOWS_1252.search(block):
                return None
            word = word or _WORD_WITH_HIGH_BYTE.search(block)
    if word is None:
        return None
    return word[0].encode("utf-8", "surrogateescape").decode(WINDOWS_1252)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
