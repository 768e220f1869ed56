"""Tells an assistant message's reasoning from its answer, where both are in its text."""

import re
from dataclasses import replace
from typing import NamedTuple

from finetune.tokenizer.conversation import Message

OPEN = "<think>"
CLOSE = "</think>"
# With no opening tag, as in `split("</think>")` or "the </think> tag".
_MENTION = re.compile(rf"""[ "'`(]{CLOSE}(?!\n)""")


class InlineThought(NamedTuple):
    text: str
    closing: str  # the tag, and the white space after it
    answer: str


def inline_thought(message: Message) -> InlineThought | None:
    """The thought that the text starts with. It lacks its opening tag if a prompt wrote that."""
    thought, tag, rest = message.content.partition(CLOSE)
    if message.reasoning or not tag:
        return None
    if thought.lstrip().startswith(OPEN):
        thought = thought.lstrip().removeprefix(OPEN)
    elif OPEN in thought or _MENTION.match(thought[-1:] + tag + rest[:1]):
        return None
    answer = rest.lstrip()
    return InlineThought(thought, tag + rest.removesuffix(answer), answer)


def with_thought_apart(message: Message) -> Message:
    thought = inline_thought(message)
    if thought is None:
        return message
    return replace(message, content=thought.answer, reasoning=thought.text.strip())


def without_thought(message: Message) -> Message:
    return replace(with_thought_apart(message), reasoning="")
