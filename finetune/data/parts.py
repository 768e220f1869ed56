"""Hands each part of a turn's content to the reader of its dialect."""

from typing import Any

from finetune.data.account import PART, Account
from finetune.data.content import Content, drop_masks, parts_of, take_text, type_of
from finetune.data.dialects import anthropic, bedrock, gemini, llama_factory
from finetune.data.values import Fields, clean_name, text_of

_BY_TYPE = anthropic.PART_TYPES | llama_factory.PART_TYPES
_BY_FIELD = bedrock.PART_FIELDS | gemini.PART_FIELDS
_RESULT_FIELDS = {"toolresult", "functionresponse", "function_response"}


def holds_results(value: Any) -> bool:
    """Whether a tool's turn holds parts that are results, and not a result that is a list."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = set(map(clean_name, value[0]))
    return value[0].get("type") == "tool_result" or not names.isdisjoint(_RESULT_FIELDS)


def _read_part(part: Fields, content: Content, account: Account) -> None:
    if read_typed := _BY_TYPE.get(type_of(part)):
        del part["type"]
        read_typed(part, content, account)
        return
    names = [name for name in part if name in _BY_FIELD]
    for name in names:
        _BY_FIELD[name](part.pop(name), content, account)
    if names and "text" not in part:
        return
    is_thought = isinstance(part.get("thought"), bool) and part.pop("thought")  # Gemini's mark
    if is_thought:
        content.reasoning += take_text(part, content.what)
    else:
        content.text += take_text(part, content.what)


def content_of(value: Any, what: str, is_context: bool, account: Account) -> Content:
    if not isinstance(value, list):
        return Content(what, text_of(value, what))
    content = Content(what)
    for part in parts_of(value, what):
        _read_part(part, content, account)
        if is_context:
            drop_masks(part)
        account.close(part, PART)
    return content
