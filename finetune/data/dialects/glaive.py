"""Glaive's data, which writes a whole conversation and its functions as text."""

import re
from typing import Any

from finetune.data.values import list_of
from finetune.tokenizer.conversation import RecordError

_SPEAKER = re.compile(r"(?:^|\n\s*)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_BETWEEN_FUNCTIONS = re.compile(r"\}\s*\n\s*\{")


def turns_in(chat: str) -> list[dict[str, str]]:
    preamble, *parts = _SPEAKER.split(chat.strip())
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


def text_before_functions(text: str) -> str:
    return text.partition("{")[0].rstrip(" -\n")


def split_functions(text: str) -> tuple[str, list[Any]]:
    """The functions are JSON objects, one after another, at the end of some text."""
    start = text.find("{")
    if start < 0:
        return text.strip(), []
    array = "[" + _BETWEEN_FUNCTIONS.sub("},{", text[start:]) + "]"
    return text_before_functions(text), list_of(array, "the list of functions")
