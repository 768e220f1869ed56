"""Renders a Hugging Face chat template, and checks that it drops nothing."""

import itertools
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, time
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from finetune.errors import UserError, brief
from finetune.tokenizer.conversation import Call, Conversation, Message, RecordError, SetupError

_REMEDY = "Set chat_template to a template that supports it"
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "x", "parameters": _PROBE_SCHEMA},
}
# A message without its words: role, has content, number of calls, has reasoning, is trained.
Shape = tuple[tuple[str, bool, int, bool, bool], ...]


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
    def _dialect(self) -> tuple[bool, ...]:
        """Whether calls need nine-character ids, arguments as text, and null for no content. Found by trying."""
        call = Call("probe_call", {"x": "x"}, "call_with_a_long_id")
        result = Message("tool", "x", call_id=call.id, name=call.name)
        probe = Conversation([Message("user", "x"), Message("assistant", calls=[call]), result])
        for dialect in sorted(itertools.product((False, True), repeat=3), key=sum):
            with suppress(RecordError):
                text = self.render(self.messages(probe, dialect), [_PROBE_TOOL], True)
                if (
                    call.name in text and "{'x': 'x'}" not in text
                ):  # not Python's spelling of the arguments
                    return dialect
        return False, False, False

    def messages(
        self, conversation: Conversation, dialect: tuple[bool, ...] | None = None
    ) -> list[dict[str, Any]]:
        has_calls = any(message.calls for message in conversation.messages)
        short_ids, text_arguments, null_content = dialect or (
            self._dialect if has_calls else (False,) * 3
        )
        conversation = conversation.with_nine_character_ids() if short_ids else conversation
        messages = [message.as_openai(text_arguments) for message in conversation.messages]
        for message in messages:
            if null_content and not message["content"] and "tool_calls" in message:
                message["content"] = None
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
        return messages

    def turn(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], index: int
    ) -> tuple[str, str]:
        """The inference context of a turn, and the text that the template writes for the turn."""
        context, whole = (
            self.render(messages[:index], tools, True),
            self.render(messages[: index + 1], tools, False),
        )
        if whole.startswith(context):
            return context, whole[len(context) :]
        # The template lays earlier turns out differently once this one follows. Find where this one starts.
        marked = self.render(
            [*messages[:index], {"role": "assistant", "content": "\ue000"}], tools, False
        )
        header = commonprefix([marked.partition("\ue000")[0], whole]).rstrip()
        gap = context[len(context.rstrip()) :]
        if header[-6:] != context.rstrip()[-6:] or not whole.startswith(gap, len(header)):
            raise RecordError(
                f"the chat template starts an answer with {context[-40:]!r} at inference, and does not write "
                f"message {index + 1} that way. {_REMEDY}"
            )
        return context, whole[len(header) + len(gap) :]

    def check(self, conversation: Conversation) -> bool:
        """Raises if the template would drop anything. Returns whether it keeps the trained reasoning."""
        shape = tuple(
            (m.role, bool(m.content), len(m.calls), bool(m.reasoning), m.trained)
            for m in conversation.messages
        )
        dropped, keeps_reasoning = self.check_shape(shape, bool(conversation.tools))
        if dropped:
            raise SetupError(f"the chat template would drop {dropped}. {_REMEDY}")
        return keeps_reasoning

    def _check_shape(self, shape: Shape, has_tools: bool) -> tuple[str | None, bool]:
        """Renders a conversation of this shape with a marker in every place, and looks for the markers."""
        stand_ins, waiting, markers = [], [], []
        for index, (role, has_content, calls, has_reasoning, _) in enumerate(shape):
            message = Message(
                role,
                f"probe_{index}_text" * has_content,
                reasoning=f"probe_{index}_why" * has_reasoning,
            )
            message.calls = [
                Call(f"probe_{index}_{n}_call", {"x": "x"}, f"{index:05}{n:04}")
                for n in range(calls)
            ]
            waiting += message.calls
            if role == "tool":
                message = replace(message, call_id=waiting[0].id, name=waiting.pop(0).name)
            what = (
                "the system prompt"
                if role == "system"
                else f"the text of message {index + 1} ({role})"
            )
            markers.append(
                {message.content: what}
                | {c.name: f"a call in message {index + 1}" for c in message.calls}
            )
            stand_ins.append(message)
        messages, keeps_reasoning = self.messages(Conversation(stand_ins)), True
        for index in (index for index, entry in enumerate(shape) if entry[-1]):
            context, answer = self.turn(messages, [_PROBE_TOOL] * has_tools, index)
            wanted = [(context, {"probe_tool" * has_tools: "the tools"}), (answer, markers[index])]
            for text, expected in wanted + [(context, earlier) for earlier in markers[:index]]:
                if lost := [what for marker, what in expected.items() if marker not in text]:
                    return lost[0], False
            keeps_reasoning &= stand_ins[index].reasoning in answer
        return None, keeps_reasoning
