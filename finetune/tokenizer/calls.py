"""Reads the tool calls in a generated text, in the notation of any chat format."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from finetune.tokenizer.conversation import Call

Schemas = Mapping[str, Any]  # each tool's parameters as JSON Schema, by the tool's name

_NAME = r"(?P<name>[\w.-]+)"
_XML_TAG = r"(?:(?:\w+:)?(?:tool_call|function_calls)|｜DSML｜[ \w]*calls)"
_HARMONY_TYPE = r"\s*(?:<\|channel\|>\w+)?\s*(?:<\|constrain\|>)?\w*"
# What opens a call or a list of calls, and what closes it. The opening may hold the name.
_MARKERS = (
    # Qwen, GLM, Olmo, DeepSeek V4, MiniMax and Muse
    (rf"(?:to=[\w.-]+<\|message\|>)?<{_XML_TAG}>", f"</{_XML_TAG}>"),
    # Qwen3-Coder may leave its outer tag out.
    (r"(?=<function=)", r"(?<=</function>)(?:\s*</tool_call>)?"),
    # gpt-oss
    (rf"(?:<\|channel\|>\w+ )?to=(?:functions\.)?{_NAME}{_HARMONY_TYPE}<\|message\|>", ""),
    # Gemma
    (r"<\|tool_call>|<start_function_call>", r"<tool_call\|>|<end_function_call>"),
    # Mistral
    (rf"\[TOOL_CALLS\](?:\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\])?", ""),
    # DeepSeek V3 and R1
    (
        r"(?:<｜tool▁calls▁begin｜>|<｜tool▁call▁begin｜>)+"
        rf"(?:(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\n```json))?",
        r"(?:```)?<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?|```\Z",
    ),
    # Kimi
    (
        r"(?:<\|tool_calls_section_begin\|>|<\|tool_call_begin\|>)+"
        rf"(?:(?:functions\.)?{_NAME}:\d+<\|tool_call_argument_begin\|>)?",
        r"<\|tool_call_end\|>(?:<\|tool_calls_section_end\|>)?",
    ),
    # LFM2
    (r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"),
    # Inkling
    (r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>", ""),
    # Llama, Granite and Phi
    (r"<\|python_tag\|>|<\|tool_call\|>", r"(?:<\|/tool_call\|>)?"),
)
# Llama's calls have no marker. They open the answer, and only a tool's name tells them from text.
_BARE_JSON = r'(?:\A|(?<=\|>))\s*(?=\[?\s*\{{\s*(?:"type": ?"function",\s*)?"name": ?"(?:{})")'
_BARE_PYTHON = r"\A\s*(?=\[?(?:{})\()"
# Qwen3.5's, MiniMax's and GLM's: a call, and then each argument in it.
_TAGGED = (
    (r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>()\n?(.*?)\n?</parameter>"),
    (
        r'<[^<>]*invoke name="([^"]+)">(.*?)</[^<>]*invoke>',
        r'<[^<>]*parameter name="([^"]+)"( string="true")?[^>]*>(.*?)</[^<>]*parameter>',
    ),
    (
        r"\A\s*([\w.-]+)\s*(<arg_key>.*|\Z)",
        r"<arg_key>(.*?)</arg_key>()\s*<arg_value>(.*?)</arg_value>",
    ),
)
# Gemma's has bare keys, and a token for the quotation mark.
_GEMMA_CALL = re.compile(r"call:([\w.-]+)(\{.*\})", re.DOTALL)
_GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
_GEMMA_KEY = re.compile(r"([^\s{}\[\],:]+)\s*:")
# LFM2's, Olmo's and Llama's are written as in Python, one after another.
_PYTHON_CALL = re.compile(r"[\s,]*([\w.-]+)\(")
# A string, or else an argument's name, which may be one that Python forbids, such as "from".
_PYTHON_KEY = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|([\w.-]+)\s*=""")
_CONSTANTS = {"true": True, "false": False, "null": None}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_DECODER = json.JSONDecoder(strict=False)


def _first_opening(text: str, tools: Schemas) -> tuple[re.Match[str], str] | None:
    """Returns the opening of the first call, and the pattern that closes it."""
    openings = [(re.search(opening, text), closing) for opening, closing in _MARKERS]
    if found := [(match, closing) for match, closing in openings if match]:
        return min(found, key=lambda pair: pair[0].start())
    names = "|".join(map(re.escape, tools))
    for opening, closing in ((_BARE_JSON, ";?"), (_BARE_PYTHON, r"\Z")) if tools else ():
        if match := re.search(opening.format(names), text):
            return match, closing
    return None


def opens_a_call(text: str, tools: Schemas) -> bool:
    return _first_opening(text, tools) is not None


