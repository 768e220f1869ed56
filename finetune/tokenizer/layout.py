"""How a chat template opens an assistant's turn, as one made-up exchange shows."""

import re
from os.path import commonprefix
from typing import NamedTuple

from finetune.tokenizer import probes, thoughts
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.template import Template

_UNFINISHED_TAG = re.compile(r"(?:<[^<>]*|\[[^\[\]]*)\Z")
_LAST_TAG_ONWARD = re.compile(r"[<\[][^<\[]*\Z")


class Layout(NamedTuple):
    """After a question, a prompt is `shared + prefill`, and a turn `shared + preamble + text`."""

    prompt: str  # `shared + prefill`
    header: str  # the part of `shared` that the generation prompt adds
    prefill: str
    preamble: str
    thought_opening: str
    thought_closing: str  # all that stands between a thought and the answer


def _after_question(template: Template, answers: list[Message], prompt: bool) -> str:
    """Only what follows the question, since a template may move what precedes it."""
    messages = template.messages([Message("user", probes.QUESTION), *answers])
    _, _, after = template.try_render(messages, [], prompt).rpartition(probes.QUESTION)
    return after


def _shared_start(first: str, second: str) -> str:
    """In whole tags: <think> and </think> share nothing."""
    shared = commonprefix([first, second])
    if shared in (first, second):
        return shared
    return _UNFINISHED_TAG.sub("", shared)


def _thought_tags(template: Template, before_answer: str) -> tuple[str, str]:
    """The template's own, or the usual ones if it writes no thought in a finished turn."""
    answer = Message("assistant", probes.ANSWER, reasoning=probes.THOUGHT)
    before, _, after = _after_question(template, [answer], prompt=False).partition(probes.THOUGHT)
    closing, has_answer, _ = after.partition(probes.ANSWER)
    opening = _LAST_TAG_ONWARD.search(before.rstrip())
    if has_answer and opening and not before_answer.rstrip().endswith(opening[0]):
        return opening[0], closing
    return thoughts.OPEN, f"\n{thoughts.CLOSE}\n\n"


def layout_of(template: Template) -> Layout:
    unprompted = _after_question(template, [], prompt=False)
    prompt = _after_question(template, [], prompt=True)
    finished = _after_question(template, [Message("assistant", probes.ANSWER)], prompt=False)
    before_answer, _, _ = finished.partition(probes.ANSWER)
    shared = _shared_start(prompt, before_answer)
    thought_opening, thought_closing = _thought_tags(template, before_answer)
    return Layout(
        prompt=prompt,
        header=shared.removeprefix(_shared_start(shared, unprompted)),
        prefill=prompt.removeprefix(shared),
        preamble=before_answer.removeprefix(shared),
        thought_opening=thought_opening,
        thought_closing=thought_closing,
    )
