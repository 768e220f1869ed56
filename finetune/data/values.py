"""Reads the loosely typed values inside a record."""

import json
import math
import re
from typing import Any

from finetune.errors import brief
from finetune.tokenizer.conversation import Call, RecordError

MAX_RECORD = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = f"the record is over {MAX_RECORD >> 20} MiB. Split it into smaller ones"
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep"
DECODER = json.JSONDecoder(strict=False)
_ARGUMENTS = ("arguments", "parameters", "args", "input")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [
            inner
            for item in containers
            for inner in (item.values() if isinstance(item, dict) else item)
        ]
        if not containers:
            return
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
        if item is not None and not (isinstance(item, float) and math.isnan(item)):
            tidy = clean_name(name)
            if tidy in fields:
                raise RecordError(
                    f"{what} has {brief(tidy, 40)} twice, spelled in two ways. Keep one"
                )
            fields[tidy] = item
    return fields


def one_of(fields: dict[str, Any], *names: str) -> Any:
    present = [name for name in names if fields.get(name) not in (None, "", [])]
    if len(present) > 1 and fields[present[0]] != fields[present[1]]:
        raise RecordError(
            f"both {present[0]} and {present[1]} are set. Keep one, or choose with data.columns"
        )
    return fields[present[0]] if present else None


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, int | float):
        return "" if value is None else json.dumps(value)
    if not isinstance(value, list):
        raise RecordError(f"{what} should be text, not {type(value).__name__}")
    if sum(isinstance(part, str) for part in value) > 1:
        raise RecordError(
            f"{what} is a list of texts, which may be parts or alternatives. Make it one text"
        )
    parts = [
        {"text": part} if isinstance(part, str) else fields_of(part, f"a part of {what}")
        for part in value
    ]
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise RecordError(
                f"{what} has a part of type {brief(part.get('type'), 40)}. Only text can be trained"
            )
    return "".join(part["text"] for part in parts)


def list_of(value: Any, what: str) -> list[Any]:
    """A list, which a table may hold as JSON text."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else None
    if value is None or isinstance(value, dict):
        return [] if value is None else [value]
    if not isinstance(value, list):
        raise RecordError(f"{what} should be a list, not {type(value).__name__}")
    return value


def flag_of(value: Any, what: str) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if word not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise RecordError(f"{what} should be 0 or 1")
    return word in ("1", "1.0", "true")


def call_of(value: Any) -> Call:
    outer = fields_of(value, "a tool call")
    inner = fields_of(outer["function"], "a call's function") if "function" in outer else outer
    name, arguments = (
        inner.get("name"),
        next((inner[key] for key in _ARGUMENTS if key in inner), None),
    )
    if not isinstance(name, str) or not name.strip():
        raise RecordError("a tool call has no name")
    if arguments is None and (unknown := inner.keys() - {"name", "id", "call_id", "type", "index"}):
        raise RecordError(
            f"the call to {brief(name, 60)} has {brief(min(unknown), 40)}, but no arguments. Rename it"
        )
    arguments = {} if arguments is None else arguments
    if isinstance(arguments, str):
        arguments = (
            parse_json(arguments, f"the arguments text of {brief(name, 60)}")
            if arguments.strip()
            else {}
        )
    if not isinstance(arguments, dict):
        raise RecordError(f"the arguments of {brief(name, 60)} should be a JSON object")
    call_id = text_of(outer.get("id"), "a call's id")
    return Call(name.strip(), arguments, "" if call_id == "null" else call_id)


def calls_in(value: Any) -> list[Call]:
    """ShareGPT and Glaive write calls as text. Glaive puts the arguments in single quotes."""
    quoted = isinstance(value, str) and re.fullmatch(
        r"""(\{[^']*"arguments":\s*)'(.*)'\s*\}""", value.strip(), re.S
    )
    if quoted:
        value = quoted[1] + quoted[2].replace("\\'", "'") + "}"
    return [call_of(call) for call in list_of(value, "the function call")]


def tool_of(value: Any) -> dict[str, Any]:
    outer = fields_of(value, "a tool")
    function = fields_of(outer["function"], "a tool's function") if "function" in outer else outer
    function.pop("type", None)
    function = {
        "parameters" if key in ("input_schema", "inputschema") else key: v
        for key, v in function.items()
    }
    if not isinstance(function.get("name"), str):
        raise RecordError("a tool has no name")
    if isinstance(function.get("parameters"), str):
        function["parameters"] = parse_json(function["parameters"], "a tool's parameters")
    if not isinstance(function.get("parameters", {}), dict):
        raise RecordError(f"the parameters of {brief(function['name'], 60)} should be an object")
    return {"type": "function", "function": function}
