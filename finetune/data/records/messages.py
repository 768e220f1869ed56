"""Reads a record's messages, with their parts, their loss-mask flags and their tools."""

import re
from typing import Any, NamedTuple

from finetune.data.dialects import anthropic, google, openai, sharegpt
from finetune.data.dialects.content import (
    TurnContent,
    call_of,
    calls_in,
    drop_masks,
    parts_of,
    result_text,
    take_text,
    text_in,
    type_of,
)
from finetune.data.fields import FUNCTION, MASKS, MESSAGE, PART, RECORD, TOOL, ReadState
from finetune.data.records.images import IMAGE_PART_TYPES, read_untyped_image, with_own_images
from finetune.data.values import (
    EMPTY,
    Fields,
    as_flag,
    clean_name,
    fields_of,
    list_of,
    parse_json,
    schema_is_null_padded,
    text_of,
    turns_are_null_padded,
    without_nulls,
)
from finetune.errors import brief
from finetune.tokenizer.conversation import Message, RecordError, ignoring

_SCHEMAS = ("input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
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

# On a record, these loss-mask flags may as well be a score or the name of a split.
_AMBIGUOUS_MASKS = ("loss", "train", "training", "masked")

_READERS_BY_TYPE = anthropic.PART_TYPES | sharegpt.LLAMA_FACTORY_PART_TYPES | IMAGE_PART_TYPES
_READERS_BY_FIELD = anthropic.BEDROCK_PART_FIELDS | google.GEMINI_PART_FIELDS
_RESULT_FIELDS = {"toolresult", "functionresponse", "function_response"}

REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
TOOLS = ("tools", "available_tools", "functions", "tool_defs", "tool_definitions")
_CONTENTS = ("content", "text", "value")
_OTHER_CONTENTS = ("parts", "message")  # Gemini's and Cohere's
_CALL_IDS = ("tool_call_id", "call_id", "tool_use_id")
_ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "chatbot", "model", "bot", "ai"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}
_PLAIN_ROLES = ("system", "user", "assistant")
_OPENS_A_LIST = re.compile(r"""\s*\[\s*\{\s*['"]""")
_NAMES_A_ROLE = re.compile(rf"""['"](role|from)['"]\s*:\s*['"]({"|".join(_ROLES)})['"]""", re.I)


class Turns(NamedTuple):
    messages: list[Message]
    tools: list[Any]  # those that the messages define, as they are written
    is_prompt_completion: bool = False  # the record had a prompt and a completion, not messages
    has_text_prompt: bool = False


def role_in(value: Any, columns: dict[str, str]) -> str | None:
    """Returns the value's role if it is a message, and else None."""
    if not isinstance(value, dict):
        return None
    fields = {clean_name(name): item for name, item in value.items()}
    if role := openai.responses_role(fields):
        return role
    said = (*_CONTENTS, *_OTHER_CONTENTS, "tool_calls", clean_name(columns.get("content", "text")))
    if fields.keys().isdisjoint(said):
        return None
    for name in (clean_name(columns.get("role", "role")), "role", "from"):
        if isinstance(fields.get(name), str):
            return _ROLES.get(clean_name(fields[name]))
    return None


def messages_in(value: Any, what: str, columns: dict[str, str]) -> list[Any] | None:
    """Returns the messages in a field that usually holds text, or None if it holds none."""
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
    """Says whether a message is only a role and a text, and so has no other field to check."""
    if not isinstance(raw, dict) or len(raw) != 2:
        return False
    return raw.get("role") in _PLAIN_ROLES and isinstance(raw.get("content"), str)


def turns_of(value: Any, state: ReadState) -> Turns:
    """Reads a list of messages in any dialect, with any tools that they define."""
    written = list_of(value, "the list of messages")
    state.nulls_are_padding |= turns_are_null_padded(written)
    turns = Turns([], [])
    for number, raw in enumerate(written, 1):
        if not state.columns and _is_plain(raw):
            role = raw["role"]
            turns.messages.append(Message(role, raw["content"], trained=role == "assistant"))
            continue
        what = f"message {number}"
        fields = fields_of(raw, what)
        if openai.normalize_responses_item(fields, state):
            _add_turn(turns, fields, what, state)
        state.check_unused(fields, MESSAGE)
    return turns


