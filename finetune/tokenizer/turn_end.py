"""Finds the token with which a chat template ends an assistant's turn."""

from collections.abc import Callable, Collection

from finetune.tokenizer import probes
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.template import Template

_EXCHANGE = [Message("user", probes.QUESTION), Message("assistant", probes.ANSWER)]


def exchange_text(template: Template) -> str:
    """A question and an answer as the template writes them, or nothing if it can't."""
    return template.try_render(template.messages(_EXCHANGE), [], prompt=False)


def _after_answer(template: Template, messages: list[Message], prompt: bool) -> str:
    text = template.try_render(template.messages(messages), [], prompt)
    _, _, after = text.partition(probes.ANSWER)
    return after


def find_turn_end(
    template: Template, encode: Callable[[str], list[int]], markers: Collection[int], eos: int
) -> int | None:
    """The last of the markers that stand together after an answer, and close it.

    Those that end the whole text, or open the next turn, don't count.
    """
    ending = _after_answer(template, _EXCHANGE, prompt=False)
    tokens = encode(ending)
    position = next((index for index, token in enumerate(tokens) if token in markers), None)
    if position is None:
        return None
    if ending == _after_answer(template, _EXCHANGE, prompt=True):
        return tokens[position]  # what follows may be a generation prompt that is always written
    going_on = [*_EXCHANGE, Message("user", probes.QUESTION)]
    before_question = encode(_after_answer(template, going_on, prompt=True))
    while tokens[position] != eos and position + 1 < len(tokens):
        closes_every_turn = tokens[: position + 2] == before_question[: position + 2]
        if tokens[position + 1] not in markers or not closes_every_turn:
            break
        position += 1
    return tokens[position]
