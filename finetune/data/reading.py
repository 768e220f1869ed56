"""A file, as people really save it -> its records, each with its line."""

import csv
from pathlib import Path
from typing import IO, Any

from finetune.data.formats.documents import read_document
from finetune.data.formats.json_files import read_json
from finetune.data.formats.parquet import read_parquet
from finetune.data.formats.rows import FileError, Raw, Rows
from finetune.data.formats.tables import read_table
from finetune.data.records import names_a_form
from finetune.data.sources import suffix_of
from finetune.data.values import MAX_RECORD, clean_name, parse_json
from finetune.errors import UserError, brief
from finetune.text_files import DamagedFile, open_text
from finetune.tokenizer.conversation import RecordError

_UNSUPPORTED = {
    b"PK\x03\x04": "a zip or Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "xz data",
}


def _require_supported(path: Path) -> None:
    with path.open("rb") as file:
        kind = _UNSUPPORTED.get(file.read(4))
    if kind:
        raise UserError(f"{path} is {kind}. Unpack it, or save it as CSV or JSON Lines.")


def _holds_json_records(file: IO[str], columns: dict[str, str]) -> bool:
    first_line = file.readline(MAX_RECORD)
    file.seek(0)
    try:
        record = parse_json(first_line, "")
    except RecordError:
        return False
    return isinstance(record, dict) and names_a_form(set(map(clean_name, record)), columns)


def read_file(path: Path, columns: dict[str, str]) -> Rows:
    """A fault that hides the rest of the file is a UserError: skipping would lose records."""
    suffix = suffix_of(path)
    try:
        if suffix == ".parquet":
            yield from read_parquet(path)
            return
        _require_supported(path)
        # Bytes that are not UTF-8 spoil their own record, and not the whole file.
        with open_text(path, utf8_errors="surrogateescape") as file:
            if suffix in (".csv", ".tsv"):
                yield from read_table(file, suffix, columns)
            elif suffix == ".txt" and not _holds_json_records(file, columns):
                yield from read_document(file)
            else:
                yield from read_json(file)
    except FileError as error:
        raise UserError(f"{path}, line {error.line}: {error.cause}.") from None
    except (DamagedFile, UnicodeError, csv.Error) as error:
        raise UserError(
            f"{path} is cut off or damaged ({brief(error)}). Copy it again, or save it as UTF-8."
        ) from error


def decoded(raw: Raw) -> Any:
    if isinstance(raw, RecordError):
        raise raw
    if isinstance(raw, str):
        return parse_json(raw, "the record")
    return raw
