"""Reads a record's messages, with their parts, their loss-mask flags and their tools."""

import re
from typing import Any, NamedTuple

from finetune.data.dialects import anthropic, google, openai, sharegpt
from finetune.data.dialects.content import (
    Content,
    call_of,
    calls_in,
    drop_masks,
    parts_of,
    result_text,
    take_text,
    text_in,
    type_of,
)
from finetune.data.fields import FUNCTION, MASKS, MESSAGE, PART, RECORD, TOOL, Account, Unwanted
from finetune.data.values import (
    EMPTY,
    Fields,
    as_flag,
    clean_name,
    fields_of,
    list_of,
    parse_json,
    schema_is_filled_in,
    text_of,
    turns_are_filled_in,
    without_nulls,
)
from finetune.errors import brief
from finetune.tokenizer.conversation import Message, RecordError, ignoring

_SCHEMAS = ("input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")
_USUAL_FIELDS = ("name", "description", "parameters", "strict")
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "set": "array",
    "dict": "object",
}


def _openai_functions(tool: Fields, account: Account) -> list[Fields]:
    tool.pop("type", None)
    return [fields_of(tool.pop("function"), "a tool's function")]


# The field in which a dialect nests its functions, and what takes them out.
_WRAPPERS = {"function": _openai_functions, **anthropic.TOOLS, **google.TOOLS}


def _functions_in(value: Any, account: Account) -> list[Fields]:
    tool = fields_of(value, "a tool")
    for name, take_functions in _WRAPPERS.items():
        if name in tool:
            functions = take_functions(tool, account)
            account.close(tool, TOOL)
            return functions
    return [tool]


def _lists_parameters(value: Any) -> bool:
    """xLAM's tools map each parameter's name to its description, with no schema around them."""
    if not value or "properties" in value:
        return False
    return all(isinstance(item, dict) and "type" in item for item in value.values())


