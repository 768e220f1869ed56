"""Finds a table's header, and makes records of the rows below it."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from finetune.data.column_names import names_a_prompt_and_an_answer
from finetune.data.formats.rows import FileError, FileOptions
from finetune.data.records import names_a_form
from finetune.data.values import MAX_COLUMNS, clean_name
from finetune.errors import brief

HEADER_ROWS = 30  # it is among the first so many
TOO_MANY_BLANK_ROWS = f"its first {HEADER_ROWS} rows are empty. Remove them"
TITLE_ROWS = 2  # so many above a header may be as wide as a record
SHEET_COLUMNS = 2**14  # Excel's limit. A table that it saves may be padded to so many.
_PADDING_OF_A_NAME = 100  # characters
# Column names that are also likely values of a cell.
_COMMON_WORDS = {"text", "content", "chat"}


class Header(NamedTuple):
    rows_above: int  # -1 in a table that has no header
    reading: int  # which of the ways to cut the rows into cells
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [clean_name(cell) for cell in self.cells]

    def is_plain(self, columns: dict[str, str]) -> bool:
        """Whether it names a form even without the words that any row may hold."""
        return names_a_form(set(self.names) - _COMMON_WORDS, columns)


def width_of(cells: list[str]) -> int:
    return len([cell for cell in cells if clean_name(cell)])


def spells(cell: str, tidy_name: str) -> bool:
    """Whether a cell holds that name. A long text is not tidied only to see that it differs."""
    return len(cell) < len(tidy_name) + _PADDING_OF_A_NAME and clean_name(cell) == tidy_name


def find_header(readings: Sequence[list[list[str]]], columns: dict[str, str]) -> Header | None:
    """Each reading is the first rows, cut into cells in another way."""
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
            if names_a_prompt_and_an_answer(names):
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
    def __init__(self, header: Header) -> None:
        self.tidy = header.names
        if width_of(header.cells) > MAX_COLUMNS or len(header.cells) > SHEET_COLUMNS:
            cause = f"the table has over {MAX_COLUMNS:,} columns. Keep those that you train on"
            raise FileError(max(header.rows_above, 0) + 1, cause)
        for name, count in Counter(self.tidy).items():
            if name and count > 1:
                cause = f"two columns are named {brief(name, 40)}. Rename one"
                raise FileError(header.rows_above + 1, cause)
        self.names = []
        for number, cell in enumerate(header.cells, 1):
            self.names.append(cell.strip() if clean_name(cell) else f"column_{number}")

    def holds_no_record(self, row: list[str]) -> bool:
        """It is blank, or repeats the header, as happens where files were joined."""
        if not "".join(row).strip():
            return True
        return len(row) == len(self.tidy) and all(map(spells, row, self.tidy))

    def overflows(self, row: list[str]) -> bool:
        return any(cell.strip() for cell in row[len(self.names) :])

    def record(self, row: list[str]) -> dict[str, str]:
        """Leaves out the empty cells of unnamed columns, which a spreadsheet adds in thousands."""
        cells = zip(self.names, self.tidy, row, strict=False)
        return {name: cell for name, is_named, cell in cells if is_named or cell}
