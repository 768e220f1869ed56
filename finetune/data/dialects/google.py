"""Reads Gemini's form, as its REST API and its Python library write it, and Gemma 4's form."""

from typing import Any

from finetune.data.dialects.content import TurnContent, call_of, result_text, text_in
from finetune.data.fields import MESSAGE, PART, SYSTEM, ReadState
from finetune.data.values import Fields, fields_of, list_of, text_of
from finetune.tokenizer.conversation import Message

_DECLARATIONS = ("functiondeclarations", "function_declarations")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def _gemini_call(value: Any, content: TurnContent, state: ReadState) -> None:
    content.calls.append(call_of(value, state))


def _gemini_result(value: Any, what: str, state: ReadState) -> Message:
    response = fields_of(value, f"a result in {what}")
    text = result_text(response.pop("response", None), what, state)
    name = text_of(response.take("name"), "a result's name")
    call_id = text_of(response.take("id"), "a result's id")
    state.check_unused(response, PART)
    return Message("tool", text, call_id=call_id, name=name)


def _gemini_response(value: Any, content: TurnContent, state: ReadState) -> None:
    content.results.append(_gemini_result(value, content.what, state))


def _from_gemini_schema(schema: Any) -> Any:
    """Returns JSON Schema for Gemini's schema, which writes the types in capitals."""
    if isinstance(schema, list):
        return [_from_gemini_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {name: _from_gemini_schema(item) for name, item in schema.items()}
    if converted.get("type") in _GEMINI_TYPES:
        converted["type"] = converted["type"].lower()
    return converted


def _gemini_declarations(tool: Fields, state: ReadState) -> list[Fields]:
    declared = list_of(tool.take(*_DECLARATIONS), "functionDeclarations")
    return [fields_of(_from_gemini_schema(function), "a tool's function") for function in declared]


def gemini_system_text(value: Any, state: ReadState) -> str:
    """Returns the text of a system instruction, which Gemini writes as a turn."""
    turn = fields_of(value, "the system prompt")
    turn.pop("role", None)
    text = text_in(turn.take("parts", "content", "text"), "the system prompt", state)
    state.check_unused(turn, SYSTEM)
    return text


def take_gemma_results(fields: Fields, what: str, state: ReadState) -> list[Message]:
    """Takes a turn's `tool_responses`, each with a name and a response as in Gemini's form."""
    if state.ignores(MESSAGE, "tool_responses"):
        return []
    written = list_of(fields.take("tool_responses"), f"{what}'s tool_responses")
    return [_gemini_result(value, what, state) for value in written]


def split_gemma_turn(message: Message, results: list[Message]) -> list[Message]:
    """Splits a turn into its calls, their results and its text. The reasoning leads the calls."""
    if not message.calls:
        return [*results, message] if message.content or message.reasoning else results
    calls = Message("assistant", "", message.calls, reasoning=message.reasoning)
    calls.trained = message.trained
    answer = Message("assistant", message.content, trained=message.trained)
    return [calls, *results, answer] if answer.content else [calls, *results]


GEMINI_PART_FIELDS = {
    "functioncall": _gemini_call,
    "function_call": _gemini_call,
    "functionresponse": _gemini_response,
    "function_response": _gemini_response,
}
GEMINI_TOOLS = dict.fromkeys(_DECLARATIONS, _gemini_declarations)
