"""What every kind of record becomes."""

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from finetune.errors import brief


class RecordError(Exception):
    """One record can't be used. The reader adds the file and the line."""


class SetupError(RecordError):
    """The record shows that the run is set up wrongly, so skipping it would not help."""


@dataclass(slots=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""

    def as_openai(self, text_arguments: bool) -> dict[str, Any]:
        arguments = (
            json.dumps(self.arguments, ensure_ascii=False) if text_arguments else self.arguments
        )
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": arguments},
        }


@dataclass(slots=True)
class Message:
    role: str
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    reasoning: str = ""
    trained: bool = False

    def as_openai(self, text_arguments: bool = False) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.calls:
            message["tool_calls"] = [call.as_openai(text_arguments) for call in self.calls]
        if self.role == "tool":
            message |= {"tool_call_id": self.call_id, "name": self.name}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        return message


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_pair: bool = False
    trimmed: bool = False

    def with_nine_character_ids(self) -> "Conversation":
        def short(call_id: str) -> str:
            fits = not call_id or re.fullmatch("[a-zA-Z0-9]{9}", call_id)
            return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

        if not any(message.calls for message in self.messages):
            return self
        messages = [
            replace(
                m,
                call_id=short(m.call_id),
                calls=[replace(call, id=short(call.id)) for call in m.calls],
            )
            for m in self.messages
        ]
        return replace(self, messages=messages)


def _link_results(messages: list[Message]) -> None:
    """Gives every call an id, and every result the id and the name of its call."""
    waiting: list[Call] = []
    for number, message in enumerate(messages, 1):
        if message.role == "tool":
            named = (
                c
                for c in waiting
                if (c.id == message.call_id if message.call_id else c.name == message.name)
            )
            call = next(named, None) or next(
                (c for c in waiting if not (message.call_id and c.id)), None
            )
            if call is None:
                which = f" with id {brief(message.call_id, 40)}" if message.call_id else ""
                raise RecordError(
                    f"message {number} is a tool result, but no call{which} is waiting for one"
                )
            waiting = [other for other in waiting if other is not call]
            message.call_id = call.id = call.id or message.call_id or _new_id(number, call)
            message.name = call.name
        elif waiting:
            raise RecordError(
                f"message {number} comes before the result of the call to {brief(waiting[0].name, 60)}"
            )
        else:
            waiting = list(message.calls)
    for index, call in enumerate(waiting):
        call.id = call.id or _new_id(-index, call)


def _new_id(number: int, call: Call) -> str:
    return hashlib.sha256(f"{number} {call.name} {call.arguments}".encode()).hexdigest()[:9]


def checked(
    messages: list[Message], tools: list[dict[str, Any]], is_pair: bool = False
) -> Conversation:
    answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if not answers:
        raise RecordError("there is no assistant message to train on")
    kept = messages[: answers[-1] + 1]
    for number, message in enumerate(kept, 1):
        if message.role in ("user", "assistant") and not (message.content.strip() or message.calls):
            raise RecordError(f"message {number} ({message.role}) is empty")
    _link_results(kept)
    if kept[0].role == "assistant":
        raise RecordError("the assistant speaks first. Put a system or user message before it")
    return Conversation(kept, tools, is_pair, trimmed=len(kept) < len(messages))
