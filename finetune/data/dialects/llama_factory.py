"""LLaMA-Factory's content parts, which have a `type` and a `value`."""

from finetune.data.account import Account
from finetune.data.calls import calls_in
from finetune.data.content import Content
from finetune.data.values import Fields, list_of
from finetune.tokenizer.conversation import RecordError


def _tool_call(part: Fields, content: Content, account: Account) -> None:
    if not part.has("value"):
        raise RecordError(f"{content.what} has a tool_call part without a value")
    content.calls += calls_in(part.take("value"), account)


def _tools(part: Fields, content: Content, account: Account) -> None:
    content.tools += list_of(part.take("value"), "tools")


PART_TYPES = {"tool_call": _tool_call, "tools": _tools}
