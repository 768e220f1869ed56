"""Finds the text that a model has to generate after its template's generation prompt."""

import re
from dataclasses import replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from finetune.tokenizer import conversation, probes
from finetune.tokenizer.conversation import CLOSE, OPEN, Message, RecordError, with_reasoning_apart
from finetune.tokenizer.template import REMEDY, Dicts, Rendering, Span, Template

_UNFINISHED_TAG = re.compile(r"(?:<[^<>]*|\[[^\[\]]*)\Z")
_LAST_TAG_ONWARD = re.compile(r"[<\[][^<\[]*\Z")
_TAG = re.compile(r"<[^<>\s]{1,40}>")
_PLACEHOLDER = "\ue000"  # a private-use character, which no template writes
_ENDING = 8  # characters by which the end of a prompt is recognised
_CLOSING_TAG = re.compile(r"(?:</[^<>]+>|<[^<>|]+\|>|\[/[^\[\]]+\])\Z")
_LONGEST_TAG = 64


class TurnLayout(NamedTuple):
    """After a question, a prompt is `shared + prefill`, and a turn `shared + preamble + text`."""

    prompt: str  # `shared + prefill`
    header: str  # the part of `shared` that the generation prompt adds
    prefill: str
    preamble: str
    reasoning_opening: str
    reasoning_closing: str  # all that stands between the reasoning and the answer


def _after_question(template: Template, *answers: Message, prompt: bool = False) -> str:
    """Returns what is rendered after a question, since a template may move what precedes it."""
    return template.probe([probes.ASKED, *answers], [], prompt).rpartition(probes.QUESTION)[2]


def _shared_start(first: str, second: str) -> str:
    """Returns the common prefix in whole tags, so that <think> and </think> share nothing."""
    shared = commonprefix([first, second])
    if shared in (first, second):
        return shared
    return _UNFINISHED_TAG.sub("", shared)


def _reasoning_tags(template: Template, before_answer: str) -> tuple[str, str]:
    """Returns the template's tags, or <think>'s if it writes no reasoning in a finished turn."""
    before, _, after = _after_question(template, probes.REASONED).partition(probes.REASONING)
    closing, has_answer, _ = after.partition(probes.ANSWER)
    opening = _LAST_TAG_ONWARD.search(before.rstrip())
    if has_answer and opening and not before_answer.rstrip().endswith(opening[0]):
        return opening[0], closing
    return OPEN, f"\n{CLOSE}\n\n"


def _layout_of(template: Template) -> TurnLayout:
    unprompted = _after_question(template)
    prompt = _after_question(template, prompt=True)
    before_answer, _, _ = _after_question(template, probes.ANSWERED).partition(probes.ANSWER)
    shared = _shared_start(prompt, before_answer)
    reasoning_opening, reasoning_closing = _reasoning_tags(template, before_answer)
    return TurnLayout(
        prompt=prompt,
        header=shared.removeprefix(_shared_start(shared, unprompted)),
        prefill=prompt.removeprefix(shared),
        preamble=before_answer.removeprefix(shared),
        reasoning_opening=reasoning_opening,
        reasoning_closing=reasoning_closing,
    )


def _known_tag(template: Template, message: Message) -> str | None:
    """Returns the last tag outside the reasoning that the template could be looking for."""
    tags = _TAG.findall(with_reasoning_apart(message).content)
    return next((tag for tag in reversed(tags) if tag in template.source), None)


def _tag_error(tag: str) -> RecordError:
    return RecordError(
        f"the chat template takes the {tag} in an answer for its own, and would change the "
        "answer. Reword it, put any reasoning in reasoning_content, or set chat_template"
    )


def uncut_messages(template: Template, messages: list[Message]) -> Dicts:
    """Converts messages so that the template does not cut an answer at a tag within it."""
    written = template.messages(messages)
    for index, message in enumerate(messages):
        if message.role == "assistant":
            written[index] = _uncut(template, message, written[index])
    return written