def split_calls(text: str, tools: Schemas) -> tuple[str, list[Call]]:
    """Returns the text around the calls, and the calls. If one is malformed, all stay text."""
    texts = []
    calls: list[Call] = []
    rest = text
    while found := _first_opening(rest, tools):
        opening, closing = found
        texts.append(rest[: opening.start()].strip())
        name = opening.groupdict().get("name")
        try:
            more, rest = _read(rest[opening.end() :].lstrip(), name, closing, tools)
        except _UNREADABLE:
            return text, []
        calls += more
    if not calls:
        return text, []
    return "\n".join(filter(None, [*texts, rest.strip()])), calls


def _read(text: str, name: str | None, closing: str, tools: Schemas) -> tuple[list[Call], str]:
    """Returns the calls that the text starts with, and what follows their closing."""
    if name or re.match(r"\[?\s*\{", text):
        value, end = _DECODER.raw_decode(text)
        closed = re.match(rf"\s*(?:{closing})", text[end:])
        if closed is None:
            raise ValueError("the call is not closed")
        values = value if isinstance(value, list) else [value]
        calls = [_call(name, value)] if name else list(map(_json_call, values))
        return calls, text[end + closed.end() :]
    body, rest = re.split(closing, text, maxsplit=1)
    body = body.strip()
    calls = _tagged_calls(body, tools) or _gemma_calls(body) or list(_python_calls(body))
    if not calls:
        raise ValueError("the call is empty")
    return calls, rest


def _call(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object for its arguments")
    name.encode()  # JSON can spell half of a UTF-16 pair, for which this raises a ValueError
    return Call(name, arguments)


def _json_call(value: Any) -> Call:
    fields = dict(value)
    name = fields.pop("name", None)
    others = [key for key in fields if key not in ("id", "type")]
    if others not in (["arguments"], ["parameters"], ["args"]):
        raise ValueError("the object is no call")
    arguments = fields[others[0]]
    return _call(name, _value_of(arguments) if isinstance(arguments, str) else arguments)


def _only(pattern: str, text: str) -> list[Any]:
    """Returns the pattern's matches, and raises if the text holds anything else."""
    if re.sub(pattern, "", text, flags=re.DOTALL).strip():
        raise ValueError("there is text between the tags")
    return re.findall(pattern, text, re.DOTALL)


def _tagged_calls(text: str, tools: Schemas) -> list[Call]:
    calls = []
    for call, argument in _TAGGED:
        for name, body in _only(call, text) if re.match(call, text, re.DOTALL) else ():
            arguments = {}
            for key, says_text, value in _only(argument, body):
                is_text = says_text or _takes_text(tools.get(name), key, value)
                arguments[key] = value if is_text else _value_of(value)
            calls.append(Call(name, arguments))
    return calls


def _takes_text(schema: Any, key: str, value: str) -> bool:
    """Says whether the parameter is a string. These notations write 7 and "7" alike."""
    try:
        parameter = schema["properties"][key]
        declared = [option["type"] for option in parameter.get("anyOf", [parameter])]
    except (KeyError, TypeError, AttributeError):
        return False
    types = [name for each in declared for name in (each if isinstance(each, list) else [each])]
    return "string" in types and not ("null" in types and value in ("null", "None"))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(text: str) -> Any:
    """Returns a literal of Python's or JSON's as JSON would give it. It runs no code."""
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python doesn't know
        node = ast.parse(text, mode="eval").body
    return json.loads(json.dumps(ast.literal_eval(_JsonConstants().visit(node))))


def _value_of(text: str) -> Any:
    """Returns the value that JSON or Python would write so, or else the text itself."""
    written = text.strip()
    with suppress(*_UNREADABLE):
        value = _DECODER.decode(written)
        return text if isinstance(value, str) else value
    if written in ("True", "False", "None") or written.startswith(("[", "{")):
        with suppress(*_UNREADABLE):
            return _literal(written)
    return text


def _gemma_calls(text: str) -> list[Call]:
    found = _GEMMA_CALL.fullmatch(text)
    if found is None:
        return []
    pieces = _GEMMA_QUOTE.split(found[2])
    pieces[::2] = [_GEMMA_KEY.sub(r'"\1":', piece) for piece in pieces[::2]]
    pieces[1::2] = [json.dumps(piece, ensure_ascii=False) for piece in pieces[1::2]]
    return [_call(found[1], _value_of("".join(pieces)))]


def _as_in_a_dict(found: re.Match[str]) -> str:
    string, key = found.groups()
    return string.replace("\n", "\\n") if string else f'"{key}":'  # LFM2 escapes no line break


def _python_calls(text: str) -> Iterator[Call]:
    rest = text[1:-1].strip() if text.startswith("[") and text.endswith("]") else text
    while rest:
        opening = _PYTHON_CALL.match(rest)
        if opening is None:
            raise ValueError("there is text between the calls")
        rest = rest[opening.end() :]
        for closing in re.finditer(r"\)", rest):
            body = _PYTHON_KEY.sub(_as_in_a_dict, rest[: closing.start()])
            with suppress(*_UNREADABLE):
                call = _call(opening[1], _literal("{" + body + "}"))
                break
        else:
            raise ValueError("the call is not closed")
        yield call
        rest = rest[closing.end() :]
