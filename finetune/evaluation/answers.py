"""Extracts what metrics compare of an answer: its visible text, its JSON and its tool calls."""

import json
import re
from dataclasses import dataclass

import regex
from regex import Pattern

from finetune.data.last_number import LAST_NUMBER, NUMBER, value_of
from finetune.errors import UserError, brief
from finetune.tokenizer.calls import split_calls
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.parsing import REASONING_END, split_reasoning

# A name, and its arguments in a form that ignores their order and spacing.
Call = tuple[str, str]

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
    _, calls = split_calls(_after_reasoning(text), dict.fromkeys(tools))
    return sorted((call.name, as_json(json.dumps(call.arguments)) or "") for call in calls)


def _after_reasoning(written: str) -> str:
    return split_reasoning(written, is_open=bool(REASONING_END.search(written)))[1]


@dataclass(frozen=True)
class Reference:
    written: str  # as the model should write it, with its special tokens
    called: list[str]  # the names of its tool calls
    tools: list[str]  # those of all that it could call


def compile_answer_regex(pattern: str | None, key: str = "--answer_regex") -> Pattern[str] | None:
    """Checks and compiles the pattern, with the regex package because re has no timeout."""
    if pattern is None:
        return None
    if pattern == LAST_NUMBER:
        return NUMBER
    if _HUGE_REPEAT.search(pattern):
        raise UserError(f"{key} asks for 10,000 repeats or more. Write + in their place.")
    try:
        compiled = regex.compile(pattern, regex.MULTILINE)
    except (regex.error, OverflowError, RecursionError) as error:
        raise UserError(
            f"{key} {brief(pattern, 60)} is not a regular expression ({error}). "
            r"Write one as Python takes it, such as '#### (\d+)'."
        ) from None
    if compiled.groups > 1:
        raise UserError(
            f"{key} has {compiled.groups} groups. Keep one around the answer, "
            "and write the others as (?:...)."
        )
    _matches(compiled, _HARD_TEXT, key)
    return compiled


def _matches(compiled: Pattern[str], text: str, key: str = "answer_regex") -> list[str]:
    try:
        return compiled.findall(text, timeout=REGEX_SECONDS)
    except TimeoutError:
        raise UserError(
            f"{key} {brief(compiled.pattern, 60)} takes over {REGEX_SECONDS} s on a "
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
        return self.codec.special_text.sub("", _after_reasoning(written)).strip()

    def with_reasoning(self, written: str) -> str:
        """Returns the text without special tokens, except the tags around its reasoning."""
        return self.codec.special_text.sub(
            lambda match: match[0] if match[0] in ("<think>", "</think>") else "", written
        )

    def extracted(self, text: str) -> str | None:
        """Returns the regex's last match."""
        matches = _matches(self.regex, text) if self.regex else [text]
        last = next((match.strip() for match in reversed(matches) if match), None)
        return value_of(last) if last and self.regex is NUMBER else last

    def texts(self, written: str, reference: Reference) -> tuple[str, str]:
        """Returns what is compared of an answer, and of its reference."""
        wanted = self.plain(reference.written)
        # A reference may be the bare value that the regex looks for in an answer.
        return self.extracted(self.plain(written)) or "", self.extracted(wanted) or wanted

    def same_calls(self, written: str, reference: Reference) -> tuple[bool, bool]:
        """Returns whether an answer makes the reference's calls, and whether it names its tools."""
        calls = calls_in_text(written, reference.tools)
        wanted = calls_in_text(reference.written, reference.tools)
        names = sorted(reference.called)
        if [name for name, _ in wanted] == names:
            return calls == wanted, [name for name, _ in calls] == names
        # The template writes calls in a form that we can't take apart.
        ours, theirs = (_mentioned(text, reference.tools) for text in (written, reference.written))
        return self.plain(written) == self.plain(reference.written), ours == theirs


def _mentioned(written: str, tools: list[str]) -> list[str]:
    words = re.findall(r"[\w.-]+", _after_reasoning(written))
    return sorted(word for word in words if word in tools)
