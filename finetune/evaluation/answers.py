"""Parses what a model generated: its visible text, its JSON and its tool calls."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex
from regex import Pattern

from finetune.errors import UserError, brief
from finetune.tokenizer.codec import Codec

# A name, and its arguments in a form that ignores their order and spacing.
Call = tuple[str, str]

# Qwen3.5's, MiniMax's and GLM's: a call, and then each argument in it.
_TAGGED = (
    (r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>(.*?)</parameter>"),
    (
        r'invoke name="([^"]+)">(.*?)</[^>]*invoke>',
        r'parameter name="([^"]+)"[^>]*>(.*?)</[^>]*param',
    ),
    (
        r"<tool_call>\s*([\w.-]+)\s*(<arg_key>.*?|)</tool_call>",
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
)
# Gemma's has bare keys, and a token for the quotation mark.
_GEMMA_CALL = re.compile(r"call:([\w.-]+)(\{.*?\})(?:<tool_call\|>|<end_function_call>)", re.DOTALL)
_GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
_GEMMA_KEY = re.compile(r"([^\s{}\[\],:]+)\s*:")
# LFM2's, Olmo's and Llama's are written as in Python, one after another.
_FIRST_PYTHON_CALL = re.compile(r"(?:^|[\[>])\s*(?=[\w.-]+\()")
_PYTHON_CALL = re.compile(r"[\s,]*([\w.-]+)\(")
# A string, or else an argument's name, which may be one that Python forbids, such as "from".
_PYTHON_KEY = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|([\w.-]+)\s*=""")
_CONSTANTS = {"true": True, "false": False, "null": None}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
# What ends the reasoning, for Qwen and most others, Mistral, gpt-oss and Gemma.
_REASONING_ENDS = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")
_HUGE_REPEAT = re.compile(r"\{[1-9]\d{4,}[,}]")  # compiling writes out each required repeat
REGEX_SECONDS = 2  # for one text
# A model may write such a text, and a pattern that backtracks without bound never gets through it.
_HARD_TEXT = "".join(f"{words}!\n" for words in ("a word " * 100, "a" * 2000, "1" * 2000))


