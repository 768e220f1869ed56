"""Renders a Hugging Face chat template, with messages and variables in the form that it reads."""

import copy
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from datetime import date, datetime, time
from functools import cached_property
from typing import Any, NamedTuple

from finetune.errors import UserError, brief
from finetune.tokenizer import conversation, probes
from finetune.tokenizer.conversation import Conversation, Message, RecordError

REMEDY = "Set chat_template to a template that supports it"
_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_THINKING_SWITCHES = ("enable_thinking", "thinking")

Dicts = list[dict[str, Any]]
Span = tuple[int, int]


class Dialect(NamedTuple):
    """How a template needs tool calls written."""

    short_ids: bool = False
    text_arguments: bool = False
    null_content: bool = False


class Rendering(NamedTuple):
    text: str
    marks: list[Span]  # the characters inside {% generation %}


def by_name(template: str | dict[str, str] | None) -> dict[str, str]:
    """A tokenizer has one template, or several with names such as "default" and "tool_use"."""
    if isinstance(template, str):
        return {"default": template} if template else {}
    return dict(template or {})


class Template:
    def __init__(self, source: str, variables: dict[str, Any], today: date, origin: str) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self.compiled = _compile_jinja_template(source)  # sandboxed
        except Exception as error:
            raise UserError(
                f"The chat template of {origin} is broken ({brief(error)}). Mend it."
            ) from error
        # Jinja copies them for every rendering, which is slow from the ChainMap that it makes.
        self.compiled.globals = dict(self.compiled.globals)
        self.source = source
        self.has_marks = _GENERATION_TAG.search(source) is not None
        self.variables = {
            "documents": None,
            **variables,
            "strftime_now": datetime.combine(today, time()).strftime,
        }

    def _arguments(self, messages: Dicts, tools: Dicts, prompt: bool) -> dict[str, Any]:
        return {
            **self.variables,
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": prompt,
        }

    def render(self, messages: Dicts, tools: Dicts, prompt: bool) -> str:
        try:
            return self.compiled.render(self._arguments(messages, tools, prompt))
        except Exception as error:
            raise _refusal(error) from error

    def render_finished(self, messages: Dicts, tools: Dicts) -> Rendering:
        if not self.has_marks:
            return Rendering(self.render(messages, tools, prompt=False), [])
        blocks = []
        marks = []
        position = 0
        # Given no earlier text, the tracker reports only a mark's length. It would otherwise
        # join all of that text again for every mark.
        reported: list[Span] = []
        try:
            with self.compiled.environment.activate_tracker([], reported):
                for block in self.compiled.generate(self._arguments(messages, tools, False)):
                    if reported:
                        marks.append((position, position + len(block)))
                        reported.clear()
                    blocks.append(block)
                    position += len(block)
        except Exception as error:
            raise _refusal(error) from error
        return Rendering("".join(blocks), marks)

    def try_render(self, messages: Dicts, tools: Dicts, prompt: bool) -> str:
        """For made-up messages, whose refusal would mean nothing to the user."""
        try:
            return self.render(messages, tools, prompt)
        except RecordError:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models with vision read content only as a list of parts."""
        as_text = {"role": "user", "content": probes.QUESTION}
        as_parts = {"role": "user", "content": _parts(probes.QUESTION)}
        if probes.QUESTION in self.try_render([as_text], [], prompt=True):
            return False
        return probes.QUESTION in self.try_render([as_parts], [], prompt=True)

    @cached_property
    def _needs_thinking_part(self) -> bool:
        """Mistral's templates read reasoning from a part of the content, and not from a field."""
        question = self.messages([Message("user", probes.QUESTION)])
        (answer,) = self.messages([Message("assistant", probes.ANSWER)])
        as_field = answer | dict.fromkeys(_REASONING_FIELDS, probes.THOUGHT)
        if probes.THOUGHT in self.try_render([*question, as_field], [], prompt=False):
            return False
        as_part = answer | {"content": _thinking_parts(probes.THOUGHT, probes.ANSWER)}
        text = self.try_render([*question, as_part], [], prompt=False)
        writes_the_list = any(f"{quote}{probes.THOUGHT}{quote}" in text for quote in "'\"")
        return probes.THOUGHT in text and probes.ANSWER in text and not writes_the_list

    @cached_property
    def channel(self) -> tuple[str, str] | None:
        """What stands before and after the model's thought, if the template knows those tags."""
        return next(
            (tags for tags in conversation.CHANNELS if tags[1].strip() in self.source), None
        )

    @cached_property
    def has_own_thought_tags(self) -> bool:
        """Whether the model thinks between other tags than <think> and </think>."""
        if conversation.CLOSE in self.source:
            return False
        answer = Message("assistant", probes.ANSWER, reasoning=probes.THOUGHT)
        messages = self.messages([Message("user", probes.QUESTION), answer])
        return bool(self.channel) or probes.THOUGHT in self.try_render(messages, [], prompt=False)

    @cached_property
    def switch_that_is_off(self) -> str | None:
        """The variable that would turn thinking on, as a change in the prompt shows."""
        question = self.messages([Message("user", probes.QUESTION)])
        prompt = self.try_render(question, [], prompt=True)
        for name in _THINKING_SWITCHES:
            switched = copy.copy(self)
            switched.variables = self.variables | {name: True}
            if switched.try_render(question, [], prompt=True) != prompt:
                return name
        return None

    @cached_property
    def writes_calls(self) -> bool:
        messages = self.messages(probes.tool_exchange().messages)
        return probes.CALL_NAME in self.try_render(messages, [probes.TOOL], prompt=True)

    @cached_property
    def _dialect(self) -> Dialect:
        """Found by trying, from the plainest on."""
        for flags in sorted(itertools.product((False, True), repeat=3), key=sum):
            dialect = Dialect(*flags)
            messages = self.messages(probes.tool_exchange().messages, dialect)
            text = self.try_render(messages, [probes.TOOL], prompt=True)
            writes_python_dict = str(probes.ARGUMENTS) in text
            if probes.CALL_NAME in text and not writes_python_dict:
                return dialect
        return Dialect()

    def messages(self, messages: list[Message], dialect: Dialect | None = None) -> Dicts:
        if dialect is None:
            has_calls = any(message.calls for message in messages)
            dialect = self._dialect if has_calls else Dialect()
        if dialect.short_ids:
            messages = Conversation(messages).with_nine_character_ids().messages
        written = [message.as_openai(dialect.text_arguments) for message in messages]
        for message in written:
            reasoning = message.get("reasoning_content")
            if reasoning and self._needs_thinking_part:
                message["content"] = _thinking_parts(reasoning, message["content"])
            elif dialect.null_content and not message["content"] and "tool_calls" in message:
                message["content"] = None
            elif self._needs_parts:
                message["content"] = _parts(message["content"])
            if reasoning:
                message |= dict.fromkeys(_REASONING_FIELDS, reasoning)
        return written


def _parts(text: str) -> Dicts:
    return [{"type": "text", "text": text}]


def _thinking_parts(reasoning: str, text: str) -> Dicts:
    return [{"type": "thinking", "thinking": reasoning}, *_parts(text)]


def _refusal(error: Exception) -> RecordError:
    cause = probes.without_markers(brief(error))
    return RecordError(f"the chat template refuses it ({cause}). {REMEDY}, or mend it")


_RESERVED = ("messages", "tools", "add_generation_prompt", "strftime_now")


def reserved_name_problem(kwargs: dict[str, Any]) -> str | None:
    for name in _RESERVED:
        if name in kwargs:
            return f"chat_template_kwargs can't set {name}, which is set for each turn. Remove it"
    return None


def names_in(sources: Iterable[str]) -> set[str]:
    """Every name that the templates could read."""
    return {name for source in sources for name in re.findall(r"\w+", source)}


def unread_warning(kwargs: dict[str, Any], readable: set[str]) -> str | None:
    unread = [str(name) for name in kwargs if name not in readable]
    if not unread:
        return None
    return (
        f"chat_template_kwargs sets {brief(', '.join(unread))}, which this model's chat format "
        "doesn't read. Check the spelling, or remove it."
    )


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
