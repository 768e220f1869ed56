"""Anthropic's content blocks, which have a `type`."""

from finetune.data.account import Account
from finetune.data.calls import take_call
from finetune.data.content import Content, result_text, text_in
from finetune.data.values import Fields, text_of
from finetune.tokenizer.conversation import Message


def _thinking(part: Fields, content: Content, account: Account) -> None:
    thought = part.take("thinking", "reasoning", "value") or part.take("text")
    content.reasoning += text_in(thought, content.what, account, is_context=False)


def _tool_use(part: Fields, content: Content, account: Account) -> None:
    content.calls.append(take_call(part, part.take("id"), account))


def _tool_result(part: Fields, content: Content, account: Account) -> None:
    text = result_text(part.take("content"), content.what, account)
    call_id = text_of(part.take("tool_use_id"), "a result's tool_use_id")
    content.results.append(Message("tool", text, call_id=call_id))


PART_TYPES = {
    "thinking": _thinking,
    "reasoning": _thinking,
    "tool_use": _tool_use,
    "tool_result": _tool_result,
}
