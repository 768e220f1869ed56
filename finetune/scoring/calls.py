"""Finds the tool calls in what a model wrote."""

import json
import re
from collections.abc import Iterator
from typing import Any

# A name, and its arguments in a form that ignores their order and spacing.
Call = tuple[str, str]

# Qwen3.5's, MiniMax's and GLM's: a call, and then each argument in it.
_TAGGED = (
    (r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>(.*?)</parameter>"),
    (r'invoke name="([^"]+)">(.*?)</\S*invoke>', r'parameter name="([^"]+)"[^>]*>(.*?)</\S*param'),
    (
        r"<tool_call>\s*([\w.-]+)\s*(<arg_key>.*?|)</tool_call>",
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
)


def _whole_if_it_is(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_DECODER = json.JSONDecoder(parse_float=_whole_if_it_is)


def calls_in_text(text: str, tools: list[str]) -> list[Call]:
    """Sorted, since parallel calls have no order."""
    found = list(_tagged_calls(text)) or list(_json_calls(text, tools))
    return sorted((name, json.dumps(arguments, sort_keys=True)) for name, arguments in found)


def _tagged_calls(text: str) -> Iterator[tuple[str, Any]]:
    for call, argument in _TAGGED:
        for name, body in re.findall(call, text, re.DOTALL):
            pairs = re.findall(argument, body, re.DOTALL)
            yield name, {key: _decoded(value.strip()) for key, value in pairs}


def _decoded(value: Any) -> Any:
    try:
        return _DECODER.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _json_calls(text: str, tools: list[str]) -> Iterator[tuple[str, Any]]:
    """An object holds its function's name, or follows it."""
    position = 0
    since = 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
            continue
        words = re.findall(r"[\w.-]+", text[since:start].replace("functions.", ""))
        since = position
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(value.get("name"), str) and arguments is not None:
            yield value["name"], _decoded(arguments)
        elif named := [word for word in words if word in tools]:
            yield named[-1], value
