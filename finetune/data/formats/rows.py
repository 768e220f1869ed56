"""The kinds of data file, what every reader yields, and the checks that the readers share."""

import pickle
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import IO, Any

from finetune.data.values import MAX_RECORD, TOO_LARGE
from finetune.tokenizer.conversation import RecordError

TABLES = (".csv", ".tsv")
ARROW = (".arrow", ".feather")
MARKDOWN = (".md", ".markdown")
DOCUMENTS = (".txt", *MARKDOWN)
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLES, ".xlsx", ".parquet", *ARROW, *DOCUMENTS)
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")

# A row is JSON text still to be parsed, a record, or the reason why it is bad.
Raw = str | dict[str, Any] | RecordError
Rows = Iterator[tuple[int, Raw]]  # each with its line
# A callback for a warning about a file. The text follows the file's name, and ends with a remedy.
Remark = Callable[[str], None]

MAX_GAP = 16 * MAX_RECORD
MAX_GAP_LINES = 2**20  # a spreadsheet may save all of its empty rows, and it has this many
_TOO_MUCH_BLANK = (
    f"from here on, over {MAX_GAP_LINES:,} lines or {MAX_GAP >> 20} MiB are blank. Remove them"
)
_BLANK_LINE = re.compile(r'[\s,;|"\ufeff\x1a]*')  # with a table's empty cells
_SKIPPED_AT_ONCE = 2**20


def size_of(raw: Raw) -> int:
    """Returns about how many characters a row has. `str` would be slow for an image's bytes."""
    return len(raw if isinstance(raw, str) else pickle.dumps(raw))


def uncompressed_name(path: Path) -> str:
    if path.suffix.lower() in COMPRESSIONS:
        return path.stem
    return path.name


def suffix_of(path: str | PathLike[str]) -> str:
    return Path(uncompressed_name(Path(path))).suffix.lower()


@dataclass(frozen=True)
class FileOptions:
    """The config's data keys that affect how a file is read."""

    columns: dict[str, str] = field(default_factory=dict)  # a table's header names these
    encoding: str = "utf-8"
    header: bool = True
    ignore_files: tuple[str, ...] = ()  # and sheets
    is_of_an_earlier_run: bool = False  # reads one sheet, and drops rows above a header


class FileError(Exception):
    """A fault that hides the rest of the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line = line
        self.cause = cause


class Gap:
    """Bounds how much a reader passes over between two records.

    A small compressed file can hold gigabytes of blank lines, or of records that are too large.
    """

    def __init__(self, cause: str = _TOO_MUCH_BLANK) -> None:
        self._cause = cause
        self._first_line = 0
        self._next_line = 0
        self._characters = 0

    def add(self, line: int, line_ends: int, characters: int) -> None:
        """Counts text that starts on `line`. A new gap begins unless the last one ended there."""
        if line != self._next_line:
            self._first_line = line
            self._characters = 0
        self._next_line = line + line_ends
        self._characters += characters
        if self._next_line - self._first_line > MAX_GAP_LINES or self._characters > MAX_GAP:
            raise FileError(self._first_line, self._cause)


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """Yields the lines. One over MAX_RECORD is cut just past that, and is never held in full."""
    blank = Gap()
    too_large = Gap(TOO_LARGE)
    number = 0
    while line := file.readline(MAX_RECORD + 2):
        number += 1
        if _BLANK_LINE.fullmatch(line):
            blank.add(number, 1, len(line))
        yield line
        if len(line) > MAX_RECORD:
            while line and not line.endswith("\n"):
                too_large.add(number, 0, len(line))
                line = file.readline(_SKIPPED_AT_ONCE)
            too_large.add(number, 1, len(line))
