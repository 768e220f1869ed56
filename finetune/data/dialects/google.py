"""Reads Gemini's form, as its REST API and its Python library spell it, and Gemma 4's own form."""

from typing import Any

from finetune.data.dialects.content import Content, call_of, result_text, text_in
from finetune.data.fields import MESSAGE, PART, SYSTEM, Account
from finetune.data.values import Fields, fields_of, list_of, text_of
from finetune.tokenizer.conversation import Message

_DECLARATIONS = ("functiondeclarations", "function_declarations")
_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def _call(value: Any, content: Content, account: Account) -> None:
    content.calls.append(call_of(value, account))


def result_of(value: Any, what: str, account: Account) -> Message:
    response = fields_of(value, f"a result in {what}")
    text = result_text(response.pop("response", None), what, account)
    name = text_of(response.take("name"), "a result's name")
    call_id = text_of(response.take("id"), "a result's id")
    account.close(response, PART)
    return Message("tool", text, call_id=call_id, name=name)


def _response(value: Any, content: Content, account: Account) -> None:
    content.results.append(result_of(value, content.what, account))


def _as_json_schema(schema: Any) -> Any:
    """Gemini writes the types in capitals."""
    if isinstance(schema, list):
        return [_as_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {name: _as_json_schema(item) for name, item in schema.items()}
    if converted.get("type") in _TYPES:
        converted["type"] = converted["type"].lower()
    return converted


def _declarations(tool: Fields, account: Account) -> list[Fields]:
    declared = list_of(tool.take(*_DECLARATIONS), "functionDeclarations")
    return [fields_of(_as_json_schema(function), "a tool's function") for function in declared]


def system_text(value: Any, account: Account) -> str:
    """A system instruction is written as a turn."""
    turn = fields_of(value, "the system prompt")
    turn.pop("role", None)
    text = text_in(turn.take("parts", "content", "text"), "the system prompt", account)
    account.close(turn, SYSTEM)
    return text


PART_FIELDS = {
    "functioncall": _call,
    "function_call": _call,
    "functionresponse": _response,
    "function_response": _response,
}
TOOLS = dict.fromkeys(_DECLARATIONS, _declarations)


def take_results(fields: Fields, what: str, account: Account) -> list[Message]:
    """Each of `tool_responses` has a name and a response, as in Gemini's form."""
    if account.ignores(MESSAGE, "tool_responses"):
        return []
    written = list_of(fields.take("tool_responses"), f"{what}'s tool_responses")
    return [result_of(value, what, account) for value in written]


def around_results(message: Message, results: list[Message]) -> list[Message]:
    """The message's text follows the results, and its reasoning leads to whatever comes first."""
    if not message.calls:
        return [*results, message] if message.content or message.reasoning else results
    calls = Message("assistant", "", message.calls, reasoning=message.reasoning)
    calls.trained = message.trained
    answer = Message("assistant", message.content, trained=message.trained)
    return [calls, *results, answer] if answer.content else [calls, *results]
