"""Reads CSV and TSV with any usual separator, and finds the header of any table.

A "reading" is the first rows of a table, split into cells by one of the possible separators.
"""

import csv
import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from finetune.data.formats.rows import FileError, FileOptions, Remark, Rows, bounded_lines
from finetune.data.records.forms import names_a_form
from finetune.data.records.prompt_completion import has_likely_names
from finetune.data.values import MAX_COLUMNS, MAX_RECORD, TOO_LARGE, clean_name
from finetune.errors import brief
from finetune.tokenizer.conversation import RecordError

HEADER_ROWS = 30  # The header is among this many first rows.
TOO_MANY_BLANK_ROWS = f"its first {HEADER_ROWS} rows are empty. Remove them"
TITLE_ROWS = 2  # This many rows above a header may be as wide as a record.
SHEET_COLUMNS = 2**14  # Excel's limit. A table that it saves may be padded to so many.
_PADDING_OF_A_NAME = 100  # characters
# Column names that are also likely values of a cell.
_COMMON_WORDS = {"text", "content", "chat"}

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;|"}  # the most usual first
_HEADER_CHARACTERS = 65536  # of a cell, as far as the search for the header looks
_ANY_CELL_SIZE = 2**31 - 1
_QUOTING_ADVICE = "Put such a cell in double quotes, and double those inside it"


class Header(NamedTuple):
    rows_above: int  # -1 in a table that has no header
    reading: int  # the index of the reading in which it was found
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [clean_name(cell) for cell in self.cells]

    def is_plain(self, columns: dict[str, str]) -> bool:
        """Says whether it names a form of record, even without the words that any row may hold."""
        return names_a_form(set(self.names) - _COMMON_WORDS, columns)


def width_of(cells: list[str]) -> int:
    """Returns the number of cells that are not blank."""
    return len([cell for cell in cells if clean_name(cell)])


def holds_name(cell: str, name: str) -> bool:
    """Says whether a cell holds that clean name. A long cell is ruled out without cleaning it."""
    return len(cell) < len(name) + _PADDING_OF_A_NAME and clean_name(cell) == name


def find_header(readings: Sequence[list[list[str]]], columns: dict[str, str]) -> Header | None:
    """Returns the first row that names a known form of record, or None if no row does."""
    single_column = None  # one known word on a line is a title, if a wider header follows
    for index in range(len(readings[0])):
        candidates = [Header(index, number, rows[index]) for number, rows in enumerate(readings)]
        known = [header for header in candidates if names_a_form(set(header.names), columns)]
        if not known:
            continue
        header = max(known, key=lambda header: len(header.cells))
        width = width_of(header.cells)
        if width == 1:
            if single_column is None:
                single_column = header
            continue
        # Below a row as wide as itself, a row with a cell that says "text" is data, under a
        # header that we don't know.
        widths_above = [width_of(above) for above in readings[header.reading][:index]]
        if width > max(widths_above, default=0) or header.is_plain(columns):
            return header
    return single_column


def _first_full_row(readings: Sequence[list[list[str]]]) -> Header:
    """Returns the first row that is as wide as most are, and so is no title."""
    candidates = []
    for reading, rows in enumerate(readings):
        filled = {number: row for number, row in enumerate(rows) if width_of(row)}
        widths = [len(row) for row in filled.values()]
        if not widths:
            continue
        if widths[0] > 1:  # a line of one cell may be a note
            widths = [width for width in widths if width > 1]
        usual = statistics.mode(widths)
        full = [number for number, row in filled.items() if len(row) == usual]
        # A spreadsheet pads its title with empty cells.
        number = next((number for number in full if width_of(filled[number][1:])), full[0])
        candidates.append((usual == 1, number, -usual, Header(number, reading, filled[number])))
    return min(candidates)[-1] if candidates else Header(0, 0, [""])


def _row_of_likely_names(readings: Sequence[list[list[str]]]) -> Header | None:
    """Returns the row that has names such as review and sentiment, if only a title is above it."""
    for reading, rows in enumerate(readings):
        filled = [(number, row) for number, row in enumerate(rows) if width_of(row)]
        for number, row in filled[: TITLE_ROWS + 1]:
            # Further down, a record may have a few words that only end like such names.
            names = [cell for cell in row if number == filled[0][0] or len(cell.split()) == 1]
            if has_likely_names(names):
                return Header(number, reading, row)
    return None


