"""Renders a Hugging Face chat template, with messages and variables in the form that it reads."""

import copy
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from datetime import date, datetime, time
from functools import cached_property
from typing import Any, NamedTuple

from finetune.errors import UserError, brief
from finetune.tokenizer import probes
from finetune.tokenizer.conversation import CHANNELS, CLOSE, Conversation, Message, RecordError

REMEDY = "Set chat_template to a template that supports it"
_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_RESERVED = ("messages", "tools", "add_generation_prompt", "strftime_now")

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
    """Returns a tokenizer's one or more templates by name, such as "default" and "tool_use"."""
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
                f"The chat template of {origin} is broken ({brief(error)}). Fix it."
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
        """Renders without a generation prompt, and notes what {% generation %} marks."""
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
        """Renders made-up messages. A refusal would mean nothing to the user, so it returns ""."""
        try:
            return self.render(messages, tools, prompt)
        except RecordError:
            return ""

    def probe(self, messages: list[Message], tools: Dicts, prompt: bool = False) -> str:
        """Converts and renders made-up messages. Returns "" if the template refuses them."""
        return self.try_render(self.messages(messages), tools, prompt)

    @cached_property
    def _needs_parts(self) -> bool:
        """Says whether it reads content only as a list of parts, as some vision models' do."""
        as_text = {"role": "user", "content": probes.QUESTION}
        as_parts = {"role": "user", "content": _parts(probes.QUESTION)}
        if probes.QUESTION in self.try_render([as_text], [], prompt=True):
            return False
        return probes.QUESTION in self.try_render([as_parts], [], prompt=True)

    @cached_property
    def _needs_thinking_part(self) -> bool:
        """Says whether it reads reasoning from a content part, as Mistral's do, and not a field."""
        question, answer = self.messages([probes.ASKED, probes.ANSWERED])
        as_field = answer | dict.fromkeys(_REASONING_FIELDS, probes.REASONING)
        if probes.REASONING in self.try_render([question, as_field], [], prompt=False):
            return False
        as_part = answer | {"content": _thinking_parts(probes.REASONING, probes.ANSWER)}
        text = self.try_render([question, as_part], [], prompt=False)
        writes_the_list = any(f"{quote}{probes.REASONING}{quote}" in text for quote in "'\"")
        return probes.REASONING in text and probes.ANSWER in text and not writes_the_list

    @cached_property
    def channel(self) -> tuple[str, str] | None:
        """The text before and after the model's reasoning, if the template knows those tags."""
        return next((tags for tags in CHANNELS if tags[1].strip() in self.source), None)

    @cached_property
    def has_other_reasoning_tags(self) -> bool:
        """Says whether the model thinks between other tags than <think> and </think>."""
        if CLOSE in self.source:
            return False
        text = self.probe([probes.ASKED, probes.REASONED], [])
        return bool(self.channel) or probes.REASONING in text

    @cached_property
    def switch_that_is_off(self) -> str | None:
        """The variable that would turn thinking on, as a change in the prompt shows."""
        question = self.messages([probes.ASKED])
        prompt = self.try_render(question, [], prompt=True)
        for name in _THINKING_SWITCHES:
            switched = copy.copy(self)
            switched.variables = self.variables | {name: True}
            if switched.try_render(question, [], prompt=True) != prompt:
                return name
        return None

    @cached_property
    def writes_calls(self) -> bool:
        return probes.CALL_NAME in self.probe(probes.TOOL_EXCHANGE, [probes.TOOL], prompt=True)

    @cached_property
    def _dialect(self) -> Dialect:
        """The plainest dialect in which the template writes a made-up tool call correctly."""
        for flags in sorted(itertools.product((False, True), repeat=3), key=sum):
            dialect = Dialect(*flags)
            messages = self.messages(probes.TOOL_EXCHANGE, dialect)
            text = self.try_render(messages, [probes.TOOL], prompt=True)
            writes_python_dict = str(probes.ARGUMENTS) in text
            if probes.CALL_NAME in text and not writes_python_dict:
                return dialect
        return Dialect()

    def messages(self, messages: list[Message], dialect: Dialect | None = None) -> Dicts:
        """Converts messages to the dicts that this template reads."""
        if dialect is None:
            has_calls = any(message.calls for message in messages)
            dialect = self._dialect if has_calls else Dialect()
        if dialect.short_ids:
            messages = Conversation(messages).with_nine_character_ids().messages
        written = [message.as_openai(dialect.text_arguments) for message in messages]
        for original, message in zip(messages, written, strict=True):
            reasoning = message.get("reasoning_content")
            if original.images:
                message["content"] = original.parts([{"type": "image"}] * len(original.images))
            elif reasoning and self._needs_thinking_part:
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
    cause = probes.MARKER.sub("...", brief(error))  # it may quote a made-up message
    return RecordError(f"the chat template refuses it ({cause}). {REMEDY}, or fix it")


def reserved_name_problem(kwargs: dict[str, Any]) -> str | None:
    for name in _RESERVED:
        if name in kwargs:
            return f"chat_template_kwargs can't set {name}, which is set for each turn. Remove it"
    return None


def names_in(sources: Iterable[str]) -> set[str]:
    """Returns every name that the templates could read."""
    return {name for source in sources for name in re.findall(r"\w+", source)}


def exchange_text(template: Template) -> str:
    """Returns a question and an answer as the template writes them, or "" if it can't."""
    return template.probe([probes.ASKED, probes.ANSWERED], [])


def find_turn_end(
    template: Template, encode: Callable[[str], list[int]], markers: Collection[int], eos: int
) -> int | None:
    """Returns the token that ends a turn: the last of the `markers` that follow an answer.

    Those that end the whole text, or open the next turn, don't count.
    """

    def after_answer(*later: Message, prompt: bool) -> str:
        text = template.probe([probes.ASKED, probes.ANSWERED, *later], [], prompt)
        return text.partition(probes.ANSWER)[2]

    ending = after_answer(prompt=False)
    tokens = encode(ending)
    position = next((index for index, token in enumerate(tokens) if token in markers), None)
    if position is None:
        return None
    if ending == after_answer(prompt=True):
        return tokens[position]  # what follows may be a generation prompt that is always written
    before_question = encode(after_answer(probes.ASKED, prompt=True))
    while tokens[position] != eos and position + 1 < len(tokens):
        closes_every_turn = tokens[: position + 2] == before_question[: position + 2]
        if tokens[position + 1] not in markers or not closes_every_turn:
            break
        position += 1
    return tokens[position]
