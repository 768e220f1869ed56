"""CSV and TSV, with any usual separator, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO

from finetune.data.formats.headers import (
    HEADER_ROWS,
    SHEET_COLUMNS,
    TITLE_ROWS,
    TOO_MANY_BLANK_ROWS,
    Columns,
    Header,
    find_header,
    header_of,
    width_of,
)
from finetune.data.formats.rows import FileError, FileOptions, Remark, Rows, bounded_lines
from finetune.data.values import MAX_RECORD, TOO_LARGE
from finetune.tokenizer.conversation import RecordError

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;|"}  # the likeliest first
_HEADER_CHARACTERS = 65536  # of a cell, as far as the search for the header looks
_ANY_CELL_SIZE = 2**31 - 1
_QUOTING_ADVICE = "Put such a cell in double quotes, and double those inside it"


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Lifts csv's limit on a cell only while it parses, since the whole process shares that."""
    limit = csv.field_size_limit(_ANY_CELL_SIZE)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def _cells_in(line: str, separator: str) -> list[str]:
    return _next_row(csv.reader([line], delimiter=separator, skipinitialspace=True)) or []


def _rows_by_line(lines: list[str], separator: str) -> dict[int, list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    start = 0
    while (row := _next_row(reader)) is not None:
        rows[start] = [cell[:_HEADER_CHARACTERS] for cell in row[: SHEET_COLUMNS + 1]]
        start = reader.line_num
    return rows


def _readings(lines: list[str], suffix: str) -> list[list[list[str]]]:
    """Returns the row that starts on each line, for each separator. None starts inside a cell."""
    starts = []
    unsplit = None  # all the separators that no line has give these same rows
    for separator in _SEPARATORS[suffix]:
        if any(separator in line for line in lines):
            starts.append(_rows_by_line(lines, separator))
        else:
            unsplit = unsplit or _rows_by_line(lines, separator)
            starts.append(unsplit)
    begins_a_row = [all(number in rows for rows in starts) for number in range(len(lines))]
    return [
        [rows[number] if begins else [] for number, begins in enumerate(begins_a_row)]
        for rows in starts
    ]


def _head(lines: Iterator[str]) -> list[str]:
    """Takes the lines among which the header stands, and fewer once they fill a record."""
    head = []
    size = 0
    for line in itertools.islice(lines, HEADER_ROWS):
        head.append(line)
        size += len(line)
        if size > MAX_RECORD:
            break
    return head


def _first_lines(file: IO[str]) -> list[str]:
    """Those that are not blank. The file is left at its start."""
    lines = [line for line in _head(bounded_lines(file)) if line.strip()]
    file.seek(0)
    return lines


def holds_table(file: IO[str], columns: dict[str, str]) -> bool:
    """Whether a .txt file is a table, as spreadsheets save them, and not prose with commas."""
    lines = _first_lines(file)[: TITLE_ROWS + 2]
    readings = _readings(lines, ".txt")
    header = find_header(readings, columns)
    if header is None or width_of(header.cells) < 2 or header.rows_above + 1 == len(lines):
        return False
    separator = _SEPARATORS[".txt"][header.reading]
    below = lines[header.rows_above + 1]
    fits = len(_cells_in(below, separator)) == len(header.cells) or below.count('"') % 2 == 1
    has_one_word_names = all(len(cell.split()) < 2 for cell in header.cells)
    is_tight = f"{separator} " not in lines[header.rows_above]
    return fits and (header.is_plain(columns) or (has_one_word_names and is_tight))


def looks_tabbed(file: IO[str]) -> bool:
    """Whether its lines all have the same number of cells between tabs."""
    lines = _first_lines(file)
    counts = {line.strip().count("\t") for line in lines}
    return len(lines) > 1 and len(counts) == 1 and counts != {0}


def _are_whole_rows(lines: list[str], separator: str, width: int, is_spaced: bool) -> bool:
    """Whether the lines of one row would each make a row, were it not for a quote."""
    lines = [line for line in lines if line.strip()]
    if len(lines) < 2 or width < 2:
        return False
    for line in lines:
        if line.count(separator) != width - 1 or line.startswith(separator):
            return False
    is_prose = separator != "\t" and not is_spaced and f"{separator} " in "".join(lines[1:])
    return not is_prose


class _RowLines:
    """Feeds the csv reader, and keeps the lines of its current row, which may not be too large."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self.start_row(1)

    def start_row(self, line: int) -> None:
        self._line = line
        self._size = 0
        self.seen: list[str] = []

    def __iter__(self) -> Iterator[str]:
        for text in self._lines:
            self.seen.append(text)
            self._size += len(text)
            if self._size > MAX_RECORD + 1:
                raise FileError(self._line, TOO_LARGE)
            yield text


def read_table(file: IO[str], suffix: str, options: FileOptions, remark: Remark) -> Rows:
    lines = bounded_lines(file)
    head = _head(lines)
    if head and len(head[-1]) > MAX_RECORD + 1:
        raise FileError(len(head), TOO_LARGE)
    if not any(line.strip() for line in head):
        if next(lines, None):
            raise FileError(1, TOO_MANY_BLANK_ROWS)
        return
    header = header_of(_readings(head, suffix), options)
    separator = _SEPARATORS[suffix][header.reading]
    header_text = head[max(header.rows_above, 0)]
    separator_count = header_text.count(separator)
    is_spaced = separator_count > 0 and header_text.count(f"{separator} ") == separator_count
    further_lines = sum(cell.count("\n") for cell in header.cells)  # of names that were wrapped
    header = header._replace(rows_above=header.rows_above + further_lines)
    body = itertools.chain(head[header.rows_above + 1 :], lines)
    yield from _rows(body, header, separator, is_spaced, remark)


def _rows(
    body: Iterator[str], header: Header, separator: str, is_spaced: bool, remark: Remark
) -> Rows:
    table = Columns(header)
    row_lines = _RowLines(body)
    reader = csv.reader(row_lines, delimiter=separator, strict=True, skipinitialspace=is_spaced)
    doubtful = []
    while True:
        line = header.rows_above + reader.line_num + 2
        row_lines.start_row(line)
        try:
            row = _next_row(reader)
        except csv.Error as error:
            raise FileError(line, f"the quoting is broken ({error}). {_QUOTING_ADVICE}") from None
        if row is None:
            break
        if table.holds_no_record(row):
            continue
        swallows_rows = _are_whole_rows(row_lines.seen, separator, len(table.names), is_spaced)
        if swallows_rows and separator == "\t":  # which is often written with no quoting at all
            cause = (
                f"a cell starts with a quote that swallows the next {len(row_lines.seen) - 1} "
                f"row(s). {_QUOTING_ADVICE}, or save the file as CSV"
            )
            yield line, RecordError(cause)
        elif table.overflows(row):
            cause = f"the row has more cells than the header. Quote cells that hold {separator!r}"
            yield line, RecordError(cause)
        else:
            if swallows_rows:
                doubtful.append(line)
            yield line, table.record(row)
    if doubtful:
        remark(
            f"has {len(doubtful):,} quoted cell(s) whose lines look like rows of their own, "
            f"the first at line {doubtful[0]}. Check there for a stray quote"
        )
