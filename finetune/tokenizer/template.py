"""Renders a Hugging Face chat template, and checks that it drops nothing."""

import itertools
from datetime import date, datetime, time
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from finetune.errors import UserError, brief
from finetune.tokenizer import probes
from finetune.tokenizer.conversation import Conversation, RecordError, SetupError

_REMEDY = "Set chat_template to a template that supports it"
_PLACEHOLDER = "\ue000"  # a private-use character, which no template writes
_HEADER_END = 6  # characters by which an answer's header is recognised


class Dialect(NamedTuple):
    """How a template needs tool calls written."""

    short_ids: bool = False
    text_arguments: bool = False
    null_content: bool = False


class _Verdict(NamedTuple):
    dropped: str | None
    keeps_reasoning: bool


class Template:
    def __init__(
        self, source: str, special_tokens: dict[str, Any], today: date, origin: str
    ) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self.compiled = _compile_jinja_template(source)  # sandboxed
        except Exception as error:
            raise UserError(
                f"The chat template of {origin} is broken ({brief(error)}). Mend it."
            ) from error
        self.variables = {
            **special_tokens,
            "strftime_now": datetime.combine(today, time()).strftime,
        }
        self.check_shape = lru_cache(4096)(self._check_shape)

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], prompt: bool
    ) -> str:
        try:
            return self.compiled.render(
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=prompt,
                **self.variables,
            )
        except Exception as error:
            raise RecordError(
                f"the chat template refuses it ({brief(error)}). {_REMEDY}, or mend it"
            ) from error

    @cached_property
    def _dialect(self) -> Dialect:
        """Found by trying, from the plainest on."""
        for flags in sorted(itertools.product((False, True), repeat=3), key=sum):
            dialect = Dialect(*flags)
            messages = self.messages(probes.tool_exchange(), dialect)
            try:
                text = self.render(messages, [probes.TOOL], prompt=True)
            except RecordError:
                continue
            writes_python_dict = str(probes.ARGUMENTS) in text
            if probes.CALL_NAME in text and not writes_python_dict:
                return dialect
        return Dialect()

    def messages(
        self, conversation: Conversation, dialect: Dialect | None = None
    ) -> list[dict[str, Any]]:
        if dialect is None:
            has_calls = any(message.calls for message in conversation.messages)
            dialect = self._dialect if has_calls else Dialect()
        if dialect.short_ids:
            conversation = conversation.with_nine_character_ids()
        messages = [message.as_openai(dialect.text_arguments) for message in conversation.messages]
        for message in messages:
            if dialect.null_content and not message["content"] and "tool_calls" in message:
                message["content"] = None
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
                message["reasoning"] = message["reasoning_content"]
        return messages

    def turn(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], index: int
    ) -> tuple[str, str]:
        """The inference context of a turn, and the text that the template writes for the turn."""
        context = self.render(messages[:index], tools, prompt=True)
        whole = self.render(messages[: index + 1], tools, prompt=False)
        if whole.startswith(context):
            return context, whole[len(context) :]

        # The template lays earlier turns out differently once this one follows. Find where this
        # one starts, by comparing it with a turn that says something else.
        placeholder = {"role": "assistant", "content": _PLACEHOLDER}
        marked = self.render([*messages[:index], placeholder], tools, prompt=False)
        before_placeholder, _, _ = marked.partition(_PLACEHOLDER)
        header = commonprefix([before_placeholder, whole]).rstrip()
        stripped_context = context.rstrip()
        gap = context[len(stripped_context) :]
        ends_alike = header[-_HEADER_END:] == stripped_context[-_HEADER_END:]
        if not ends_alike or not whole.startswith(gap, len(header)):
            raise RecordError(
                f"the chat template starts an answer with {context[-40:]!r} at inference, "
                f"and does not write message {index + 1} that way. {_REMEDY}"
            )
        return context, whole[len(header) + len(gap) :]

    def check(self, conversation: Conversation) -> bool:
        """Raises if the template would drop anything. Returns whether it keeps the reasoning."""
        verdict = self.check_shape(probes.shape_of(conversation), bool(conversation.tools))
        if verdict.dropped:
            raise SetupError(f"the chat template would drop {verdict.dropped}. {_REMEDY}")
        return verdict.keeps_reasoning

    def _check_shape(self, shape: probes.Shape, has_tools: bool) -> _Verdict:
        """Renders a conversation of this shape with a marker in every place, and looks for them."""
        stand_ins = probes.stand_ins(shape)
        markers = [probes.markers(message, number) for number, message in enumerate(stand_ins, 1)]
        messages = self.messages(Conversation(stand_ins))
        tools = [probes.TOOL] if has_tools else []
        keeps_reasoning = True
        for index, message in enumerate(stand_ins):
            if not message.trained:
                continue
            context, answer = self.turn(messages, tools, index)
            if has_tools and probes.TOOL_NAME not in context:
                return _Verdict(dropped="the tools", keeps_reasoning=False)
            dropped = probes.missing(markers[index], answer)
            for earlier in markers[:index]:
                dropped += probes.missing(earlier, context)
            if dropped:
                return _Verdict(dropped=dropped[0], keeps_reasoning=False)
            if message.reasoning not in answer:
                keeps_reasoning = False
        return _Verdict(dropped=None, keeps_reasoning=keeps_reasoning)
