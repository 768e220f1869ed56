"""Reads Anthropic's content blocks, and Amazon Bedrock's Converse form of them."""

from typing import Any

from finetune.data.dialects.content import (
    TurnContent,
    parts_of,
    result_text,
    take_call,
    take_text,
    text_in,
)
from finetune.data.fields import CALL, PART, TOOL, ReadState
from finetune.data.values import Fields, fields_of, list_of, text_of
from finetune.tokenizer.conversation import Message, RecordError


def _anthropic_thinking(part: Fields, content: TurnContent, state: ReadState) -> None:
    reasoning = part.take("thinking", "reasoning", "value") or part.take("text")
    content.reasoning += text_in(reasoning, content.what, state, is_context=False)


def _anthropic_tool_use(part: Fields, content: TurnContent, state: ReadState) -> None:
    content.calls.append(take_call(part, part.take("id"), state))


def _anthropic_tool_result(part: Fields, content: TurnContent, state: ReadState) -> None:
    text = result_text(part.take("content"), content.what, state)
    call_id = text_of(part.take("tool_use_id"), "a result's tool_use_id")
    content.results.append(Message("tool", text, call_id=call_id))


def _bedrock_tool_use(value: Any, content: TurnContent, state: ReadState) -> None:
    use = fields_of(value, "toolUse")
    content.calls.append(take_call(use, use.take("tooluseid"), state))
    state.check_unused(use, CALL)


def _bedrock_tool_result(value: Any, content: TurnContent, state: ReadState) -> None:
    result = fields_of(value, "toolResult")
    text = ""
    for block in parts_of(list_of(result.take("content"), "a toolResult's content"), content.what):
        if "json" in block:
            text += result_text(block.pop("json"), content.what, state)
        else:
            text += take_text(block, content.what)
        state.check_unused(block, PART)
    call_id = text_of(result.take("tooluseid"), "a result's toolUseId")
    content.results.append(Message("tool", text, call_id=call_id))
    state.check_unused(result, PART)


def _bedrock_reasoning(value: Any, content: TurnContent, state: ReadState) -> None:
    block = fields_of(value, "reasoningContent")
    if "reasoningtext" not in block:
        raise RecordError(f"{content.what} has reasoning that is not text. Remove it")
    reasoning = fields_of(block.pop("reasoningtext"), "reasoningText")
    content.reasoning += take_text(reasoning, content.what)
    state.check_unused(reasoning, PART)
    state.check_unused(block, PART)


def _bedrock_tool_spec(tool: Fields, state: ReadState) -> list[Fields]:
    function = fields_of(tool.pop("toolspec"), "toolSpec")
    if isinstance(function.get("inputschema"), dict) and "json" in function["inputschema"]:
        schema = fields_of(function["inputschema"], "inputSchema")
        function["inputschema"] = schema.pop("json", {})
        state.check_unused(schema, TOOL)
    return [function]


def take_bedrock_tools(record: Fields, state: ReadState) -> list[Any]:
    """Takes the tools from Bedrock's toolConfig. Gemini's lists none, and is left alone."""
    value = record.get("toolconfig")
    if not isinstance(value, dict) or "tools" not in value:
        return []
    config = fields_of(record.pop("toolconfig"), "toolConfig")
    tools = list_of(config.take("tools"), "tools")
    state.check_unused(config, TOOL)
    return tools


# The readers of a part, by its type or by the field that it has, and of a tool, by its field.
PART_TYPES = {
    "thinking": _anthropic_thinking,
    "reasoning": _anthropic_thinking,
    "tool_use": _anthropic_tool_use,
    "tool_result": _anthropic_tool_result,
}
BEDROCK_PART_FIELDS = {
    "tooluse": _bedrock_tool_use,
    "toolresult": _bedrock_tool_result,
    "reasoningcontent": _bedrock_reasoning,
}
BEDROCK_TOOLS = {"toolspec": _bedrock_tool_spec}