def _add_turn(turns: Turns, fields: Fields, what: str, state: ReadState) -> None:
    role = _take_role(fields, what, state.columns)
    has_parts = "parts" in fields and not fields.has(*_CONTENTS)
    value = _take_content(fields, state.columns)
    if not fields and isinstance(value, str) and role in _PLAIN_ROLES:
        turns.messages.append(Message(role, value, trained=role == "assistant"))
        return

    role, value = openai.take_harmony_channel(fields, role, value, what, state)
    results = google.take_gemma_results(fields, what, state)
    names = list(fields)
    mask = take_mask(fields, MESSAGE, what, state)
    if mask and role not in ("assistant", "call"):
        flags = [MESSAGE + fields.as_written(name) for name in names if name not in fields]
        raise RecordError(
            f"{what} ({role}) is marked as trained, and only answers can be. Set its mark to 0, or "
            f"if the data masks no answer, add {ignoring(state.ignored, *flags)} to the command"
        )
    if role == "assistant":
        answer = _answer(fields, value, what, mask is not False, state)
        turns.messages.extend(google.split_gemma_turn(answer, results) if results else [answer])
    elif role == "call":
        row = Message("call", calls=calls_in(value, state), trained=mask is not False)
        row.reasoning = _take_reasoning(fields, what, state)
        sharegpt.add_call_row(turns.messages, row)
        turns.messages.extend(results)
    else:
        turns.messages.extend(results)
        if results and value is None:
            return
        if role == "tool" and not (has_parts or _holds_results(value)):
            turns.messages.append(_tool_result(fields, result_text(value, what, state), what))
        else:
            _add_context(turns, role, fields, value, what, state)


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


def _take_reasoning(fields: Fields, what: str, state: ReadState) -> str:
    # Ignoring `reasoning` itself covers every alias, once the whole record has been read.
    ignored = state.ignored - {"reasoning"}
    names = [name for name in REASONING if ignored.isdisjoint((name, MESSAGE + name))]
    return text_in(fields.take(*names), f"{what}'s reasoning", state, is_context=False)


def _tool_result(fields: Fields, text: str, what: str) -> Message:
    listed = fields.get("tool_call_ids")  # SWE-agent's
    if isinstance(listed, list) and len(listed) == 1:
        fields.setdefault("tool_call_id", fields.pop("tool_call_ids")[0])
    call_id = text_of(fields.take(*_CALL_IDS), f"{what}'s tool_call_id")
    name = text_of(fields.take("name"), f"{what}'s name")
    return Message("tool", text, call_id=call_id, name=name)


def _add_context(
    turns: Turns, role: str, fields: Fields, value: Any, what: str, state: ReadState
) -> None:
    """Adds a turn that is not the assistant's, with any results that a dialect puts in it."""
    content = _content_of(value, what, is_context=True, state=state)
    if content.calls or content.reasoning:
        raise RecordError(f"{what} ({role}) has calls or reasoning, which only an assistant may")
    if content.images and role != "user":
        raise RecordError(f"{what} ({role}) has an image, which only a user's may. Move it")
    names = [name for name in TOOLS if MESSAGE + name not in state.ignored]
    turns.tools.extend(content.tools + list_of(fields.take(*names), "tools"))
    turns.messages.extend(content.results)
    if role == "tool":
        if content.text:
            turns.messages.append(_tool_result(fields, content.text, what))
    elif content.text or not (content.results or content.tools):
        message = Message(role, content.text, images=content.images)
        turns.messages.append(with_own_images(message, fields, state) if fields else message)


def _answer(fields: Fields, value: Any, what: str, trained: bool, state: ReadState) -> Message:
    content = _content_of(value, what, is_context=not trained, state=state)
    if content.images:
        raise RecordError(f"{what} (assistant) has an image, which only a user's may. Move it")
    if content.results or content.tools:
        raise RecordError(
            f"{what} (assistant) has tools or their results. Give them their own turn"
        )
    reasoning = _take_reasoning(fields, what, state)
    if reasoning != content.reasoning:  # some exports have it both as a field and as a part
        reasoning += content.reasoning
    written_calls = list_of(fields.take("tool_calls", "function_call"), f"{what}'s calls")
    calls = [call_of(call, state) for call in written_calls]
    if content.calls and calls:
        raise RecordError(f"{what} has calls both in its content and in tool_calls. Keep one")
    if calls and isinstance(fields.get("action"), str):  # an agent's log restates its call there
        del fields["action"]
    return Message(
        "assistant", content.text, calls=calls + content.calls, reasoning=reasoning, trained=trained
    )