@lru_cache(64)
def _adds_empty_reasoning(template: Template) -> bool:
    """Returns whether it reads only the field, and so writes empty tags before inline ones."""
    inline = Message("assistant", f"{OPEN}{probes.REASONING}{CLOSE}{probes.ANSWER}")
    reads_field = probes.REASONING in _after_question(template, with_reasoning_apart(inline))
    return reads_field and _after_question(template, inline).count(CLOSE) > 1


def _uncut(template: Template, message: Message, written: dict[str, Any]) -> dict[str, Any]:
    apart = with_reasoning_apart(message)
    if apart is not message and _adds_empty_reasoning(template):
        (written,) = template.messages([apart])
    tag = _known_tag(template, message)
    if tag is None:
        return written
    # Given the reasoning in its own field, even an empty one, most don't search the text.
    (with_field,) = template.messages([apart])
    with_field.setdefault("reasoning_content", "")
    question = template.messages([probes.ASKED])
    for candidate in (written, with_field):
        text = template.try_render([*question, candidate], [], prompt=False)
        if not text or apart.content.strip() in text:  # a refusal is reported with its turn
            return candidate
    if message.trained:
        raise _tag_error(tag)
    return written  # as a server would show it


class Answer(NamedTuple):
    context: str
    text: str  # it may run on past the token that ends the turn
    unmarked: list[Span]  # what the template's {% generation %} marks leave out of `text`


def _end_alike(first: str, second: str) -> bool:
    return first.rstrip()[-_ENDING:] == second.rstrip()[-_ENDING:]


def _answer(context: str, finished: Rendering, start: int, lead: str = "") -> Answer:
    """Returns the answer that is `lead`, and then the finished conversation from `start` on."""
    shift = len(lead) - start
    unmarked = []
    position = start
    for mark_start, mark_stop in finished.marks:
        if mark_stop <= position:
            continue
        if finished.text[position:mark_start].strip():
            unmarked.append((position + shift, mark_start + shift))
        position = mark_stop
    return Answer(context, lead + finished.text[start:], unmarked)


