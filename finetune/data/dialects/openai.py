"""Reads OpenAI's Responses API, and gpt-oss's Harmony messages."""

from typing import Any

from finetune.data.dialects.content import text_in
from finetune.data.fields import ReadState
from finetune.data.values import Fields, clean_name, list_of

_RESPONSES_ROLES = {
    "function_call": "call",
    "function_call_output": "tool",
    "reasoning": "assistant",
}
_RESPONSES_FIELDS = ("call_id", "summary", "encrypted_content")  # no content part has these

_HARMONY_CHANNELS = ("analysis", "commentary", "final")
_HARMONY_NAMESPACE = "functions."


def responses_role(item: dict[str, Any]) -> str | None:
    """Returns the role of an item that states none because it is not a message, or else None."""
    if item.get("role") or all(item.get(name) is None for name in _RESPONSES_FIELDS):
        return None
    return _RESPONSES_ROLES.get(str(item.get("type")))


def normalize_responses_request(record: Fields) -> None:
    """Renames `instructions` to `system`, if the record has a list of items."""
    has_items = any(isinstance(record.get(name), list) for name in ("input", "output"))
    if has_items and "instructions" in record and "system" not in record:
        record["system"] = record.pop("instructions")


def _responses_reasoning(item: Fields, state: ReadState) -> str:
    """Takes a reasoning item's text where it has one, and otherwise its summary."""
    item.pop("encrypted_content", None)  # Only OpenAI's servers can read it.
    summary = item.take("summary")
    parts = item.take("content") or summary
    listed = [parts] if isinstance(parts, str) else list_of(parts, "a reasoning item's text")
    return "\n\n".join(text_in([part], "a reasoning item", state, False) for part in listed)


def normalize_responses_item(item: Fields, state: ReadState) -> bool:
    """Rewrites an item in place as a standard message. Returns False if it has no content."""
    role = responses_role(item)
    if role is None and item.get("type") != "message":
        return True
    for name in ("type", "id", "status"):
        item.pop(name, None)
    if role == "call":
        names = [name for name in ("name", "arguments", "call_id") if name in item]
        item.update(role="function_call", content={name: item.pop(name) for name in names})
    elif role == "tool":
        item.update(role="tool", content=item.pop("output", ""))
    elif role == "assistant":
        if not (reasoning := _responses_reasoning(item, state)):
            return False
        item.update(role="assistant", reasoning=reasoning)
    return True


def take_harmony_channel(
    fields: Fields, role: str, value: Any, what: str, state: ReadState
) -> tuple[str, Any]:
    """Takes a message's channel, and returns its role and its content in the standard form."""
    channel = clean_name(str(fields.get("channel")))
    if channel not in _HARMONY_CHANNELS:
        return role, value
    del fields["channel"]
    recipient = str(fields.take("recipient", "to") or "all")
    if role == "tool" and isinstance(fields.get("name"), str):
        fields["name"] = fields["name"].removeprefix(_HARMONY_NAMESPACE)
    if role != "assistant":
        return role, value
    if recipient not in ("all", "user"):
        fields.pop("content_type", None)
        arguments = value if isinstance(value, dict) else text_in(value, what, state, False)
        return "call", {"name": recipient.removeprefix(_HARMONY_NAMESPACE), "arguments": arguments}
    if channel == "analysis":
        return role, [{"type": "thinking", "thinking": value}]
    return role, value
