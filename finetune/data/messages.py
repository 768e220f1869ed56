"""Reads a record's list of messages."""

import json
from typing import Any

from finetune.data.tools import call_of, calls_in
from finetune.data.values import clean_name, fields_of, flag_of, list_of, one_of, text_of
from finetune.errors import brief
from finetune.tokenizer.conversation import Message, RecordError

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
    "function_call": "call",
    "tool_call": "call",
}


def messages_of(turns: Any, columns: dict[str, str]) -> list[Message]:
    messages: list[Message] = []
    for number, raw in enumerate(list_of(turns, "the list of messages"), 1):
        message = _message(raw, f"message {number}", columns)
        if message.role == "call":  # ShareGPT gives a turn's calls rows of their own
            if messages and messages[-1].role == "assistant":
                messages[-1].calls += message.calls
                continue
            message.role = "assistant"
        messages.append(message)
    return messages


def _message(raw: Any, what: str, columns: dict[str, str]) -> Message:
    fields = fields_of(raw, what)
    role = _role(fields, what, columns)
    content = _content(fields, columns)
    if role == "tool":
        return _tool_result(fields, content, what)
    if role in ("system", "user"):
        return Message(role, text_of(content, what))
    trained = flag_of(fields.get("weight", 1), f"{what}'s weight")
    if role == "call":
        return Message("call", calls=calls_in(content), trained=trained)
    return _answer(fields, content, what, trained)


def _role(fields: dict[str, Any], what: str, columns: dict[str, str]) -> str:
    written = None
    if "role" in columns:
        written = fields.get(clean_name(columns["role"]))
    if not written:
        written = one_of(fields, "role", "from")
    if isinstance(written, str) and (role := _ROLES.get(clean_name(written))):
        return role
    found = f"the role {brief(written, 40)}" if written else "no role"
    raise RecordError(f"{what} has {found}. Use system, user, assistant or tool")


def _content(fields: dict[str, Any], columns: dict[str, str]) -> Any:
    if "content" in columns:
        name = clean_name(columns["content"])
        if name in fields:
            return fields[name]
    return one_of(fields, "content", "text", "value")


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and "text" in value


def _is_structured(content: Any) -> bool:
    if isinstance(content, list):
        return not content or not all(map(_is_text_part, content))
    return isinstance(content, dict)


def _tool_result(fields: dict[str, Any], content: Any, what: str) -> Message:
    if _is_structured(content):
        text = json.dumps(content, ensure_ascii=False)
    else:
        text = text_of(content, what)
    call_id = text_of(fields.get("tool_call_id"), f"{what}'s tool_call_id")
    name = text_of(fields.get("name"), f"{what}'s name")
    return Message("tool", text, call_id=call_id, name=name)


def _answer(fields: dict[str, Any], content: Any, what: str, trained: bool) -> Message:
    reasoning_field = one_of(fields, "reasoning_content", "reasoning", "thinking")
    reasoning = text_of(reasoning_field, f"{what}'s reasoning")
    if isinstance(content, list):
        spoken_parts = []
        for part in content:
            if isinstance(part, dict) and part.get("type") in ("thinking", "reasoning"):
                reasoning += text_of(part.get(part["type"]) or part.get("text"), what)
            else:
                spoken_parts.append(part)
        content = spoken_parts
    written_calls = list_of(one_of(fields, "tool_calls", "function_call"), f"{what}'s calls")
    calls = [call_of(call) for call in written_calls]
    return Message(
        "assistant", text_of(content, what), calls=calls, reasoning=reasoning, trained=trained
    )
