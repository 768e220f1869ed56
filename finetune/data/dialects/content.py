"""Reads the text parts and the tool calls that every dialect shares."""

import re
from dataclasses import dataclass, field
from typing import Any

from finetune.data import media
from finetune.data.fields import CALL, MASKS, PART, ReadState
from finetune.data.values import (
    Fields,
    as_flag,
    clean_name,
    fields_of,
    json_text,
    list_of,
    parse_cell,
    text_of,
    without_nulls,
)
from finetune.errors import brief
from finetune.io.image_sources import ImageSource
from finetune.tokenizer.conversation import Call, Message, RecordError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_OTHER_CALL_FIELDS = {"id", "call_id", "type", "index"}
_QUOTED_ARGUMENTS = re.compile(r"""(\{[^']*"arguments":\s*)'(.*)'\s*\}""", re.S)
_SURROGATE = re.compile("[\ud800-\udfff]")
_TIMES_ENCODED = 2  # an exporter may encode what was JSON text already


@dataclass(slots=True)
class TurnContent:
    """The content of one turn, which the reader of each part adds to."""

    what: str  # what error messages call the turn
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)  # as they are written
    images: list[ImageSource] = field(default_factory=list)


def parts_of(items: list[Any], what: str) -> list[Fields]:
    if sum(isinstance(item, str) for item in items) > 1:
        raise RecordError(
            f"{what} is a list of texts, which may be parts or alternatives. Make it one text"
        )
    objects = [{"text": item} if isinstance(item, str) else item for item in items]
    return [fields_of(item, f"a part of {what}") for item in objects]


def type_of(part: Fields) -> str:
    kind = part.get("type")
    return clean_name(kind) if isinstance(kind, str) else ""


def _refuse_part(kind: str, what: str) -> RecordError:
    reason = "Only text and images can be trained on"
    if media.kind_named(kind) == "image":
        reason = "Only a user's message may show an image"
    elif media.kind_named(kind) in ("audio", "video"):
        reason = "Audio and video can't be trained on"
    return RecordError(f"{what} has a part of type {brief(kind, 40)}. {reason}")


def take_text(part: Fields, what: str) -> str:
    kind = type_of(part)
    name = "value" if kind in _TEXT_TYPES and "text" not in part else "text"
    if media.kind_named(kind) or not isinstance(part.get(name), str):
        raise _refuse_part(kind or ", ".join(part) or "none", what)
    if kind in _TEXT_TYPES:
        del part["type"]
    return part.pop(name)


def drop_masks(part: Fields) -> None:
    """Removes the flags that mask a part, for a part that is never trained anyway."""
    for name in part.keys() & MASKS:
        if as_flag(part[name]) is (not MASKS[name]):
            del part[name]


def text_in(value: Any, what: str, state: ReadState, is_context: bool = True) -> str:
    """Returns a text, or the text parts of a list as one. Context is text that is not trained."""
    if not isinstance(value, list):
        return text_of(value, what)
    texts = []
    for part in parts_of(value, what):
        texts.append(take_text(part, what))
        if is_context:
            drop_masks(part)
        state.check_unused(part, PART)
    return "".join(texts)


def _is_text_part(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("type") != "text":
        return False
    return "text" in value or "value" in value


def _is_media_part(value: Any) -> bool:
    """Says whether it holds media, and does not only describe a file that has such a type."""
    if not isinstance(value, dict) or not media.kind_named(str(value.get("type"))):
        return False
    return not value.keys().isdisjoint({value["type"], "source", "data", "image_url"})


def result_text(value: Any, what: str, state: ReadState) -> str:
    """Returns a tool's result as text, writing any other value as JSON."""
    if isinstance(value, list):
        if value and all(map(_is_text_part, value)):
            return text_in(value, what, state)
        for item in filter(_is_media_part, value):
            raise _refuse_part(item["type"], what)
    elif not isinstance(value, dict):
        return text_of(value, what)
    return json_text(without_null_padding(value, state), what)


def without_null_padding(value: Any, state: ReadState) -> Any:
    if not state.nulls_are_padding:
        return value
    cleaned = without_nulls(value)
    if cleaned != value:
        state.notes.add("null_fill_ins")
    return cleaned


def _take_arguments(function: Fields, name: str, state: ReadState) -> dict[str, Any]:
    keys = [key for key in _ARGUMENTS if key in function]
    if not keys:
        unknown = function.keys() - _OTHER_CALL_FIELDS
        if unknown := {key for key in unknown if not state.ignores(CALL, key)}:
            raise RecordError(
                f"the call to {brief(name, 60)} has {brief(min(unknown), 40)}, "
                "but no arguments. Rename it"
            )
        return {}
    arguments = without_null_padding(function.pop(keys[0]), state)
    for _ in range(_TIMES_ENCODED):
        if isinstance(arguments, str):
            if not arguments.strip():
                return {}
            arguments = parse_cell(arguments, f"the arguments text of {brief(name, 60)}")
    if not isinstance(arguments, dict):
        raise RecordError(f"the arguments of {brief(name, 60)} should be a JSON object")
    return arguments


def take_call(function: Fields, call_id: Any, state: ReadState) -> Call:
    """Takes a call's name and arguments from its function's fields."""
    name = function.pop("name", None)
    if not isinstance(name, str) or not name.strip():
        raise RecordError("a tool call has no name")
    if _SURROGATE.search(name + str(call_id)):  # ids are hashed from these, before any tokenizing
        raise RecordError("a tool call's name or id holds half of a UTF-16 pair. Remove it")
    arguments = _take_arguments(function, name, state)
    id_text = text_of(call_id, "a call's id")
    return Call(name.strip(), arguments, "" if id_text == "null" else id_text)


def call_of(value: Any, state: ReadState) -> Call:
    fields = fields_of(value, "a tool call")
    fields.pop("type", None)
    fields.pop("index", None)  # its place in the list
    call_id = fields.pop("id", None)
    call_id = fields.pop("call_id", call_id)  # Results name call_id, if a call has both.
    if "function" in fields:  # OpenAI nests the function, and others don't
        function = fields_of(fields.pop("function"), "a call's function")
        call = take_call(function, call_id, state)
        state.check_unused(function, CALL)
    else:
        call = take_call(fields, call_id, state)
    state.check_unused(fields, CALL)
    return call


def calls_in(value: Any, state: ReadState) -> list[Call]:
    """Reads calls, which ShareGPT and Glaive write as text, Glaive with single-quoted arguments."""
    if isinstance(value, str) and (quoted := _QUOTED_ARGUMENTS.fullmatch(value.strip())):
        opening, arguments = quoted.groups()
        value = opening + arguments.replace("\\'", "'") + "}"
    return [call_of(call, state) for call in list_of(value, "the function call")]
