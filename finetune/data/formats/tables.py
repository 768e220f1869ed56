"""CSV and TSV, with any usual separator, and perhaps a title above the header."""

import csv
import itertools
from typing import IO, NamedTuple

from finetune.data.formats.rows import NOT_UTF8, FileError, Rows, bounded_lines, is_undecodable
from finetune.data.records import names_a_form
from finetune.data.values import MAX_RECORD, TOO_LARGE, clean_name
from finetune.errors import brief
from finetune.tokenizer.conversation import RecordError

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the likeliest first
_HEADER_LINES = 30
_HEADER_CHARACTERS = 65536
_LONGEST_NAME = 100
# Column names that are also likely values of a cell.
_COMMON_WORDS = {"text", "content", "chat"}


class _Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]


def _names_in(line: str, separator: str) -> list[str]:
    reader = csv.reader([line[:_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True)
    return [clean_name(cell) for cell in next(reader, [])]


def _width(names: list[str]) -> int:
    return len([name for name in names if name])


def _find_header(lines: list[str], separators: str, columns: dict[str, str]) -> _Header:
    single_column = None  # one known word on a line is a title, if a wider header follows
    for index, line in enumerate(lines):
        readings = [
            _Header(index, separator, _names_in(line, separator)) for separator in separators
        ]
        known = [header for header in readings if names_a_form(set(header.names), columns)]
        if not known:
            continue
        header = max(known, key=lambda header: len(header.names))
        width = _width(header.names)
        if width == 1:
            if single_column is None:
                single_column = header
            continue
        # Below a row as wide as itself, a row with a cell that says "text" is data, under a
        # header that we don't know.
        widths_above = [_width(_names_in(above, header.separator)) for above in lines[:index]]
        is_widest = width > max(widths_above, default=0)
        if is_widest or names_a_form(set(header.names) - _COMMON_WORDS, columns):
            return header
    if single_column is not None:
        return single_column
    raise FileError(
        1,
        f"no header names known columns (the first row is {brief(lines[0], 80)}). "
        "Use prompt and completion, messages or text, or name your columns with data.columns",
    )


def _repeats_header(row: list[str], names: list[str]) -> bool:
    """As happens where files were joined."""
    return len(row[0]) < _LONGEST_NAME and [clean_name(cell) for cell in row] == names


def read_table(file: IO[str], suffix: str, columns: dict[str, str]) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    lines = bounded_lines(file)
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not any(line.strip() for line in head):
        return
    lines_above, separator, names = _find_header(head, _SEPARATORS[suffix], columns)
    header_line = lines_above + 1
    for name in names:
        if name and names.count(name) > 1:
            raise FileError(header_line, f"two columns are named {brief(name, 40)}. Rename one")

    header_text = head[lines_above]
    separator_count = header_text.count(separator)
    is_spaced = separator_count > 0 and header_text.count(f"{separator} ") == separator_count
    reader = csv.reader(
        itertools.chain(head[header_line:], lines),
        delimiter=separator,
        strict=True,
        skipinitialspace=is_spaced,
    )
    while True:
        line = header_line + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                raise FileError(line, TOO_LARGE) from None
            raise FileError(
                line,
                f"the quoting is broken ({error}). "
                "Put such a cell in double quotes, and double those inside it",
            ) from None
        is_blank = not "".join(row).strip()
        if is_blank or _repeats_header(row, names):
            continue
        if any(cell.strip() for cell in row[len(names) :]):
            cause = f"the row has more cells than the header. Quote cells that hold {separator!r}"
            yield line, RecordError(cause)
        elif any(map(is_undecodable, row)):
            yield line, RecordError(NOT_UTF8)
        else:
            yield line, dict(zip(names, row, strict=False))
