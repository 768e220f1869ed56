"""Hermes's data, which writes calls and results as tags in the text."""

from dataclasses import replace

from finetune.data.account import Account
from finetune.data.calls import calls_in
from finetune.tokenizer.conversation import Message

_CALL = "<tool_call>"


def _tagged(text: str, tag: str) -> list[str]:
    """What each tag holds. Nothing, unless the text is only such tags."""
    *pieces, after = text.split(f"</{tag}>")
    held = []
    for piece in pieces:
        before, opening, inner = piece.partition(f"<{tag}>")
        if before.strip() or not opening:
            return []
        held.append(inner.strip())
    return [] if after.strip() else held


def _is_result(message: Message) -> bool:
    if message.role == "user":
        return bool(_tagged(message.content, "tool_response"))
    return message.role == "tool"


def _makes_calls(message: Message, following: Message | None, has_tools: bool) -> bool:
    """Without tools or a tool's turn, the tags are only text, which the model is to write."""
    if message.role != "assistant" or message.calls or _CALL not in message.content:
        return False
    if following is None:
        return has_tools
    return following.role == "tool" or (has_tools and _is_result(following))


def _read_calls(message: Message, account: Account) -> None:
    typed = replace(message, calls=[])
    said, opening, rest = message.content.partition(_CALL)
    for text in _tagged(opening + rest, "tool_call"):
        message.calls += calls_in(text, account)
    if message.calls:
        message.content = said.strip()
        message.typed = typed


def with_tags_read(messages: list[Message], has_tools: bool, account: Account) -> list[Message]:
    read = []
    follows_calls = False
    for index, message in enumerate(messages):
        if follows_calls and _is_result(message):
            for text in _tagged(message.content, "tool_response") or [message.content]:
                read.append(replace(message, role="tool", content=text, typed=message))
            continue
        following = messages[index + 1] if index + 1 < len(messages) else None
        follows_calls = False
        if _makes_calls(message, following, has_tools):
            _read_calls(message, account)
            follows_calls = bool(message.calls)
        read.append(message)
    return read
