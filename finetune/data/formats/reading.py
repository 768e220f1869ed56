"""Chooses the reader for a data file, and yields the file's records, each with its line."""

import csv
import itertools
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from finetune.data.copies import Copy, DataFile
from finetune.data.formats.arrow import read_arrow, read_parquet
from finetune.data.formats.json_files import read_json
from finetune.data.formats.rows import (
    ARROW,
    MARKDOWN,
    TABLES,
    FileError,
    FileOptions,
    Gap,
    Raw,
    Remark,
    Rows,
    bounded_lines,
    suffix_of,
)
from finetune.data.formats.tables import holds_table, looks_tabbed, read_table
from finetune.data.formats.workbooks import read_workbook
from finetune.data.records.forms import names_a_form
from finetune.data.records.messages import messages_in
from finetune.data.values import MAX_RECORD, TOO_LARGE, clean_name, parse_json
from finetune.errors import BadData, MissingFile, brief, explain, log
from finetune.io.files import DamagedFile, open_text
from finetune.tokenizer.conversation import RecordError

_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_OPENING = 64  # characters
_UNDECODABLE = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a bad byte
_EXCERPT = 80  # characters
_USUAL_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp932", "gb18030")


def read_file(
    path: DataFile,
    options: FileOptions | None = None,
    remark: Remark | None = None,
    text_limit: int | None = None,
) -> Rows:
    """Yields a file's records. A fault that hides the rest of it raises BadData, never a skip."""
    options = options or FileOptions()

    def warn(text: str) -> None:
        log.warning(f"{path} {text}.")

    try:
        rows = _reader(path, options, remark or warn, text_limit)
        if isinstance(path, Copy) and path.rows:
            rows = itertools.islice(rows, path.rows.start, path.rows.stop)
        yield from rows
    except OSError as error:
        raise unreadable(error) from None
    except FileError as error:
        raise BadData(f"{path}, line {error.line}: {error.cause}.") from None
    except UnicodeError:
        raise _wrong_encoding(path, options.encoding) from None
    except (DamagedFile, csv.Error) as error:
        raise BadData(f"{path} is cut off or damaged ({brief(error)}). Copy it again.") from error


def ignore_remark(remark: str) -> None:
    """Drops a remark, for a caller whose files are also tokenized, which reports the remarks."""


def count_records(path: DataFile) -> int:
    """Returns the number of a file's records, including the bad ones."""
    return sum(1 for _ in read_file(path, remark=ignore_remark))


def decoded(raw: Raw) -> Any:
    """Returns the record in a row that a reader yielded, or raises the row's RecordError."""
    if isinstance(raw, RecordError):
        raise raw
    if isinstance(raw, str):
        return parse_json(raw, "the record")
    return raw


def is_a_document(path: DataFile, options: FileOptions) -> bool:
    """Says whether the file is read as one text, and not as records."""
    if suffix_of(path) != ".txt":
        return suffix_of(path) in MARKDOWN
    with (
        suppress(OSError, UnicodeError, DamagedFile, FileError, csv.Error),
        open_text(Path(path), options.encoding) as file,
    ):
        return not _holds_json(file, options.columns) and not holds_table(file, options.columns)
    return True


def unreadable(error: OSError) -> Exception:
    """Returns the user's error for a file that can't be opened, if the cause is a known one."""
    message = explain(error)
    if message is None:
        return error
    return MissingFile(message) if isinstance(error, FileNotFoundError) else BadData(message)


def _reader(named: DataFile, options: FileOptions, remark: Remark, text_limit: int | None) -> Rows:
    path = Path(named)
    suffix = suffix_of(path)
    with path.open("rb") as file:
        mark = file.read(4)
    if mark == _OLD_OFFICE:
        raise BadData(
            f"{named} is an old or password-protected Office file. Save it as .xlsx or CSV."
        )
    if mark == _ZIP or suffix == ".xlsx":
        return read_workbook(named, options)
    if suffix == ".parquet":
        return read_parquet(named)
    if suffix in ARROW:
        return read_arrow(named)
    return _read_text(path, suffix, options, remark, text_limit)


