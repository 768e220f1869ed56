"""Reads OpenAI's Responses API, and gpt-oss's Harmony messages."""

from typing import Any

from finetune.data.dialects.content import text_in
from finetune.data.fields import Account
from finetune.data.values import Fields, clean_name, list_of

_ROLES = {"function_call": "call", "function_call_output": "tool", "reasoning": "assistant"}
_MARKS = ("call_id", "summary", "encrypted_content")  # a part of a message's content has none


def role_of(item: dict[str, Any]) -> str | None:
    """The role of an item that is no message, and so states none."""
    if item.get("role") or all(item.get(name) is None for name in _MARKS):
        return None
    return _ROLES.get(str(item.get("type")))


def respell_request(record: Fields) -> None:
    """Beside a list of items, `instructions` is the system prompt."""
    has_items = any(isinstance(record.get(name), list) for name in ("input", "output"))
    if has_items and "instructions" in record and "system" not in record:
        record["system"] = record.pop("instructions")


def _thought(item: Fields, account: Account) -> str:
    """The reasoning itself where the item has it, and otherwise its summary."""
    item.pop("encrypted_content", None)  # which only OpenAI's servers can read
    summary = item.take("summary")
    parts = item.take("content") or summary
    listed = [parts] if isinstance(parts, str) else list_of(parts, "a reasoning item's text")
    return "\n\n".join(text_in([part], "a reasoning item", account, False) for part in listed)


def respell(item: Fields, account: Account) -> bool:
    """Makes a usual message of an item. Returns False for one that says nothing."""
    role = role_of(item)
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
        if not (thought := _thought(item, account)):
            return False
        item.update(role="assistant", reasoning=thought)
    return True


_CHANNELS = ("analysis", "commentary", "final")
_NAMESPACE = "functions."


def take_channel(
    fields: Fields, role: str, value: Any, what: str, account: Account
) -> tuple[str, Any]:
    """The role and the content that the message has in the usual spelling."""
    channel = clean_name(str(fields.get("channel")))
    if channel not in _CHANNELS:
        return role, value
    del fields["channel"]
    recipient = str(fields.take("recipient", "to") or "all")
    if role == "tool" and isinstance(fields.get("name"), str):
        fields["name"] = fields["name"].removeprefix(_NAMESPACE)
    if role != "assistant":
        return role, value
    if recipient not in ("all", "user"):
        fields.pop("content_type", None)
        arguments = value if isinstance(value, dict) else text_in(value, what, account, False)
        return "call", {"name": recipient.removeprefix(_NAMESPACE), "arguments": arguments}
    if channel == "analysis":
        return role, [{"type": "thinking", "thinking": value}]
    return role, value