def _holds_results(value: Any) -> bool:
    """Says whether a tool's turn holds parts that are results, and not a result that is a list."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = set(map(clean_name, value[0]))
    return value[0].get("type") == "tool_result" or not names.isdisjoint(_RESULT_FIELDS)


def _read_part(part: Fields, content: TurnContent, state: ReadState) -> None:
    if read_typed := _READERS_BY_TYPE.get(type_of(part)):
        del part["type"]
        read_typed(part, content, state)
        return
    names = [name for name in part if name in _READERS_BY_FIELD]
    for name in names:
        _READERS_BY_FIELD[name](part.pop(name), content, state)
    has_image = read_untyped_image(part, content, state)
    if (names or has_image) and "text" not in part:
        return
    is_reasoning = isinstance(part.get("thought"), bool) and part.pop("thought")  # Gemini's mark
    if is_reasoning:
        content.reasoning += take_text(part, content.what)
    else:
        content.text += take_text(part, content.what)


def _content_of(value: Any, what: str, is_context: bool, state: ReadState) -> TurnContent:
    if not isinstance(value, list):
        return TurnContent(what, text_of(value, what))
    content = TurnContent(what)
    for part in parts_of(value, what):
        _read_part(part, content, state)
        if is_context:
            drop_masks(part)
        state.check_unused(part, PART)
    return content


def take_mask(fields: Fields, scope: str, what: str, state: ReadState) -> bool | None:
    """Takes the loss-mask flags, and returns whether they say to train, or None without any."""
    flags = set()
    for name in [name for name in fields if name in MASKS]:
        if fields[name] in EMPTY or scope + name in state.ignored:
            continue
        flag = as_flag(fields[name])
        if flag is not None:
            flags.add(flag == MASKS[name])
            del fields[name]
        elif scope != RECORD or name not in _AMBIGUOUS_MASKS:
            raise RecordError(
                f"{what}'s {name} should be 0 or 1. "
                f"To train without it, add {scope}{name} to data.ignore_fields"
            )
    has_label = scope == MESSAGE and isinstance(fields.get("label"), bool)
    if has_label and f"{MESSAGE}label" not in state.ignored:
        flags.add(fields.pop("label"))
    return all(flags) if flags else None


def tools_of(values: list[Any], state: ReadState) -> list[dict[str, Any]]:
    """Returns the tools in OpenAI's form, whichever dialect they are written in."""
    functions = (function for value in values for function in _functions_in(value, state))
    return [_definition(function, state) for function in functions]


def _openai_functions(tool: Fields, state: ReadState) -> list[Fields]:
    tool.pop("type", None)
    return [fields_of(tool.pop("function"), "a tool's function")]


# Maps the field in which a dialect nests a tool's functions to the reader that takes them out.
_WRAPPERS = {"function": _openai_functions, **anthropic.BEDROCK_TOOLS, **google.GEMINI_TOOLS}


def _functions_in(value: Any, state: ReadState) -> list[Fields]:
    tool = fields_of(value, "a tool")
    for name, take_functions in _WRAPPERS.items():
        if name in tool:
            functions = take_functions(tool, state)
            state.check_unused(tool, TOOL)
            return functions
    return [tool]


def _definition(fields: Fields, state: ReadState) -> dict[str, Any]:
    function = {}
    for key, item in fields.items():
        if key in _SCHEMAS:
            function["parameters"] = item
        elif key != "type":
            function[key] = item
    if not isinstance(function.get("name"), str):
        raise RecordError("a tool has no name")
    for key in function:
        if key not in _FUNCTION_FIELDS and not state.ignores(FUNCTION, key):
            state.unused.add(FUNCTION + fields.as_written(key))

    parameters = function.get("parameters", {})
    if isinstance(parameters, str):
        function["parameters"] = parse_json(parameters, "a tool's parameters")
    elif state.nulls_are_padding or schema_is_null_padded(parameters):
        function = without_nulls(function)
    if not isinstance(function.get("parameters", {}), dict):
        raise RecordError(f"the parameters of {brief(function['name'], 60)} should be an object")
    if _lists_parameters(function.get("parameters")):
        function["parameters"] = _schema_of(function["parameters"])
    return {"type": "function", "function": function}


def _lists_parameters(value: Any) -> bool:
    """Says whether it maps parameters' names to descriptions with no schema, as xLAM does."""
    if not value or "properties" in value:
        return False
    return all(isinstance(item, dict) and "type" in item for item in value.values())


def _schema_of(parameters: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Wraps xLAM's parameters in JSON Schema, since most templates write only `properties`."""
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