def _read_text(
    path: Path, suffix: str, options: FileOptions, remark: Remark, text_limit: int | None
) -> Rows:
    with open_text(path, options.encoding) as file:
        if "\0" in file.read(_OPENING):  # as UTF-8, UTF-16 would pass for text
            raise FileError(
                1,
                "it holds zero bytes, as text does not. If it is UTF-16, set data.encoding to "
                "utf-16-le or utf-16-be",
            )
        file.seek(0)
        if suffix in TABLES:
            yield from read_table(file, suffix, options, remark)
        elif suffix in MARKDOWN:
            yield from _read_document(file, text_limit)
        elif suffix != ".txt" or _holds_json(file, options.columns):
            yield from read_json(file)
        elif _is_table(file, options):
            yield from read_table(file, suffix, options, remark)
        else:
            yield from _read_document(file, text_limit)


def _holds_json(file: IO[str], columns: dict[str, str]) -> bool:
    """Says whether the file opens with a record of a known form, or only with JSON objects."""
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


def _is_table(file: IO[str], options: FileOptions) -> bool:
    """Says whether a .txt file is a table. `data.columns.text: text` says that it is a document."""
    if options.columns.get("text") == "text" and not holds_table(file, options.columns):
        return False
    return not options.header or holds_table(file, options.columns) or looks_tabbed(file)


def _read_document(file: IO[str], text_limit: int | None = None) -> Rows:
    """Yields a text as one record, or several if past the limit. `text_limit` may cut a line."""
    limit = text_limit or MAX_RECORD
    line = 1
    rest = ""
    blank = Gap()
    while buffer := rest + file.read(limit + 1 - len(rest)):
        length = _record_length(buffer, limit) or text_limit
        if not length:
            raise FileError(line, TOO_LARGE)
        text = buffer[:length]
        rest = buffer[length:]
        line_ends = text.count("\n")
        if text.strip():
            yield line, {"text": text}
        else:
            blank.add(line, line_ends, len(text))
        line += line_ends


def _record_length(text: str, limit: int) -> int:
    """Returns the length that fits, up to a blank line or else a line's end, or 0 without one."""
    if len(text) <= limit:
        return len(text)
    if "\n\n" in text:
        return text.rfind("\n\n") + 1
    return text.rfind("\n") + 1


def _wrong_encoding(path: DataFile, encoding: str) -> BadData:
    """Returns an error that shows the first undecodable line in each of the usual code pages."""
    place = str(path)
    excerpt = b""
    has_other_letters = False
    with (
        suppress(UnicodeError, DamagedFile, FileError),
        open_text(Path(path), encoding, "surrogateescape") as file,
    ):
        encoding = file.encoding  # type: ignore[attr-defined]
        for number, line in enumerate(bounded_lines(file), 1):
            bad_byte = _UNDECODABLE.search(line)
            has_other_letters |= not bad_byte and not line.isascii()
            if bad_byte and not excerpt:
                place += f", line {number}"
                start = max(bad_byte.start() - _EXCERPT // 4, 0)
                excerpt = line[start : start + _EXCERPT].encode(errors="surrogateescape")
    message = f"{place}: the bytes are not {encoding.removesuffix('-sig').upper()}."
    if encoding != "utf-8" or has_other_letters:
        return BadData(f"{message} Fix them, or set data.encoding to the file's encoding.")
    lines = [f"{message} Save the file as UTF-8, or set data.encoding to the one that reads right:"]
    for code_page in _USUAL_CODE_PAGES:
        with suppress(UnicodeError):
            lines += [f"  {brief(excerpt.decode(code_page))}", f"    --data.encoding {code_page}"]
    return BadData("\n".join(lines))
