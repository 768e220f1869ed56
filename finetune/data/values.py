"""Reads the loosely typed values inside a record."""

import json
import math
from typing import Any

from finetune.errors import brief
from finetune.tokenizer.conversation import RecordError

MAX_RECORD = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = f"the record is over {MAX_RECORD >> 20} MiB. Split it into smaller ones"
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep"
DECODER = json.JSONDecoder(strict=False)


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            if isinstance(container, dict):
                level.extend(container.values())
            else:
                level.extend(container)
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


def clean_name(name: Any) -> str:
    return str(name).strip("\ufeff\xa0\u200b \t\r\n").lower().replace(" ", "_").replace("-", "_")


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object's fields under tidy names, without the nulls that tables put in unused ones."""
    if not isinstance(value, dict):
        raise RecordError(f"{what} should be an object, not {type(value).__name__}")
    fields = {}
    for name, item in value.items():
        is_null = item is None or (isinstance(item, float) and math.isnan(item))
        if is_null:
            continue
        tidy = clean_name(name)
        if tidy in fields:
            raise RecordError(f"{what} has {brief(tidy, 40)} twice, spelled in two ways. Keep one")
        fields[tidy] = item
    return fields


def one_of(fields: dict[str, Any], *names: str) -> Any:
    """The value of a field that has several spellings, or None if it is empty."""
    present = [name for name in names if fields.get(name) not in (None, "", [])]
    if not present:
        return None
    if len(present) > 1 and fields[present[0]] != fields[present[1]]:
        raise RecordError(
            f"both {present[0]} and {present[1]} are set. Keep one, or choose with data.columns"
        )
    return fields[present[0]]


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list):
        return _joined_parts(value, what)
    raise RecordError(f"{what} should be text, not {type(value).__name__}")


def _joined_parts(items: list[Any], what: str) -> str:
    bare_texts = [item for item in items if isinstance(item, str)]
    if len(bare_texts) > 1:
        raise RecordError(
            f"{what} is a list of texts, which may be parts or alternatives. Make it one text"
        )
    parts = []
    for item in items:
        if isinstance(item, str):
            parts.append({"text": item})
        else:
            parts.append(fields_of(item, f"a part of {what}"))
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise RecordError(
                f"{what} has a part of type {brief(part.get('type'), 40)}. Only text can be trained"
            )
    return "".join(part["text"] for part in parts)


def list_of(value: Any, what: str) -> list[Any]:
    """A list, which a table may hold as JSON text."""
    if isinstance(value, str):
        if not value.strip():
            return []
        value = parse_json(value, what)
    if value is None:
        return []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise RecordError(f"{what} should be a list, not {type(value).__name__}")
    return value


def flag_of(value: Any, what: str) -> bool:
    if isinstance(value, str | int | float):
        word = str(value).strip().lower()
        if word in ("1", "1.0", "true"):
            return True
        if word in ("0", "0.0", "false"):
            return False
    raise RecordError(f"{what} should be 0 or 1")