def header_of(readings: Sequence[list[list[str]]], options: FileOptions) -> Header:
    """Returns the row that names known columns, or else the first full one."""
    if not options.header:
        first = _first_full_row(readings)
        return Header(-1, first.reading, [""] * len(first.cells))
    header = find_header(readings, options.columns) or _row_of_likely_names(readings)
    if header is None:
        return _first_full_row(readings)
    above = readings[header.reading][: header.rows_above]
    records = [row for row in above if width_of(row) >= max(width_of(header.cells), 2)]
    if len(records) > TITLE_ROWS and not options.is_of_an_earlier_run:
        raise FileError(
            header.rows_above + 1,
            f"this looks like the header, and the {len(records)} rows above it would be lost. "
            "Remove them, or save each table as a file of its own",
        )
    return header


class Columns:
    """A table's column names, checked, by which its rows become records."""

    def __init__(self, header: Header) -> None:
        self.clean_names = header.names
        if width_of(header.cells) > MAX_COLUMNS or len(header.cells) > SHEET_COLUMNS:
            cause = f"the table has over {MAX_COLUMNS:,} columns. Keep those that you train on"
            raise FileError(max(header.rows_above, 0) + 1, cause)
        for name, count in Counter(self.clean_names).items():
            if name and count > 1:
                cause = f"two columns are named {brief(name, 40)}. Rename one"
                raise FileError(header.rows_above + 1, cause)
        self.names = []
        for number, cell in enumerate(header.cells, 1):
            self.names.append(cell.strip() if clean_name(cell) else f"column_{number}")

    def holds_no_record(self, row: list[str]) -> bool:
        """Says whether the row is blank, or repeats the header, as in concatenated files."""
        if not "".join(row).strip():
            return True
        return len(row) == len(self.clean_names) and all(map(holds_name, row, self.clean_names))

    def record(self, row: list[str]) -> dict[str, str]:
        """Returns a row's record, without the empty unnamed cells that pad a spreadsheet."""
        cells = zip(self.names, self.clean_names, row, strict=False)
        return {name: cell for name, is_named, cell in cells if is_named or cell}


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Returns the next row. csv's process-wide limit on a cell is lifted only while it parses."""
    limit = csv.field_size_limit(_ANY_CELL_SIZE)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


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
    """Takes the lines that may hold the header, and fewer once they fill a record."""
    head = []
    size = 0
    for line in itertools.islice(lines, HEADER_ROWS):
        head.append(line)
        size += len(line)
        if size > MAX_RECORD:
            break
    return head


def _first_lines(file: IO[str]) -> list[str]:
    """Returns the first lines that are not blank, and leaves the file at its start."""
    lines = [line for line in _head(bounded_lines(file)) if line.strip()]
    file.seek(0)
    return lines


def holds_table(file: IO[str], columns: dict[str, str]) -> bool:
    """Says whether a .txt file is a table, as spreadsheets save them, and not prose with commas."""
    lines = _first_lines(file)[: TITLE_ROWS + 2]
    readings = _readings(lines, ".txt")
    header = find_header(readings, columns)
    if header is None or width_of(header.cells) < 2 or header.rows_above + 1 == len(lines):
        return False
    separator = _SEPARATORS[".txt"][header.reading]
    below = lines[header.rows_above + 1]
    cells = _next_row(csv.reader([below], delimiter=separator, skipinitialspace=True)) or []
    fits = len(cells) == len(header.cells) or below.count('"') % 2 == 1
    has_one_word_names = all(len(cell.split()) < 2 for cell in header.cells)
    is_tight = f"{separator} " not in lines[header.rows_above]
    return fits and (header.is_plain(columns) or (has_one_word_names and is_tight))


def looks_tabbed(file: IO[str]) -> bool:
    """Says whether its lines all have the same number of cells between tabs."""
    lines = _first_lines(file)
    counts = {line.strip().count("\t") for line in lines}
    return len(lines) > 1 and len(counts) == 1 and counts != {0}


def _look_like_rows(lines: list[str], separator: str, width: int, is_spaced: bool) -> bool:
    """Says whether the lines of one row would each make a row, were it not for a quote."""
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
        swallows_rows = _look_like_rows(row_lines.seen, separator, len(table.names), is_spaced)
        if swallows_rows and separator == "\t":  # which is often written with no quoting at all
            cause = (
                f"a cell starts with a quote that swallows the next {len(row_lines.seen) - 1} "
                f"row(s). {_QUOTING_ADVICE}, or save the file as CSV"
            )
            yield line, RecordError(cause)
        elif any(cell.strip() for cell in row[len(table.names) :]):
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
