"""A file, as people really save it -> its records, each with its line."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from finetune.data.records import names_a_form
from finetune.data.sources import suffix_of
from finetune.data.values import (
    DECODER,
    MAX_RECORD,
    TOO_DEEP,
    TOO_LARGE,
    check_depth,
    clean_name,
    parse_json,
)
from finetune.errors import UserError, brief, need
from finetune.tokenizer.conversation import RecordError

# JSON text still to parse, a record, or the reason why there is none.
Raw = str | dict[str, Any] | RecordError
Rows = Iterator[tuple[int, Raw]]

_BLOCK = 2**20
_HEADER_LINES = 30
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = (
    "the text is not UTF-8, and guessing its encoding could change it. Save the file as UTF-8"
)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_FOREIGN = {
    b"PK\x03\x04": "a zip or Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "xz data",
}


def _open_text(path: Path) -> IO[str]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    binary: Any = gzip.open(path) if zipped else path.open("rb")  # noqa: SIM115
    start = binary.read(256)
    binary.seek(0)
    if start[:4] in _FOREIGN:
        raise UserError(
            f"{path} is {_FOREIGN[start[:4]]}. Unpack it, or save it as CSV or JSON Lines."
        )
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return io.TextIOWrapper(binary, "utf-32")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(binary, "utf-16")
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4:
        return io.TextIOWrapper(binary, "utf-16-le" if odd > even else "utf-16-be")
    return io.TextIOWrapper(binary, "utf-8-sig", errors="surrogateescape")


def _undecodable(text: str) -> bool:
    return not text.isascii() and _UNDECODABLE.search(text) is not None


def _lines(file: IO[str]) -> Iterator[str]:
    """A line past the limit comes out cut just past it, and is never held whole."""
    while line := file.readline(MAX_RECORD + 2):
        rest = line
        while len(line) > MAX_RECORD and rest and not rest.endswith("\n"):
            rest = file.readline(_BLOCK)
        yield line


def _json_lines(file: IO[str]) -> Rows:
    for number, line in enumerate(_lines(file), 1):
        text = line.strip().lstrip("\ufeff").rstrip(",\x1a")
        if len(line) > MAX_RECORD + 1:
            yield number, RecordError(TOO_LARGE)
        elif text:
            yield number, RecordError(_NOT_UTF8) if _undecodable(text) else text


def _json_values(file: IO[str]) -> Rows:
    """Objects that span lines, alone or in arrays. No broken one can be read past."""
    buffer, at, line, in_array, ended = "", 0, 1, False, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if at < len(buffer) and buffer[at] == "[]"[in_array]:
            in_array, at = not in_array, at + 1
            continue
        try:
            stop = DECODER.raw_decode(buffer, at)[1]
        except RecursionError:
            raise RecordError(line, TOO_DEEP) from None
        except ValueError as error:
            failed_at = getattr(error, "pos", at)
            cut_off = failed_at > len(buffer) - 16 or "Unterminated" in str(error)
            if cut_off and not ended and len(buffer) - at <= MAX_RECORD:
                more = file.read(max(_BLOCK, len(buffer) - at))
                buffer, at, ended = buffer[at:] + more, 0, not more
                continue
            if at == len(buffer) and not in_array:
                return
            cause = (
                getattr(error, "msg", "a number is too long")
                if at < len(buffer)
                else "the array never ends"
            )
            cause = (
                TOO_LARGE
                if cut_off and not ended
                else f"the JSON is broken or cut off ({cause}). Mend it"
            )
            raise RecordError(line + buffer.count("\n", at, failed_at), cause) from None
        text, at = buffer[at:stop], stop
        yield (
            line,
            RecordError(TOO_LARGE)
            if len(text) > MAX_RECORD
            else RecordError(_NOT_UTF8)
            if _undecodable(text)
            else text,
        )
        line += text.count("\n")


def _json(file: IO[str]) -> Rows:
    starts = [
        line.rstrip()[:_BLOCK]
        for line in file.read(4 * _BLOCK).split("\n", 200)[:200]
        if line.strip()
    ][:3]
    file.seek(0)
    first, second = [*starts, "", ""][:2]
    spans_lines = (
        first.lstrip().startswith("{") and second and not second.lstrip("\ufeff").startswith("{")
    )
    if spans_lines:
        try:
            spans_lines = not isinstance(json.loads(first.rstrip(",")), dict)
        except (ValueError, RecursionError):
            spans_lines = not second.lstrip().startswith("{") or first.endswith("[")
    return (
        _json_values(file) if spans_lines or first.lstrip().startswith("[") else _json_lines(file)
    )


def _find_header(
    lines: list[str], separators: str, columns: dict[str, str]
) -> tuple[int, str, list[str]]:
    def cells(line: str, separator: str) -> list[str]:
        return list(
            map(
                clean_name,
                next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), []),
            )
        )

    alone = None  # one known word on a line: a title if a wider header follows
    for index, line in enumerate(lines):
        names = {separator: cells(line, separator) for separator in separators}
        if not (
            fitting := [
                separator
                for separator in separators
                if names_a_form(set(names[separator]), columns)
            ]
        ):
            continue
        best = max(fitting, key=lambda separator: len(names[separator]))
        width, above = (
            sum(map(bool, names[best])),
            [sum(map(bool, cells(row, best))) for row in lines[:index]],
        )
        if width == 1:
            alone = alone or (index, best, names[best])
        # Below a row as wide as itself, a row with one cell that says "text" is data under an unknown header.
        elif max(above, default=0) < width or names_a_form(
            set(names[best]) - {"text", "content", "chat"}, columns
        ):
            return index, best, names[best]
    if alone:
        return alone
    raise RecordError(
        1,
        f"no header names known columns (the first row is {brief(lines[0], 80)}). Use prompt and completion, "
        "messages or text, or name your columns with data.columns",
    )


def _table(file: IO[str], suffix: str, columns: dict[str, str]) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    lines = _lines(file)
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not any(line.strip() for line in head):
        return
    index, separator, names = _find_header(head, "\t,;|" if suffix == ".tsv" else ",;\t|", columns)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise RecordError(index + 1, f"two columns are named {brief(repeated[0], 40)}. Rename one")
    spaced = head[index].count(f"{separator} ") == head[index].count(separator) > 0
    reader = csv.reader(
        itertools.chain(head[index + 1 :], lines),
        delimiter=separator,
        strict=True,
        skipinitialspace=spaced,
    )
    while True:
        line = index + 2 + reader.line_num
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"the quoting is broken ({error}). Put such a cell in double quotes, and double those inside it"
            raise RecordError(line, TOO_LARGE if "limit" in str(error) else cause) from None
        cells = dict(zip(names, row, strict=False))
        if not "".join(row).strip() or (
            len(row[0]) < 100 and [clean_name(cell) for cell in row] == names
        ):
            continue  # a blank row, or the header again where files were joined
        if any(cell.strip() for cell in row[len(names) :]):
            yield (
                line,
                RecordError(
                    f"the row has more cells than the header. Quote cells that hold {separator!r}"
                ),
            )
        else:
            yield line, RecordError(_NOT_UTF8) if any(map(_undecodable, row)) else cells


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all its siblings."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parquet(path: Path) -> Rows:
    parquet, number = need("pyarrow.parquet", f"{path}: Parquet", "pyarrow"), 0
    try:
        for batch in parquet.ParquetFile(path).iter_batches(256):
            for row in batch.to_pylist():
                number += 1
                check_depth(row)
                too_large = batch.nbytes > MAX_RECORD and len(str(row)) > MAX_RECORD
                yield number, RecordError(TOO_LARGE) if too_large else _without_nulls(row)
    except Exception as error:
        raise RecordError(
            number + 1, f"the Parquet file can't be read ({brief(error)}). Write it again"
        ) from error


def _document(file: IO[str]) -> Rows:
    """One record, or past the limit several, cut at a blank line or else at a line's end."""
    line, rest = 1, ""
    while text := rest + file.read(MAX_RECORD + 1 - len(rest)):
        cut = (
            len(text) if len(text) <= MAX_RECORD else text.rfind("\n\n") + 1 or text.rfind("\n") + 1
        )
        if not cut:
            raise RecordError(line, TOO_LARGE)
        text, rest = text[:cut], text[cut:]
        if bad := _UNDECODABLE.search(text):
            yield line + text.count("\n", 0, bad.start()), RecordError(_NOT_UTF8)
        elif text.strip():
            yield line, {"text": text}
        line += text.count("\n")


def _holds_json_records(file: IO[str], columns: dict[str, str]) -> bool:
    first = file.readline(MAX_RECORD)
    file.seek(0)
    try:
        record = parse_json(first, "")
    except RecordError:
        return False
    return isinstance(record, dict) and names_a_form(set(map(clean_name, record)), columns)


def read_file(path: Path, columns: dict[str, str]) -> Rows:
    """A fault that hides the rest of the file is a UserError: skipping it would lose unknown records."""
    suffix = suffix_of(path)
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        with _open_text(path) as file:
            if suffix in (".csv", ".tsv"):
                yield from _table(file, suffix, columns)
            elif suffix == ".txt" and not _holds_json_records(file, columns):
                yield from _document(file)
            else:
                yield from _json(file)
    except RecordError as error:
        raise UserError(f"{path}, line {error.args[0]}: {error.args[1]}.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError, csv.Error) as error:
        raise UserError(
            f"{path} is cut off or damaged ({brief(error)}). Copy it again, or save it as UTF-8."
        ) from error


def decoded(raw: Raw) -> Any:
    if isinstance(raw, RecordError):
        raise raw
    return parse_json(raw, "the record") if isinstance(raw, str) else raw
