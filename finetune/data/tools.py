"""Reads tool definitions and tool calls, in each provider's spelling."""

import re
from typing import Any

from finetune.data.values import fields_of, list_of, parse_json, text_of
from finetune.errors import brief
from finetune.tokenizer.conversation import Call, RecordError

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_OTHER_CALL_FIELDS = {"name", "id", "call_id", "type", "index"}
_QUOTED_ARGUMENTS = re.compile(r"""(\{[^']*"arguments":\s*)'(.*)'\s*\}""", re.S)


def _function_in(fields: dict[str, Any], what: str) -> dict[str, Any]:
    """OpenAI nests the function, and others don't."""
    if "function" in fields:
        return fields_of(fields["function"], what)
    return fields


def _arguments_of(function: dict[str, Any], name: str) -> dict[str, Any]:
    keys = [key for key in _ARGUMENTS if key in function]
    if not keys:
        if unknown := function.keys() - _OTHER_CALL_FIELDS:
            raise RecordError(
                f"the call to {brief(name, 60)} has {brief(min(unknown), 40)}, "
                "but no arguments. Rename it"
            )
        return {}
    arguments = function[keys[0]]
    if isinstance(arguments, str):
        if not arguments.strip():
            return {}
        arguments = parse_json(arguments, f"the arguments text of {brief(name, 60)}")
    if not isinstance(arguments, dict):
        raise RecordError(f"the arguments of {brief(name, 60)} should be a JSON object")
    return arguments


def call_of(value: Any) -> Call:
    fields = fields_of(value, "a tool call")
    function = _function_in(fields, "a call's function")
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise RecordError("a tool call has no name")
    arguments = _arguments_of(function, name)
    call_id = text_of(fields.get("id"), "a call's id")
    if call_id == "null":
        call_id = ""
    return Call(name.strip(), arguments, call_id)


def calls_in(value: Any) -> list[Call]:
    """ShareGPT and Glaive write calls as text. Glaive puts the arguments in single quotes."""
    if isinstance(value, str) and (quoted := _QUOTED_ARGUMENTS.fullmatch(value.strip())):
        opening, arguments = quoted.groups()
        value = opening + arguments.replace("\\'", "'") + "}"
    return [call_of(call) for call in list_of(value, "the function call")]


def tool_of(value: Any) -> dict[str, Any]:
    function = {}
    for key, item in _function_in(fields_of(value, "a tool"), "a tool's function").items():
        if key in ("input_schema", "inputschema"):
            function["parameters"] = item
        elif key != "type":
            function[key] = item
    if not isinstance(function.get("name"), str):
        raise RecordError("a tool has no name")
    if isinstance(function.get("parameters"), str):
        function["parameters"] = parse_json(function["parameters"], "a tool's parameters")
    if not isinstance(function.get("parameters", {}), dict):
        raise RecordError(f"the parameters of {brief(function['name'], 60)} should be an object")
    return {"type": "function", "function": function}
