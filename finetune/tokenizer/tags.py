"""Keeps a chat template from cutting an answer at a tag that the answer only mentions."""

import re
from typing import Any

from finetune.tokenizer import probes, thoughts
from finetune.tokenizer.conversation import Message, RecordError
from finetune.tokenizer.template import Dicts, Template

_TAG = re.compile(r"<[^<>\s]{1,40}>")


def known_tag(template: Template, message: Message) -> str | None:
    """The last tag in the answer proper that the template could be looking for."""
    tags = _TAG.findall(thoughts.with_thought_apart(message).content)
    return next((tag for tag in reversed(tags) if tag in template.source), None)


def tag_error(tag: str) -> RecordError:
    return RecordError(
        f"the chat template takes the {tag} in an answer for its own, and would change the "
        "answer. Reword it, put any reasoning in reasoning_content, or set chat_template"
    )


def uncut_messages(template: Template, messages: list[Message]) -> Dicts:
    written = template.messages(messages)
    for index, message in enumerate(messages):
        if message.role == "assistant":
            written[index] = _uncut(template, message, written[index])
    return written


def _uncut(template: Template, message: Message, written: dict[str, Any]) -> dict[str, Any]:
    tag = known_tag(template, message)
    if tag is None:
        return written
    # Given the reasoning in its own field, even an empty one, most don't search the text.
    apart = thoughts.with_thought_apart(message)
    (with_field,) = template.messages([apart])
    with_field.setdefault("reasoning_content", "")
    question = template.messages([Message("user", probes.QUESTION)])
    for candidate in (written, with_field):
        text = template.try_render([*question, candidate], [], prompt=False)
        if not text or apart.content.strip() in text:  # a refusal is reported with its turn
            return candidate
    if message.trained:
        raise tag_error(tag)
    return written  # as a server would show it
