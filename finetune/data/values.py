"""Reads the loosely typed values inside a record."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from PIL import Image

from finetune.errors import brief
from finetune.io.image_sources import BadImage
from finetune.io.images import data_url
from finetune.tokenizer.conversation import RecordError

MAX_RECORD = 16 * 2**20
MAX_DEPTH = 64
MAX_COLUMNS = 2000  # named columns of a table, each of which is looked at in every record
TOO_LARGE = f"the record is over {MAX_RECORD >> 20} MiB. Split it, or keep its images in files"
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep"
EMPTY: tuple[Any, ...] = (None, "", [])

_NULL_IN_A_SCHEMA = ("default", "const", "example", "examples")  # These keywords may be null.
_CONTAINERS = (dict, list)
_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_PYTHON_OPENING = re.compile(r"[\s\[{]*'")
# Python's parser takes most of a kilobyte for each value, where JSON's takes a few bytes.
_MAX_PYTHON_VALUES = 200_000
_PYTHON_VALUE = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|[\w.]+|[^\s,:\])}]""")
_NAME_OF_BYTES = re.compile("bytes|image|img|photo|picture", re.IGNORECASE)
_BETWEEN_NUMPY_ITEMS = re.compile(r"\}\n +\{")


class _WrittenNumber(float):
    """A float that remembers how it was written: as an answer, 3.10 is not 3.1."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


DECODER = json.JSONDecoder(strict=False, parse_float=_WrittenNumber)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _has_null(value: Any, allowed: tuple[str, ...] = ()) -> bool:
    if isinstance(value, list):
        return any(_has_null(item, allowed) for item in value)
    if isinstance(value, dict):
        for name, item in value.items():
            if name in allowed or isinstance(item, str):
                continue
            if item is None or _has_null(item, allowed):
                return True
    return False


def turns_are_null_padded(turns: list[Any]) -> bool:
    """Says whether a table padded the turns: all have the same fields, and the first has nulls."""
    if not turns or not isinstance(turns[0], dict) or not _has_null(turns[0]):
        return False
    return all(isinstance(turn, dict) and turn.keys() == turns[0].keys() for turn in turns)


def schema_is_null_padded(schema: Any) -> bool:
    """Says whether a table padded the schema, leaving a null where JSON Schema allows none."""
    return _has_null(schema, _NULL_IN_A_SCHEMA)


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, _CONTAINERS)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise RecordError(TOO_DEEP)


def parse_json(text: str, what: str) -> Any:
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise RecordError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RecordError(
            f"{what} is not valid JSON ({error.msg}: character {error.pos + 1})"
        ) from None
    except ValueError:
        raise RecordError(f"{what} holds a number that is too long") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def parse_cell(text: str, what: str) -> Any:
    """Parses JSON, or the Python literals in which pandas saves lists."""
    if not _PYTHON_OPENING.match(text):
        return parse_json(text, what)
    if any(islice(_PYTHON_VALUE.finditer(text), _MAX_PYTHON_VALUES, None)):
        raise RecordError(
            f"{what} has over {_MAX_PYTHON_VALUES:,} values in Python's notation. Save it as JSON"
        )
    with_commas = _BETWEEN_NUMPY_ITEMS.sub("}, {", text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # Unknown escapes cause warnings.
            as_json = json.dumps(ast.literal_eval(with_commas), ensure_ascii=False)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError):
        raise RecordError(
            f"{what} is not valid JSON, nor plain Python values. Save it as JSON"
        ) from None
    return parse_json(as_json, what)


@lru_cache(2 * MAX_COLUMNS, typed=True)
def clean_name(name: Any) -> str:
    """Returns a field's clean name: stripped, in lower case, with `_` for spaces and hyphens."""
    return str(name).strip("\ufeff\xa0\u200b \t\r\n").lower().replace(" ", "_").replace("-", "_")


