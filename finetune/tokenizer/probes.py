"""Made-up conversations, which show what a chat template does with real ones."""

import re
from typing import Any, NamedTuple

from finetune.tokenizer.conversation import Call, Conversation, Message

MARKER = re.compile(r"probe_(?:\d+_)*(?:text|why|call|tool|in|out)")
QUESTION = "probe_in"
REASONING = "probe_why"
ANSWER = "probe_out"
TOOL_NAME = "probe_tool"
CALL_NAME = "probe_call"
ARGUMENTS = {"x": "x"}
_SCHEMA = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
FUNCTION: dict[str, Any] = {"name": TOOL_NAME, "description": "x", "parameters": _SCHEMA}
TOOL: dict[str, Any] = {"type": "function", "function": FUNCTION}

ASKED = Message("user", QUESTION)
ANSWERED = Message("assistant", ANSWER)
REASONED = Message("assistant", ANSWER, reasoning=REASONING)
CALL = Call(CALL_NAME, ARGUMENTS, id="call_with_a_long_id")
TOOL_EXCHANGE = [
    Message("user", "x"),
    Message("assistant", calls=[CALL]),
    Message("tool", "x", call_id=CALL.id, name=CALL.name),
]


class MessageShape(NamedTuple):
    """A message without its words."""

    role: str
    has_content: bool
    calls: int
    has_reasoning: bool
    trained: bool


Shape = tuple[MessageShape, ...]


def shape_of(conversation: Conversation) -> Shape:
    return tuple(
        MessageShape(
            role=message.role,
            has_content=bool(message.content),
            calls=len(message.calls),
            has_reasoning=bool(message.reasoning),
            trained=message.trained,
        )
        for message in conversation.messages
    )


def placeholders(shape: Shape) -> list[Message]:
    """Returns messages of this shape, with a distinct marker in every field."""
    messages = []
    waiting: list[Call] = []
    for index, entry in enumerate(shape):
        message = Message(entry.role, trained=entry.trained)
        if entry.has_content:
            message.content = f"probe_{index}_text"
        if entry.has_reasoning:
            message.reasoning = f"probe_{index}_why"
        for number in range(entry.calls):
            call = Call(f"probe_{index}_{number}_call", ARGUMENTS, id=f"{index:05}{number:04}")
            message.calls.append(call)
            waiting.append(call)
        if entry.role == "tool" and waiting:
            answered = waiting.pop(0)
            message.call_id = answered.id
            message.name = answered.name
        messages.append(message)
    return messages


def markers(placeholder: Message, number: int) -> dict[str, str]:
    """Returns each marker that must be rendered, with a name for its place in the record."""
    if placeholder.role == "system":
        places = {placeholder.content: "the system prompt"}
    else:
        places = {placeholder.content: f"the text of message {number} ({placeholder.role})"}
    for call in placeholder.calls:
        places[call.name] = f"a call in message {number}"
    return places


def missing(places: dict[str, str], text: str) -> list[str]:
    found = set(MARKER.findall(text))
    return [place for marker, place in places.items() if marker and marker not in found]