class AnswerFinder:
    def __init__(self, template: Template) -> None:
        self.template = template

    @cached_property
    def layout(self) -> TurnLayout:
        return _layout_of(self.template)

    def find(self, messages: Dicts, tools: Dicts, index: int, message: Message) -> Answer:
        """Returns the context and text of `messages[index]`, which was converted from `message`."""
        history = messages[:index]
        context = self.template.render(history, tools, prompt=True)
        finished = self.template.render_finished(messages[: index + 1], tools)
        ending = context.rstrip()
        is_closed = ending.endswith(CLOSE) and finished.text.startswith(context)
        if is_closed and CLOSE in finished.text[len(context) :]:
            # The prompt has closed the reasoning, so the answer must not hold any.
            finished = self._render_without_reasoning(history, tools, message)
        is_thinking = ending.endswith(self.layout.reasoning_opening)
        if finished.text.startswith(context):
            answer = _answer(context, finished, self._past_header(context, finished.text))
            opens_again = answer.text.lstrip().startswith(self.layout.reasoning_opening)
            if not is_thinking or (self._closing_tag in answer.text and not opens_again):
                return answer

        # The turn does not simply continue the prompt. A placeholder shows where its text starts.
        placeholder = self.template.messages([Message("assistant", _PLACEHOLDER)])
        other = self.template.render(history + placeholder, tools, prompt=False)
        before_text, found, _ = other.rpartition(_PLACEHOLDER)
        follows_answer = bool(history) and history[-1]["role"] == "assistant"
        opens_turn = _end_alike(context, self.layout.prompt) or _end_alike(context, before_text)
        if follows_answer and not opens_turn:
            raise RecordError(
                "the chat template opens no new turn for an assistant message that follows "
                "another. Join the two"
            )
        start = self._turn_start(context, before_text, is_thinking) if found else None
        if start is None:
            raise self._mismatch(message)
        is_prefilled = bool(self.layout.prefill.strip()) and context.endswith(self.layout.prefill)
        if not is_thinking and not is_prefilled and finished.text.startswith(other[:start]):
            return _answer(context, finished, start)

        # The prompt has opened the reasoning, or has closed it already.
        finished = self._render_without_reasoning(history, tools, message)
        if not finished.text.startswith(other[:start]):
            raise self._mismatch(message)
        if is_thinking:
            return self._with_reasoning(context, finished, start, before_text[start:], message)
        return _answer(context, finished, start)

    def with_dropped_reasoning(self, answer: Answer, reasoning: str) -> Answer | None:
        """Restores reasoning that the template drops. Returns None if thinking is off or absent."""
        if self.template.channel is None or self.template.switch_that_is_off:
            return None
        opening, closing = self.template.channel
        if answer.context.rstrip().endswith(closing.strip()):
            return None
        empty = rf"\A(?:{re.escape(opening.strip())})?\s*{re.escape(closing.strip())}\s*"
        text = opening + reasoning + closing + re.sub(empty, "", answer.text.lstrip())
        shift = len(text) - len(answer.text)
        unmarked = [(start + shift, stop + shift) for start, stop in answer.unmarked]
        return Answer(answer.context, text, unmarked)

    def _render_without_reasoning(self, history: Dicts, tools: Dicts, answer: Message) -> Rendering:
        bare = replace(with_reasoning_apart(answer), reasoning="")
        return self.template.render_finished(history + uncut_messages(self.template, [bare]), tools)

    @property
    def _closing_tag(self) -> str:
        return self.layout.reasoning_closing.strip()

    def _past_header(self, context: str, finished: str) -> int:
        """Returns where the answer starts: after a tool's result, a prompt may lack the header."""
        header = self.layout.header
        if finished.startswith(header, len(context)) and not context.endswith(self.layout.prompt):
            return len(context) + len(header)
        return len(context)

    def _is_closed(self, text: str) -> bool:
        ending = text.rstrip()[-_LONGEST_TAG:]
        return ending.endswith(self._closing_tag) or _CLOSING_TAG.search(ending) is not None

    def _turn_start(self, context: str, before_text: str, is_thinking: bool) -> int | None:
        """Returns where a finished turn takes over from the prompt, or None if that is unclear."""
        layout = self.layout
        if _end_alike(context, before_text):
            header_end = len(before_text.rstrip())
            gap = context[len(context.rstrip()) :]
            if before_text.startswith(gap, header_end):
                return header_end + len(gap)
            return len(before_text)
        is_usual = bool(layout.prompt) and _end_alike(context, layout.prompt)
        is_plain_header = is_usual and not layout.prefill.strip()
        if not (is_thinking or is_plain_header or self._is_closed(context)):
            return None  # the prompt may have opened something that the answer must close
        if not before_text.endswith(layout.preamble):
            return None
        return len(before_text) - len(layout.preamble)

    def _with_reasoning(
        self, context: str, finished: Rendering, start: int, preamble: str, message: Message
    ) -> Answer:
        """Returns the rest of the reasoning that the prompt has opened, and then the turn."""
        closing = self.layout.reasoning_closing
        inline = conversation.inline_reasoning(message)
        reasoning = with_reasoning_apart(message).reasoning.strip()
        if not inline and message.content.lstrip().startswith(self.layout.reasoning_opening):
            raise RecordError(
                f"an answer starts with {self.layout.reasoning_opening}, which the chat template "
                "writes already. Close that tag, or move it to reasoning_content"
            )
        if self._closing_tag in preamble:
            if not reasoning:
                return _answer(context, finished, start)  # it closes the empty reasoning itself
            if finished.text.startswith(preamble, start):
                start += len(preamble)
        if inline and self._closing_tag == CLOSE:
            lead = inline.text + inline.closing
            if context[-1].isspace():
                lead = lead.lstrip()
        else:
            lead = (reasoning + closing).lstrip()
        return _answer(context, finished, start, lead)

    def _mismatch(self, message: Message) -> RecordError:
        tag = _known_tag(self.template, message)
        if tag:
            return _tag_error(tag)
        return RecordError(
            "the chat template starts an answer one way at inference, and another way in a "
            f"finished conversation. {REMEDY}"
        )
