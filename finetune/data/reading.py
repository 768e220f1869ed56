"""A file, as people really save it -> its records, each with its line."""

import csv
import itertools
from pathlib import Path
from typing import IO, Any

from finetune.data.copies import Copy, DataFile
from finetune.data.formats.arrow import read_arrow, read_parquet
from finetune.data.formats.documents import read_document
from finetune.data.formats.headers import NoHeader
from finetune.data.formats.json_files import read_json
from finetune.data.formats.rows import FileError, Raw, Remark, Rows
from finetune.data.formats.tables import holds_table, looks_tabbed, read_table
from finetune.data.formats.workbooks import read_workbook
from finetune.data.messages import messages_in
from finetune.data.records import names_a_form
from finetune.data.suffixes import ARROW, MARKDOWN, TABLES, suffix_of
from finetune.data.values import clean_name, parse_json
from finetune.errors import BadData, MissingFile, brief, explain, log
from finetune.text_files import WINDOWS_1252, DamagedFile, open_text, windows_1252_word
from finetune.tokenizer.conversation import RecordError

_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"


class UnknownColumns(BadData):
    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


def _holds_json(file: IO[str], columns: dict[str, str]) -> bool:
    """It opens with a record of a form that we know, or with nothing but objects."""
    count = 0
    try:
        for _, raw in itertools.islice(read_json(file), 2):
            value = decoded(raw)
            if not isinstance(value, dict):
                return isinstance(value, list) and bool(messages_in(value, "", columns))
            if names_a_form(set(map(clean_name, value)), columns):
                return True
            count += 1
    except (FileError, RecordError):
        return False
    finally:
        file.seek(0)
    return count > 0


def _read_table(path: Path, suffix: str, columns: dict[str, str], remark: Remark) -> Rows:
    """Excel saves tables in Windows-1252, unless it is told otherwise."""
    encoding = None
    if word := windows_1252_word(path):
        encoding = WINDOWS_1252
        remark(
            f'is not UTF-8, and is read as Windows-1252, which gives words such as "{word}". '
            "If that is garbled, save the file as UTF-8"
        )
    with open_text(path, "surrogateescape", encoding) as file:
        yield from read_table(file, suffix, columns, remark)


def _read_text(
    path: Path, suffix: str, columns: dict[str, str], remark: Remark, text_limit: int | None
) -> Rows:
    # Bytes that are not UTF-8 spoil their own record, and not the whole file.
    with open_text(path, utf8_errors="surrogateescape") as file:
        if suffix in MARKDOWN:
            yield from read_document(file, text_limit)
        elif suffix != ".txt" or _holds_json(file, columns):
            yield from read_json(file)
        elif holds_table(file, columns):
            yield from _read_table(path, suffix, columns, remark)
        else:
            if looks_tabbed(file):
                remark(
                    "looks like a table, but is trained as one text, since no header names known "
                    "columns. Add a header, or name your columns with data.columns"
                )
            yield from read_document(file, text_limit)


def _reader(
    named: DataFile, columns: dict[str, str], remark: Remark, text_limit: int | None
) -> Rows:
    path = Path(named)
    suffix = suffix_of(path)
    with path.open("rb") as file:
        mark = file.read(4)
    if mark == _OLD_OFFICE:
        raise BadData(
            f"{named} is an old or password-protected Office file. Save it as .xlsx or CSV."
        )
    if mark == _ZIP or suffix == ".xlsx":
        return read_workbook(named, columns, remark)
    if suffix == ".parquet":
        return read_parquet(named)
    if suffix in ARROW:
        return read_arrow(named)
    if suffix in TABLES:
        return _read_table(path, suffix, columns, remark)
    return _read_text(path, suffix, columns, remark, text_limit)


def unreadable(error: OSError) -> Exception:
    message = explain(error)
    if message is None:
        return error
    return MissingFile(message) if isinstance(error, FileNotFoundError) else BadData(message)


def read_file(
    path: DataFile,
    columns: dict[str, str],
    remark: Remark | None = None,
    text_limit: int | None = None,
) -> Rows:
    """A fault that hides the rest of the file is BadData: skipping would lose records."""

    def warn(text: str) -> None:
        log.warning(f"{path} {text}.")

    try:
        rows = _reader(path, columns, remark or warn, text_limit)
        if isinstance(path, Copy) and path.rows:
            rows = itertools.islice(rows, path.rows.start, path.rows.stop)
        yield from rows
    except OSError as error:
        raise unreadable(error) from None
    except FileError as error:
        message = f"{path}, line {error.line}: {error.cause}."
        if isinstance(error, NoHeader) and error.names:
            raise UnknownColumns(message, error.names) from None
        raise BadData(message) from None
    except (DamagedFile, UnicodeError, csv.Error) as error:
        raise BadData(
            f"{path} is cut off or damaged ({brief(error)}). Copy it again, or save it as UTF-8."
        ) from error


def count_records(path: DataFile) -> int:
    """Bad ones too, whatever a table's columns are called."""

    def count(columns: dict[str, str]) -> int:
        return sum(1 for _ in read_file(path, columns, lambda _: None))

    try:
        return count({})
    except UnknownColumns as error:
        return count({"prompt": error.names[0]})


def decoded(raw: Raw) -> Any:
    if isinstance(raw, RecordError):
        raise raw
    if isinstance(raw, str):
        return parse_json(raw, "the record")
    return raw