def _schema_of(parameters: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Templates look for JSON Schema's `properties`, and most write no parameter without them."""
    properties = {}
    required = []
    for name, written in parameters.items():
        spec = dict(written)
        words = re.findall(r"\w+", str(spec["type"]).lower())
        if spec.pop("required", "optional" not in words and "default" not in spec):
            required.append(name)
        kinds = [_JSON_TYPES.get(word, word) for word in words if word != "optional"]
        if isinstance(spec["type"], str) and kinds and kinds[0] in _JSON_TYPES.values():
            spec["type"] = kinds[0]
            if kinds[0] == "array" and kinds[1:] and kinds[1] in _JSON_TYPES.values():
                spec.setdefault("items", {"type": kinds[1]})
        properties[name] = spec
    return {"type": "object", "properties": properties, "required": required}


def _definition(fields: Fields, account: Account) -> dict[str, Any]:
    function = {}
    for key, item in fields.items():
        if key in _SCHEMAS:
            function["parameters"] = item
        elif key != "type":
            function[key] = item
    if not isinstance(function.get("name"), str):
        raise RecordError("a tool has no name")
    for key in function:
        if key not in _USUAL_FIELDS and not account.ignores(FUNCTION, key):
            account.unused.add(FUNCTION + fields.spelling(key))

    parameters = function.get("parameters", {})
    if isinstance(parameters, str):
        function["parameters"] = parse_json(parameters, "a tool's parameters")
    elif account.nulls_are_fill_ins or schema_is_filled_in(parameters):
        function = without_nulls(function)
    if not isinstance(function.get("parameters", {}), dict):
        raise RecordError(f"the parameters of {brief(function['name'], 60)} should be an object")
    if _lists_parameters(function.get("parameters")):
        function["parameters"] = _schema_of(function["parameters"])
    return {"type": "function", "function": function}


def tools_of(values: list[Any], account: Account) -> list[dict[str, Any]]:
    tools = []
    for value in values:
        for function in _functions_in(value, account):
            tools.append(_definition(function, account))
    return tools


_LABELS = ("label", "kto_tag")
# On a record, these may as well be a score or the name of a split.
_COMMON_WORDS = ("loss", "train", "training", "masked")


def take_mask(fields: Fields, scope: str, what: str, account: Account) -> bool | None:
    """Whether its flags say to train it. None if it has none."""
    verdicts = set()
    for name in [name for name in fields if name in MASKS]:
        if fields[name] in EMPTY or scope + name in account.ignored:
            continue
        flag = as_flag(fields[name])
        if flag is not None:
            verdicts.add(flag == MASKS[name])
            del fields[name]
        elif scope != RECORD or name not in _COMMON_WORDS:
            raise RecordError(
                f"{what}'s {name} should be 0 or 1. "
                f"To train without it, add {scope}{name} to data.ignore_fields"
            )
    has_label = scope == MESSAGE and isinstance(fields.get("label"), bool)
    if has_label and f"{MESSAGE}label" not in account.ignored:
        verdicts.add(fields.pop("label"))
    if not verdicts:
        return None
    return all(verdicts)


def leave_out_if_unwanted(fields: Fields, account: Account) -> None:
    """Keeps the records that a run of an earlier data version began with."""
    if not account.is_of_an_earlier_run:
        return
    for name in _LABELS:
        if name not in account.ignored and as_flag(fields.get(name)) is False:
            raise Unwanted(f"its {name} is false")


_BY_TYPE = anthropic.PART_TYPES | sharegpt.PART_TYPES
_BY_FIELD = anthropic.PART_FIELDS | google.PART_FIELDS
_RESULT_FIELDS = {"toolresult", "functionresponse", "function_response"}


def holds_results(value: Any) -> bool:
    """Whether a tool's turn holds parts that are results, and not a result that is a list."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = set(map(clean_name, value[0]))
    return value[0].get("type") == "tool_result" or not names.isdisjoint(_RESULT_FIELDS)


def _read_part(part: Fields, content: Content, account: Account) -> None:
    if read_typed := _BY_TYPE.get(type_of(part)):
        del part["type"]
        read_typed(part, content, account)
        return
    names = [name for name in part if name in _BY_FIELD]
    for name in names:
        _BY_FIELD[name](part.pop(name), content, account)
    if names and "text" not in part:
        return
    is_thought = isinstance(part.get("thought"), bool) and part.pop("thought")  # Gemini's mark
    if is_thought:
        content.reasoning += take_text(part, content.what)
    else:
        content.text += take_text(part, content.what)


def content_of(value: Any, what: str, is_context: bool, account: Account) -> Content:
    if not isinstance(value, list):
        return Content(what, text_of(value, what))
    content = Content(what)
    for part in parts_of(value, what):
        _read_part(part, content, account)
        if is_context:
            drop_masks(part)
        account.close(part, PART)
    return content


REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
TOOLS = ("tools", "available_tools", "functions", "tool_defs", "tool_definitions")
_CONTENTS = ("content", "text", "value")
_OTHER_CONTENTS = ("parts", "message")  # Gemini's and Cohere's
_CALL_IDS = ("tool_call_id", "call_id", "tool_use_id")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "chatbot": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
    "function_call": "call",
    "tool_call": "call",
}
_PLAIN_ROLES = ("system", "user", "assistant")
_OPENS_A_LIST = re.compile(r"""\s*\[\s*\{\s*['"]""")
_NAMES_A_ROLE = re.compile(rf"""['"](role|from)['"]\s*:\s*['"]({"|".join(_ROLES)})['"]""", re.I)


class Turns(NamedTuple):
    messages: list[Message]
    tools: list[Any]  # that its messages define, as they are written


def role_in(value: Any, columns: dict[str, str]) -> str | None:
    """The role, if the value is a message."""
    if not isinstance(value, dict):
        return None
    fields = {clean_name(name): item for name, item in value.items()}
    if role := openai.role_of(fields):
        return role
    said = (*_CONTENTS, *_OTHER_CONTENTS, "tool_calls", clean_name(columns.get("content", "text")))
    if fields.keys().isdisjoint(said):
        return None
    for name in (clean_name(columns.get("role", "role")), "role", "from"):
        if isinstance(fields.get(name), str):
            return _ROLES.get(clean_name(fields[name]))
    return None


def messages_in(value: Any, what: str, columns: dict[str, str]) -> list[Any] | None:
    """The messages in a field that more often holds text. A table writes them as text too."""
    if isinstance(value, str):
        if not _OPENS_A_LIST.match(value) or not _NAMES_A_ROLE.search(value):
            return None
        if "}]" in value and not value.rstrip().endswith("]"):  # a text that only cites such a list
            return None
    elif not isinstance(value, list | dict):
        return None
    turns = list_of(value, what)
    if turns and role_in(turns[0], columns):
        return turns
    return None


def _is_plain(raw: Any) -> bool:
    """Most messages are only a role and a text, and have no field to account for."""
    if not isinstance(raw, dict) or len(raw) != 2:
        return False
    return raw.get("role") in _PLAIN_ROLES and isinstance(raw.get("content"), str)


def turns_of(value: Any, account: Account) -> Turns:
    written = list_of(value, "the list of messages")
    account.nulls_are_fill_ins |= turns_are_filled_in(written)
    turns = Turns([], [])
    for number, raw in enumerate(written, 1):
        if not account.columns and _is_plain(raw):
            role = raw["role"]
            turns.messages.append(Message(role, raw["content"], trained=role == "assistant"))
            continue
        what = f"message {number}"
        fields = fields_of(raw, what)
        if openai.respell(fields, account):
            _add_turn(turns, fields, what, account)
        account.close(fields, MESSAGE)
    return turns


def _add_turn(turns: Turns, fields: Fields, what: str, account: Account) -> None:
    role = _take_role(fields, what, account.columns)
    has_parts = "parts" in fields and not fields.has(*_CONTENTS)
    value = _take_content(fields, account.columns)
    if not fields and isinstance(value, str) and role in _PLAIN_ROLES:
        turns.messages.append(Message(role, value, trained=role == "assistant"))
        return

    role, value = openai.take_channel(fields, role, value, what, account)
    results = google.take_results(fields, what, account)
    names = list(fields)
    mask = take_mask(fields, MESSAGE, what, account)
    if mask and role not in ("assistant", "call"):
        flags = [MESSAGE + fields.spelling(name) for name in names if name not in fields]
        raise RecordError(
            f"{what} ({role}) is marked as trained, and only answers can be. Set its mark to 0, or "
            f"if the data masks no answer, add {ignoring(account.ignored, *flags)} to the command"
        )
    if role == "assistant":
        answer = _answer(fields, value, what, mask is not False, account)
        turns.messages.extend(google.around_results(answer, results) if results else [answer])
    elif role == "call":
        row = Message("call", calls=calls_in(value, account), trained=mask is not False)
        row.reasoning = _take_reasoning(fields, what, account)
        sharegpt.add_call_row(turns.messages, row)
        turns.messages.extend(results)
    else:
        turns.messages.extend(results)
        if results and value is None:
            return
        if role == "tool" and not (has_parts or holds_results(value)):
            turns.messages.append(_tool_result(fields, result_text(value, what, account), what))
        else:
            _add_context(turns, role, fields, value, what, account)


def _take_role(fields: Fields, what: str, columns: dict[str, str]) -> str:
    written = None
    if "role" in columns:
        written = fields.take(clean_name(columns["role"]))
    if not written:
        written = fields.take("role", "from")
    if isinstance(written, str) and (role := _ROLES.get(clean_name(written))):
        return role
    found = f"the role {brief(written, 40)}" if written else "no role"
    raise RecordError(f"{what} has {found}. Use system, user, assistant or tool")


def _take_content(fields: Fields, columns: dict[str, str]) -> Any:
    if "content" in columns:
        name = clean_name(columns["content"])
        if name in fields:
            return fields.pop(name)
    value = fields.take(*_CONTENTS)
    if value is None:
        return fields.take(*_OTHER_CONTENTS)
    return value


def _take_reasoning(fields: Fields, what: str, account: Account) -> str:
    # Ignoring `reasoning` itself covers every spelling, once the whole record has been read.
    ignored = account.ignored - {"reasoning"}
    names = [name for name in REASONING if ignored.isdisjoint((name, MESSAGE + name))]
    return text_in(fields.take(*names), f"{what}'s reasoning", account, is_context=False)


def _tool_result(fields: Fields, text: str, what: str) -> Message:
    listed = fields.get("tool_call_ids")  # SWE-agent's
    if isinstance(listed, list) and len(listed) == 1:
        fields.setdefault("tool_call_id", fields.pop("tool_call_ids")[0])
    call_id = text_of(fields.take(*_CALL_IDS), f"{what}'s tool_call_id")
    name = text_of(fields.take("name"), f"{what}'s name")
    return Message("tool", text, call_id=call_id, name=name)


def _add_context(
    turns: Turns, role: str, fields: Fields, value: Any, what: str, account: Account
) -> None:
    """Several dialects put the results of calls in the user's turn."""
    content = content_of(value, what, is_context=True, account=account)
    if content.calls or content.reasoning:
        raise RecordError(f"{what} ({role}) has calls or reasoning, which only an assistant may")
    names = [name for name in TOOLS if MESSAGE + name not in account.ignored]
    turns.tools.extend(content.tools + list_of(fields.take(*names), "tools"))
    turns.messages.extend(content.results)
    if role == "tool":
        if content.text:
            turns.messages.append(_tool_result(fields, content.text, what))
    elif content.text or not (content.results or content.tools):
        turns.messages.append(Message(role, content.text))


def _answer(fields: Fields, value: Any, what: str, trained: bool, account: Account) -> Message:
    content = content_of(value, what, is_context=not trained, account=account)
    if content.results or content.tools:
        raise RecordError(
            f"{what} (assistant) has tools or their results. Give them their own turn"
        )
    reasoning = _take_reasoning(fields, what, account)
    if reasoning != content.reasoning:  # some exports have it both as a field and as a part
        reasoning += content.reasoning
    written_calls = list_of(fields.take("tool_calls", "function_call"), f"{what}'s calls")
    calls = [call_of(call, account) for call in written_calls]
    if content.calls and calls:
        raise RecordError(f"{what} has calls both in its content and in tool_calls. Keep one")
    if calls and isinstance(fields.get("action"), str):  # an agent's log restates its call there
        del fields["action"]
    return Message(
        "assistant", content.text, calls=calls + content.calls, reasoning=reasoning, trained=trained
    )
