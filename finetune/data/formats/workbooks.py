"""Excel's .xlsx files. A row's number stands for its line."""

import itertools
import re
import warnings
from datetime import datetime, time
from pathlib import Path
from typing import Any

from finetune.data.copies import DataFile
from finetune.data.formats.headers import HEADER_ROWS, Columns, Header, NoHeader, find_header
from finetune.data.formats.rows import FileError, Remark, Rows
from finetune.errors import brief, need
from finetune.tokenizer.conversation import RecordError

_NUMBER_FORMAT = re.compile(r"(?P<groups>#,##)?(?P<digits>0+)(\.(?P<places>0+))?(?P<percent>%)?")


def _number_text(value: float, number_format: str | None) -> str:
    """As the sheet shows it, for the plain formats. Excel keeps 15 digits."""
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
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    # Excel stores a carriage return as this escape.
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _first_rows(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs state a size that is too small
    rows = itertools.islice(sheet.iter_rows(), HEADER_ROWS)
    return [[_cell_text(cell) for cell in row] for row in rows]


def _choose_sheet(book: Any, columns: dict[str, str], remark: Remark) -> tuple[Any, Header] | None:
    """The first with a header that we know, and a visible one before any that is hidden."""
    filled = []
    for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
        rows = _first_rows(sheet)
        if any(map(any, rows)):
            filled.append((sheet, rows))
    for sheet, rows in filled:
        if header := find_header([rows], columns):
            if others := [other.title for other, _ in filled if other is not sheet]:
                remark(
                    f"is read from its sheet {sheet.title} alone, and not from "
                    f"{brief(', '.join(others))}. Save each sheet to train on as its own file"
                )
            return sheet, header
    for _, rows in filled:
        raise NoHeader(", ".join(next(filter(any, rows))), [rows])
    return None


def _sheet_rows(sheet: Any, header: Header) -> Rows:
    table = Columns(header)
    first = header.rows_above + 2
    for line, cells in enumerate(sheet.iter_rows(min_row=first), first):
        row = [_cell_text(cell) for cell in cells]
        if table.holds_no_record(row):
            continue
        errors = [cell.value for cell in cells if cell.data_type == "e"]
        if errors:
            yield line, RecordError(f"a cell shows the error {errors[0]}. Mend its formula")
            continue
        # A row ends at its last filled cell, which may lie beyond the header's.
        row += [""] * (len(table.names) - len(row))
        record = table.record(row)
        for index in range(len(table.names), len(row)):
            record[f"column_{index + 1}"] = row[index]
        yield line, record


def read_workbook(path: DataFile, columns: dict[str, str], remark: Remark) -> Rows:
    if str(path).lower().endswith(".zip"):
        raise FileError(1, f"it is a zip archive. Unpack it, or give it as zip://::{path}")
    openpyxl = need("openpyxl", f"{path}: Excel", "excel")
    line = 0
    # It goes by a file's name, if it is given one.
    with Path(path).open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                chosen = _choose_sheet(book, columns, remark)
            if chosen:
                for line, raw in _sheet_rows(*chosen):
                    yield line, raw
        except FileError:
            raise
        except Exception as error:
            raise FileError(
                line + 1,
                f"it is a zip archive or a damaged Excel file ({brief(error)}). "
                "Unpack it, or save it again as .xlsx or CSV",
            ) from error
