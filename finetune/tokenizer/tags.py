"""Keeps a chat template from mistaking the tags in an answer's text."""

import re
from functools import lru_cache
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


@lru_cache(64)
def _adds_a_second_thought(template: Template) -> bool:
    """Some read reasoning only from its field, and write an empty thought before any text."""

    def turn(answer: Message) -> str:
        messages = template.messages([Message("user", probes.QUESTION), answer])
        _, _, text = template.try_render(messages, [], prompt=False).rpartition(probes.QUESTION)
        return text

    inline = Message("assistant", f"{thoughts.OPEN}{probes.THOUGHT}{thoughts.CLOSE}{probes.ANSWER}")
    reads_field = probes.THOUGHT in turn(thoughts.with_thought_apart(inline))
    return reads_field and turn(inline).count(thoughts.CLOSE) > 1


def _uncut(template: Template, message: Message, written: dict[str, Any]) -> dict[str, Any]:
    apart = thoughts.with_thought_apart(message)
    if apart is not message and _adds_a_second_thought(template):
        (written,) = template.messages([apart])
    tag = known_tag(template, message)
    if tag is None:
        return written
    # Given the reasoning in its own field, even an empty one, most don't search the text.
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