def _int_or_float(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


DECODER = json.JSONDecoder(parse_float=_int_or_float)


def calls_in_text(text: str, tools: list[str]) -> list[Call]:
    """Returns the tool calls in the text, sorted, since parallel calls have no order."""
    found = list(_tagged_calls(text)) or list(_gemma_calls(text)) or list(_python_calls(text))
    found = found or list(_json_calls(text, tools))
    return sorted((name, json.dumps(arguments, sort_keys=True)) for name, arguments in found)


def _tagged_calls(text: str) -> Iterator[tuple[str, Any]]:
    for call, argument in _TAGGED:
        for name, body in re.findall(call, text, re.DOTALL):
            pairs = re.findall(argument, body, re.DOTALL)
            yield name, {key: _value_of(value.strip()) for key, value in pairs}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(text: str) -> Any:
    """Returns a literal of Python's or JSON's as JSON would give it. It runs no code."""
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python doesn't know
        node = ast.parse(text, mode="eval").body
    return DECODER.decode(json.dumps(ast.literal_eval(_JsonConstants().visit(node))))


def _value_of(text: str) -> Any:
    """Returns the value that JSON or Python would write so, or else the text itself."""
    with suppress(*_UNREADABLE):
        return DECODER.decode(text)
    if text in ("True", "False", "None") or text.startswith(("[", "{")):
        with suppress(*_UNREADABLE):
            return _literal(text)
    return text


def _gemma_calls(text: str) -> Iterator[tuple[str, Any]]:
    for name, body in _GEMMA_CALL.findall(text):
        pieces = _GEMMA_QUOTE.split(body)
        pieces[::2] = [_GEMMA_KEY.sub(r'"\1":', piece) for piece in pieces[::2]]
        pieces[1::2] = [json.dumps(piece, ensure_ascii=False) for piece in pieces[1::2]]
        yield name, _value_of("".join(pieces))


def _python_calls(text: str) -> Iterator[tuple[str, Any]]:
    first = _FIRST_PYTHON_CALL.search(text.partition("{")[0])  # JSON may quote such a call
    position = first.end() if first else len(text)
    while opening := _PYTHON_CALL.match(text, position):
        rest = text[opening.end() :]
        for closing in re.finditer(r"\)", rest):
            with suppress(*_UNREADABLE):
                arguments = rest[: closing.start()]
                body = _PYTHON_KEY.sub(lambda key: key[1] or f'"{key[2]}":', arguments)
                yield opening[1], _literal("{" + body + "}")
                position = opening.end() + closing.end()
                break
        else:
            return


def _json_calls(text: str, tools: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields the calls that are JSON objects, which hold their function's name or follow it."""
    position = 0
    since = 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
            continue
        words = re.findall(r"[\w.-]+", text[since:start].replace("functions.", ""))
        since = position
        arguments = value.get("arguments", value.get("parameters", value.get("args")))
        if isinstance(value.get("name"), str) and arguments is not None:
            yield value["name"], _value_of(arguments) if isinstance(arguments, str) else arguments
        elif named := [word for word in words if word in tools]:
            yield named[-1], value


@dataclass(frozen=True)
class Reference:
    written: str  # as the model should write it, with its special tokens
    called: list[str]  # the names of its tool calls
    tools: list[str]  # those of all that it could call


def compile_answer_regex(pattern: str | None) -> Pattern[str] | None:
    """Checks and compiles the pattern, with the regex package because re has no timeout."""
    if pattern is None:
        return None
    if _HUGE_REPEAT.search(pattern):
        raise UserError("--answer_regex asks for 10,000 repeats or more. Write + in their place.")
    try:
        compiled = regex.compile(pattern, regex.MULTILINE)
    except (regex.error, OverflowError, RecursionError) as error:
        raise UserError(
            f"--answer_regex {brief(pattern, 60)} is not a regular expression ({error}). "
            r"Write one as Python takes it, such as '#### (\d+)'."
        ) from None
    if compiled.groups > 1:
        raise UserError(
            f"--answer_regex has {compiled.groups} groups. Keep one around the answer, "
            "and write the others as (?:...)."
        )
    _matches(compiled, _HARD_TEXT)
    return compiled


def _matches(compiled: Pattern[str], text: str) -> list[str]:
    try:
        return compiled.findall(text, timeout=REGEX_SECONDS)
    except TimeoutError:
        raise UserError(
            f"--answer_regex {brief(compiled.pattern, 60)} takes over {REGEX_SECONDS} s on a "
            f"text of {len(text):,} characters. Write it without a repeat inside a repeat, "
            r"such as [\w ]+ for (?:\w+ ?)+."
        ) from None


def as_json(text: str) -> str | None:
    """Returns an object or a list in canonical form, or None if `text` is neither."""
    try:
        value = DECODER.decode(text)
        if isinstance(value, dict | list):
            return json.dumps(value, sort_keys=True, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return None


@dataclass(frozen=True)
class AnswerParser:
    """Extracts from a generated answer the parts that metrics compare."""

    codec: Codec
    regex: Pattern[str] | None = None

    def plain(self, written: str) -> str:
        """Returns what a user is shown: no reasoning, no special tokens, no space at the ends."""
        return self.codec.special_text.sub("", _REASONING_ENDS.split(written)[-1]).strip()

    def with_reasoning(self, written: str) -> str:
        """Returns the text without special tokens, except the tags around its reasoning."""
        return self.codec.special_text.sub(
            lambda match: match[0] if match[0] in ("<think>", "</think>") else "", written
        )

    def extracted(self, text: str) -> str | None:
        """Returns the regex's last match."""
        matches = _matches(self.regex, text) if self.regex else [text]
        return next((match.strip() for match in reversed(matches) if match), None)

    def texts(self, written: str, reference: Reference) -> tuple[str, str]:
        """Returns what is compared of an answer, and of its reference."""
        wanted = self.plain(reference.written)
        # A reference may be the bare value that the regex looks for in an answer.
        return self.extracted(self.plain(written)) or "", self.extracted(wanted) or wanted

    def same_calls(self, written: str, reference: Reference) -> tuple[bool, bool]:
        """Returns whether an answer makes the reference's calls, and whether it names its tools."""
        text = _REASONING_ENDS.split(written)[-1]
        wanted_text = _REASONING_ENDS.split(reference.written)[-1]
        calls = calls_in_text(text, reference.tools)
        wanted = calls_in_text(wanted_text, reference.tools)
        names = sorted(reference.called)
        if [name for name, _ in wanted] == names:
            return calls == wanted, [name for name, _ in calls] == names
        # The template writes calls in a form that we can't take apart.
        same_names = _mentioned(text, reference.tools) == _mentioned(wanted_text, reference.tools)
        return self.plain(text) == self.plain(wanted_text), same_names


def _mentioned(text: str, tools: list[str]) -> list[str]:
    return sorted(word for word in re.findall(r"[\w.-]+", text) if word in tools)
