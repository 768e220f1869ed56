"""Reads Excel's .xlsx files. A row's number in its sheet stands for its line."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from finetune.data.copies import DataFile
from finetune.data.formats.folders import is_ignored, mentions_a_held_out_split
from finetune.data.formats.rows import FileError, FileOptions, Rows
from finetune.data.formats.tables import (
    HEADER_ROWS,
    SHEET_COLUMNS,
    TOO_MANY_BLANK_ROWS,
    Columns,
    Header,
    find_header,
    header_of,
    holds_name,
    width_of,
)
from finetune.data.suggestions import flags_line
from finetune.data.values import MAX_RECORD, TOO_LARGE
from finetune.errors import BadData, brief, need
from finetune.tokenizer.conversation import RecordError

_MAX_ROWS = 2**20  # Excel's own limit
_LINES_OF_A_NOTE = 10
# The tags around a sheet's row, and around a text in the table that the sheets share.
_RECORD_TAG = re.compile(rb'<(/?)(?:\w+:)?(?:row|si|sheetData)\b(?: r="(\d+)")?')
_NUMBER_FORMAT = re.compile(r"(?P<groups>#,##)?(?P<digits>0+)(\.(?P<places>0+))?(?P<percent>%)?")


class _WorkbookError(Exception):
    """A fault of the workbook that lies in no single row."""


class _BoundedPart(io.BufferedIOBase):
    """Unpacks one of a workbook's XML files, and stops inside a row that is too large."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._is_in_record = False
        self._row = b""
        self._size = 0

    def read(self, size: int | None = -1) -> bytes:
        chunk = self._stream.read(-1 if size is None else size)
        if tags := _RECORD_TAG.findall(chunk):
            closes, self._row = tags[-1]
            self._is_in_record = not closes
            self._size = 0
        elif self._is_in_record:
            self._size += len(chunk)
        if self._size > MAX_RECORD and self._row:
            raise FileError(int(self._row), TOO_LARGE)
        if self._size > MAX_RECORD:
            raise _WorkbookError(f"in one of its rows, {TOO_LARGE}.")
        return chunk

    def close(self) -> None:
        self._stream.close()


class _BoundedArchive(zipfile.ZipFile):
    def open(self, *arguments: Any, **keywords: Any) -> Any:
        return _BoundedPart(super().open(*arguments, **keywords))