class Fields(dict[str, Any]):
    """An object's fields under their clean names. Readers remove those that they use."""

    __slots__ = ("_written_names", "written")
    written: dict[Any, Any]  # the object itself

    def take(self, *names: str) -> Any:
        """Removes a field that has several aliases, and returns its value, or None if empty."""
        found = None
        found_as = ""
        for name in names:
            if name not in self:
                continue
            value = self.pop(name)
            if value in EMPTY:
                continue
            if found is not None and value != found:
                raise RecordError(
                    f"both {found_as} and {name} are set. Keep one, or choose with data.columns"
                )
            if found is None:
                found = value
                found_as = name
        return found

    def has(self, *names: str) -> bool:
        """Says whether any of these fields is present and not empty."""
        return any(self.get(name) not in EMPTY for name in names)

    def as_written(self, clean: str) -> str:
        """Returns a field's name as it was first written."""
        if not hasattr(self, "_written_names"):
            self._written_names = {clean_name(name): name for name in reversed(self.written)}
        return str(self._written_names.get(clean, clean)).strip()


def fields_of(value: Any, what: str) -> Fields:
    """Returns an object's fields, without the nulls that tables put in unused columns."""
    if not isinstance(value, dict):
        raise RecordError(f"{what} should be an object, not {_kind_of(value)}")
    fields = Fields()
    fields.written = value
    for name, item in value.items():
        is_null = item is None or (isinstance(item, float) and math.isnan(item))
        if is_null:
            continue
        clean = clean_name(name)
        if clean in fields:
            raise RecordError(f"{what} has {brief(clean, 40)} twice, spelled in two ways. Keep one")
        fields[clean] = item
    return fields


def _kind_of(value: Any) -> str:
    return "float" if isinstance(value, float) else type(value).__name__


def text_of(value: Any, what: str) -> str:
    """Returns a scalar as text. `what` names the value in an error, here and in every reader."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, _WrittenNumber):
        return value.text
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, Decimal | date | time):
        return str(value)
    raise RecordError(f"{what} should be text, not {_kind_of(value)}")


def json_text(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise RecordError(f"{what} holds a value that JSON can't write. Make it text") from None


def _as_plain_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        values = value.tolist()
        return with_data_urls(values) if getattr(value, "dtype", None) == "O" else values
    if isinstance(value, Decimal | date | time | timedelta | UUID | PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is neither text, a number, a list nor a dict")


def with_data_urls(value: Any, name: Any = "") -> Any:
    """Returns a record with a data URL for each Pillow image, and for each file's bytes."""
    if isinstance(value, Mapping):
        return {key: with_data_urls(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_data_urls(item, name) for item in value]
    if isinstance(value, bytes):  # Those that are text must not be trained on as a URL.
        is_text = value.decode(errors="ignore").encode() == value
        return value if is_text and not _NAME_OF_BYTES.search(str(name)) else data_url(value)
    try:
        return data_url(value) if isinstance(value, Image.Image) else value
    except (BadImage, OSError) as error:
        raise TypeError(f"an image can't be used ({brief(error)})") from None


def as_json(record: Any) -> str:
    """Returns the JSON text of a record from the user's Python code, or raises TypeError."""
    try:
        return json.dumps(record, default=_as_plain_value)
    except TypeError:
        return json.dumps(with_data_urls(record), default=_as_plain_value)


def list_of(value: Any, what: str) -> list[Any]:
    """Returns a value as a list, parsing it if a table holds it as text."""
    if isinstance(value, str):
        if not value.strip():
            return []
        value = parse_cell(value, what)
    if value is None:
        return []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise RecordError(f"{what} should be a list, not {_kind_of(value)}")
    return value


def as_flag(value: Any) -> bool | None:
    """Returns a value as a bool, or None if it is neither true nor false."""
    if not isinstance(value, str | int | float):
        return None
    word = str(value).strip().lower()
    if word in _FLAG_WORDS:
        return _FLAG_WORDS[word]
    try:
        number = float(word)  # a spreadsheet may write 1.00, or 1.0E+00
    except ValueError:
        return None
    return bool(number) if number in (0, 1) else None
