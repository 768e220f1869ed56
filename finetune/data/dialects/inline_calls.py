"""Reads calls that are written in the text: Glaive's, Hermes's tags, and xLAM's bare JSON."""

import re
from dataclasses import replace
from typing import Any

from finetune.data.dialects.content import calls_in
from finetune.data.fields import ReadState
from finetune.data.values import Fields, list_of, parse_cell
from finetune.tokenizer.conversation import Message, RecordError, reasoning_and_answer

_GLAIVE_SPEAKER = re.compile(r"(?:^|\n\s*)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_BETWEEN_FUNCTIONS = re.compile(r"\}\s*\n\s*\{")

_HERMES_CALL = "<tool_call>"

XLAM_FIELDS = ("answers", "tools")
_ARGUMENTS = {"arguments", "parameters", "args"}
_CALL_FIELDS = {"name", "id", "call_id", "type", *_ARGUMENTS}


def glaive_turns(chat: str) -> list[dict[str, str]]:
    """Splits the text of Glaive's `chat` field into messages."""
    preamble, *parts = _GLAIVE_SPEAKER.split(chat.strip())
    if preamble:
        raise RecordError("chat should start with USER:, as in Glaive's data")
    turns = []
    for role, text in zip(parts[::2], parts[1::2], strict=True):
        said, marker, call = text.replace("<|endoftext|>", "").partition("<functioncall>")
        if said.strip() or not marker:
            turns.append({"role": role, "content": said.strip()})
        if marker:
            turns.append({"role": "function_call", "content": call.strip()})
    return turns


def text_before_glaive_functions(text: str) -> str:
    return text.partition("{")[0].rstrip(" -\n")


def split_glaive_functions(text: str) -> tuple[str, list[Any]]:
    """Returns a text's opening, and the functions that follow it as a run of JSON objects."""
    start = text.find("{")
    if start < 0:
        return text.strip(), []
    array = "[" + _BETWEEN_FUNCTIONS.sub("},{", text[start:]) + "]"
    return text_before_glaive_functions(text), list_of(array, "the list of functions")


def _tagged(text: str, tag: str) -> list[str]:
    """Returns what each such tag holds, or nothing unless the text consists of such tags."""
    *pieces, after = text.split(f"</{tag}>")
    held = []
    for piece in pieces:
        before, opening, inner = piece.partition(f"<{tag}>")
        if before.strip() or not opening:
            return []
        held.append(inner.strip())
    return [] if after.strip() else held


def _is_hermes_result(message: Message) -> bool:
    if message.role == "user":
        return bool(_tagged(message.content, "tool_response"))
    return message.role == "tool"


def _makes_hermes_calls(message: Message, following: Message | None, has_tools: bool) -> bool:
    """Says whether the tags are calls. Without tools or a tool's turn, they are only text."""
    if message.role != "assistant" or message.calls or _HERMES_CALL not in message.content:
        return False
    if following is None:
        return has_tools
    return following.role == "tool" or (has_tools and _is_hermes_result(following))


def _read_hermes_calls(message: Message, state: ReadState) -> None:
    typed = replace(message, calls=[])
    said, opening, rest = message.content.partition(_HERMES_CALL)
    for text in _tagged(opening + rest, "tool_call"):
        message.calls += calls_in(text, state)
    if message.calls:
        message.content = said.strip()
        message.typed = typed


def read_hermes_tags(messages: list[Message], has_tools: bool, state: ReadState) -> list[Message]:
    """Returns the messages with <tool_call> and <tool_response> tags read as calls and results."""
    read = []
    follows_calls = False
    for index, message in enumerate(messages):
        if follows_calls and _is_hermes_result(message):
            for text in _tagged(message.content, "tool_response") or [message.content]:
                read.append(replace(message, role="tool", content=text, typed=message))
            continue
        following = messages[index + 1] if index + 1 < len(messages) else None
        follows_calls = False
        if _makes_hermes_calls(message, following, has_tools):
            _read_hermes_calls(message, state)
            follows_calls = bool(message.calls)
        read.append(message)
    return read


def names_called(value: Any) -> list[str]:
    """Returns the functions' names, if the value is a call, a list of calls, or such text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            value = parse_cell(value, "a call")
        except RecordError:
            return []
    names = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return []
        if _ARGUMENTS.isdisjoint(function) or not _CALL_FIELDS.issuperset(function):
            return []
        names.append(function["name"])
    return names


def normalize_xlam_answers(record: Fields) -> None:
    """Renames xLAM's `answers`, which are the calls that answer its `query`, to `answer`."""
    if "answer" not in record and record.has("tools") and names_called(record.get("answers")):
        record["answer"] = record.pop("answers")


def read_xlam_calls(messages: list[Message], tools: list[dict[str, Any]], state: ReadState) -> None:
    """Reads bare JSON as calls if a tool's turn follows, or if it is last and names a tool."""
    listed = {tool["function"]["name"] for tool in tools}
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if message.role != "assistant" or message.calls or (following and following.role != "tool"):
            continue
        _, text = reasoning_and_answer(message.content)
        names = names_called(text)
        if names and (following or not listed.isdisjoint(names)):
            message.typed = replace(message, calls=[])
            message.calls = calls_in(text, state)
            message.content = message.content.removesuffix(text).strip()