def _number_text(value: float, number_format: str | None) -> str:
    """Returns a number as the sheet shows it, for the plain formats. Excel keeps 15 digits."""
    match = _NUMBER_FORMAT.fullmatch(number_format or "")
    if not match:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    places = len(match["places"] or "")
    width = len(match["digits"]) + (places + 1 if places else 0)
    groups = "," if match["groups"] else ""
    kind = "%" if match["percent"] else "f"
    return f"{value:0{width}{groups}.{places}{kind}}"


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    # Excel stores a carriage return as this escape.
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _filled_rows(sheet: Any) -> Iterator[tuple[int, dict[int, Any], int]]:
    """Yields each row's number, its filled cells by column from 0, and its width with any others.

    openpyxl's iter_rows makes up every empty row and cell, and one formatted cell at the far
    right gives a row 16,384 of them. So this takes the stored cells from its parser.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book = sheet.parent
    with sheet._get_source() as source:
        parser = WorkSheetParser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for line, stored in parser.parse():
            filled = [cell for cell in stored if cell["value"] not in (None, "")]
            if not filled:
                continue
            width = max(cell["column"] for cell in stored)
            if line > _MAX_ROWS or width > SHEET_COLUMNS:
                raise FileError(
                    line,
                    f"a sheet may have {_MAX_ROWS:,} rows and {SHEET_COLUMNS:,} columns, as in "
                    "Excel. Save the table as CSV",
                )
            if sum(len(str(cell["value"])) for cell in filled) > MAX_RECORD:
                raise FileError(line, TOO_LARGE)  # many of its cells may share one stored text
            yield line, {cell["column"] - 1: ReadOnlyCell(sheet, **cell) for cell in filled}, width


def _first_rows(sheet: Any) -> list[list[str]]:
    """Returns the rows that may hold the header, up to the last column that any fills."""
    first = list(takewhile(lambda row: row[0] <= HEADER_ROWS, _filled_rows(sheet)))
    widest = max((max(cells) + 1 for _, cells, _ in first), default=0)
    rows: list[list[str]] = [[] for _ in range(HEADER_ROWS)]
    for line, cells, width in first:
        columns = range(min(width, widest))
        rows[line - 1] = [_cell_text(cells[index]) if index in cells else "" for index in columns]
    return rows


def _is_a_note(rows: list[list[str]]) -> bool:
    """Says whether a sheet has only a few lines in one column, as a cover does."""
    widths = [width_of(row) for row in rows if any(row)]
    return max(widths) < 2 and len(widths) <= _LINES_OF_A_NOTE


def _sheets_to_read(book: Any, options: FileOptions) -> list[tuple[Any, Header]]:
    """Returns the first sheet with a known header, and all that have the same columns.

    Any other visible table stops the run, since its rows would be lost.
    """
    filled = []
    for sheet in book.worksheets:
        if is_ignored(sheet.title, options.ignore_files):
            continue
        rows = _first_rows(sheet)
        may_be_lost = sheet.sheet_state == "visible" and not options.is_of_an_earlier_run
        if any(map(any, rows)):
            filled.append((sheet, rows))
        elif may_be_lost and any(_filled_rows(sheet)):
            flags = flags_line({"ignore_files": [*options.ignore_files, sheet.title]})
            raise _WorkbookError(
                f"its sheet {sheet.title} can't be read: {TOO_MANY_BLANK_ROWS}. "
                f"To leave it out, add:\n    {flags}"
            )
    visible = [(sheet, rows) for sheet, rows in filled if sheet.sheet_state == "visible"]
    known = [item for item in visible + filled if find_header([item[1]], options.columns)]
    tables = [item for item in visible if item in known or not _is_a_note(item[1])]
    if not filled:
        return []
    candidates = known + tables + filled
    if options.is_of_an_earlier_run:
        sheet, rows = candidates[0]
        return [(sheet, header_of([rows], options))]
    first, first_rows = next(
        (item for item in candidates if not mentions_a_held_out_split(item[0].title)), candidates[0]
    )
    header = header_of([first_rows], options)
    chosen = [(first, header)]
    others = []
    for sheet, rows in tables:
        if sheet is first:
            continue
        its_header = header_of([rows], options)
        is_alike = set(its_header.names) - {""} == set(header.names) - {""}
        if is_alike and not mentions_a_held_out_split(sheet.title):
            chosen.append((sheet, its_header))
        else:
            others.append(sheet.title)
    if others:
        flags = flags_line({"ignore_files": [*options.ignore_files, *others]})
        raise _WorkbookError(
            f"its sheet {first.title} is read, and {brief(', '.join(others))} would be left out, "
            "for other columns or a name that means held-out data. To use such a sheet, save it "
            f"as a file of its own. To leave it out, add:\n    {flags}"
        )
    return chosen


def _sheet_rows(sheet: Any, header: Header) -> Rows:
    table = Columns(header)
    named = {index: name for index, name in enumerate(table.clean_names) if name}
    for line, cells, _ in _filled_rows(sheet):
        texts = {index: _cell_text(cell) for index, cell in cells.items()}
        if line <= header.rows_above + 1 or not "".join(texts.values()).strip():
            continue
        if len(texts) == len(named) and all(
            index in named and holds_name(text, named[index]) for index, text in texts.items()
        ):
            continue  # it repeats the header, as happens where tables were concatenated
        errors = [cell.value for cell in cells.values() if cell.data_type == "e"]
        if errors:
            yield line, RecordError(f"a cell shows the error {errors[0]}. Fix its formula")
            continue
        record = {}
        for index in sorted(named.keys() | texts.keys()):
            name = table.names[index] if index in named else f"column_{index + 1}"
            record[name] = texts.get(index, "")
        yield line, record


def read_workbook(path: DataFile, options: FileOptions) -> Rows:
    if str(path).lower().endswith(".zip"):
        raise FileError(1, f"it is a zip archive. Unpack it, or give it as zip://::{path}")
    excel = need("openpyxl.reader.excel", f"{path}: Excel", "excel")
    line = 0
    # openpyxl gets an open file, since it would judge a path by its suffix.
    with Path(path).open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                reader = excel.ExcelReader(file, read_only=True, data_only=True, keep_links=False)
                reader.archive = _BoundedArchive(file)
                reader.read()
                chosen = _sheets_to_read(reader.wb, options)
            for sheet, header in chosen:
                for line, raw in _sheet_rows(sheet, header):
                    yield line, raw
        except _WorkbookError as error:
            raise BadData(f"{path}: {error}") from None
        except FileError:
            raise
        except Exception as error:
            raise FileError(
                line + 1,
                f"it is a zip archive or a damaged Excel file ({brief(error)}). "
                "Unpack it, or save it again as .xlsx or CSV",
            ) from error
