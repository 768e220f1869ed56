"""Reads Anthropic's content blocks, and Amazon Bedrock's Converse form of them."""

from typing import Any

from finetune.data.dialects.content import (
    Content,
    parts_of,
    result_text,
    take_call,
    take_text,
    text_in,
)
from finetune.data.fields import CALL, PART, TOOL, Account
from finetune.data.values import Fields, fields_of, list_of, text_of
from finetune.tokenizer.conversation import Message, RecordError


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


def _converse_tool_use(value: Any, content: Content, account: Account) -> None:
    use = fields_of(value, "toolUse")
    content.calls.append(take_call(use, use.take("tooluseid"), account))
    account.close(use, CALL)


def _converse_tool_result(value: Any, content: Content, account: Account) -> None:
    result = fields_of(value, "toolResult")
    text = ""
    for block in parts_of(list_of(result.take("content"), "a toolResult's content"), content.what):
        if "json" in block:
            text += result_text(block.pop("json"), content.what, account)
        else:
            text += take_text(block, content.what)
        account.close(block, PART)
    call_id = text_of(result.take("tooluseid"), "a result's toolUseId")
    content.results.append(Message("tool", text, call_id=call_id))
    account.close(result, PART)


def _reasoning(value: Any, content: Content, account: Account) -> None:
    block = fields_of(value, "reasoningContent")
    if "reasoningtext" not in block:
        raise RecordError(f"{content.what} has reasoning that is not text. Remove it")
    thought = fields_of(block.pop("reasoningtext"), "reasoningText")
    content.reasoning += take_text(thought, content.what)
    account.close(thought, PART)
    account.close(block, PART)


def _tool_spec(tool: Fields, account: Account) -> list[Fields]:
    function = fields_of(tool.pop("toolspec"), "toolSpec")
    if isinstance(function.get("inputschema"), dict) and "json" in function["inputschema"]:
        schema = fields_of(function["inputschema"], "inputSchema")
        function["inputschema"] = schema.pop("json", {})
        account.close(schema, TOOL)
    return [function]


def take_tools(record: Fields, account: Account) -> list[Any]:
    """Gemini has a toolConfig too, which lists no tools."""
    value = record.get("toolconfig")
    if not isinstance(value, dict) or "tools" not in value:
        return []
    config = fields_of(record.pop("toolconfig"), "toolConfig")
    tools = list_of(config.take("tools"), "tools")
    account.close(config, TOOL)
    return tools


PART_FIELDS = {
    "tooluse": _converse_tool_use,
    "toolresult": _converse_tool_result,
    "reasoningcontent": _reasoning,
}
TOOLS = {"toolspec": _tool_spec}
