"""Parses a generated answer into a message: its reasoning, its text and its tool calls.

transformers' `parse_response` needs a `response_template`, which few tokenizers have yet.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from finetune.tokenizer import probes
from finetune.tokenizer.calls import Schemas, opens_a_call, split_calls
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import (
    Conversation,
    Message,
    RecordError,
    inline_reasoning,
    new_call_id,
)

# The tags around the reasoning, for Qwen and most others, Mistral and Gemma.
_OPENING = r"<think>|\[THINK\]|<\|channel>thought"
REASONING_END = re.compile(r"</think>|\[/THINK\]|<channel\|>")
_STARTS_REASONING = re.compile(rf"\s*(?:{_OPENING})")
_LEAVES_REASONING_OPEN = re.compile(rf"(?:{_OPENING})\s*\Z")
_PROMPT_END = 32  # tokens, which hold any opening tag
# gpt-oss, Muse and Inkling write an answer as several parts, each under a header.
_HEADER_START = re.compile(r"\s*(?:to=|<\|channel\|>|[\w.-]*<\|content_)")
_HEADER_END = re.compile(r"<\|(?:message|content_(?:text|thinking|invoke_tool_json))\|>")
_BETWEEN_PARTS = re.compile(
    r"(?:<\|(?:end|eom|eot|call|return|end_message|content_model_end_sampling)\|>)+"
    r"(?:<\|start\|>assistant|<\|message_model\|>)?"
)
_REASONING_HEADER = re.compile(
    r"\s*(?:(?:<\|channel\|>analysis|to=self)<\|message\|>|<\|content_thinking\|>)"
)
_TEXT_HEADER = re.compile(
    r"\s*(?:(?:<\|channel\|>(?:final(?: ?<\|constrain\|>\w+)?|commentary)|to=(?:user|commentary))"
    r"<\|message\|>|<\|content_text\|>)"
)


def parse_answer(
    codec: Codec, prompt: list[int] | np.ndarray, text: str, tools: list[dict[str, Any]]
) -> Message:
    """Returns the assistant's message for the `text` that followed the tokens of `prompt`.

    The text has its special tokens, but not the one that ended it. None of it is lost: reasoning
    that never ends is all reasoning, and a malformed call stays in the content.
    """
    reasoning, visible = split_reasoning(text, opens_reasoning(codec, prompt))
    before, after = frame_of(codec)
    visible = visible.removeprefix(before).removesuffix(after)
    content, calls = split_calls(visible, _schemas(tools))
    for number, call in enumerate(calls):
        call.id = new_call_id(len(prompt) + number, call)
    typed = Message("assistant", visible) if calls else None
    return Message("assistant", content, calls, reasoning=reasoning, trained=True, typed=typed)


def opens_reasoning(codec: Codec, prompt: list[int] | np.ndarray) -> bool:
    """Says whether the prompt ends with the tag that begins the model's reasoning."""
    ending = codec.decode(np.asarray(prompt[-_PROMPT_END:]).tolist())
    return bool(_LEAVES_REASONING_OPEN.search(ending))


def is_malformed(answer: Message, tools: list[dict[str, Any]]) -> bool:
    """Says whether a parsed answer is only reasoning, or has a call or a header left as text."""
    content = answer.content
    if answer.reasoning and not (content.strip() or answer.calls):
        return True
    has_more_reasoning = _STARTS_REASONING.match(content) or _ends_reasoning(content)
    has_header = _HEADER_END.search(content) or content.lstrip().startswith("<|channel|>")
    return bool(has_more_reasoning or has_header) or opens_a_call(content, _schemas(tools))


def split_reasoning(text: str, is_open: bool) -> tuple[str, str]:
    """Returns the reasoning, and the rest with any calls. `is_open`: the prompt began the first."""
    parts = list(filter(None, _BETWEEN_PARTS.split(text)))
    if _HEADER_END.search(text) and _HEADER_START.match(parts[0]):
        return _split_parts(parts)
    opening = _STARTS_REASONING.match(text)
    if not (opening or is_open or _ends_reasoning(text)):
        return "", text
    reasoning, *rest = REASONING_END.split(text[opening.end() if opening else 0 :], maxsplit=1)
    return reasoning.strip(), "".join(rest).lstrip()


def _ends_reasoning(text: str) -> bool:
    """Says whether it closes reasoning that has no opening tag, and not only mentions the tag."""
    return inline_reasoning(Message("assistant", text)) is not None


def _split_parts(parts: list[str]) -> tuple[str, str]:
    reasoning = []
    visible = []
    for part in parts:
        if header := _REASONING_HEADER.match(part):
            reasoning.append(part[header.end() :].strip())
        else:
            header = _TEXT_HEADER.match(part)
            visible.append(part[header.end() :] if header else part)
    return "\n\n".join(filter(None, reasoning)), "\n".join(filter(None, visible))


def _schemas(tools: list[dict[str, Any]]) -> Schemas:
    return {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}


def written_answer(
    codec: Codec, answer: Message, template_kwargs: dict[str, Any] | None = None
) -> str | None:
    """Returns a made-up answer as it would be trained, or None if the format can't write it."""
    messages = [probes.ASKED, replace(answer, trained=True)]
    chat = Conversation(messages, is_prompt_completion=True, template_kwargs=template_kwargs or {})
    try:
        turns = codec.turns(chat, set())
        return codec.decode(turns.turn_at(len(turns.messages) - 1).answer[:-1])
    except RecordError:
        return None


@lru_cache(4)
def frame_of(codec: Codec) -> tuple[str, str]:
    """Returns what the chat format itself writes before and after an answer's text."""
    text = written_answer(codec, probes.ANSWERED) or ""
    _, visible = split_reasoning(text, is_open=bool(REASONING_END.search(text)))
    before, _, after = visible.partition(probes.ANSWER)
    return before, after
