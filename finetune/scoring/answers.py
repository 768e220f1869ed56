"""Reads what a model wrote: its visible text, its JSON and its tool calls."""

import json
import re
from dataclasses import dataclass

from finetune.errors import UserError, brief
from finetune.scoring.calls import DECODER, calls_in_text
from finetune.tokenizer.codec import Codec

# What ends the reasoning, for Qwen and most others, Mistral, gpt-oss and Gemma.
_THOUGHT_ENDS = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")


@dataclass(frozen=True)
class Reference:
    written: str  # as the model should write it, with its special tokens
    called: list[str]  # the names of its tool calls
    tools: list[str]  # those of all that it could call


def compile_answer_regex(pattern: str | None) -> re.Pattern[str] | None:
    if pattern is None:
        return None
    try:
        regex = re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError) as error:
        raise UserError(
            f"--answer_regex {brief(pattern, 60)} is not a regular expression ({error}). "
            r"Write one as Python takes it, such as '#### (\d+)'."
        ) from None
    if regex.groups > 1:
        raise UserError(
            f"--answer_regex has {regex.groups} groups. Keep one around the answer, "
            "and write the others as (?:...)."
        )
    return regex


def as_json(text: str) -> str | None:
    """Returns an object or a list in one spelling for each value, or None if `text` is neither."""
    try:
        value = DECODER.decode(text)
        if isinstance(value, dict | list):
            return json.dumps(value, sort_keys=True, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return None


@dataclass(frozen=True)
class Reader:
    codec: Codec
    regex: re.Pattern[str] | None = None

    def plain(self, written: str) -> str:
        """Returns what a user is shown: no reasoning, no special tokens, no space at the ends."""
        return self.codec.special_text.sub("", _THOUGHT_ENDS.split(written)[-1]).strip()

    def with_reasoning(self, written: str) -> str:
        """Returns the text without special tokens, except the tags around its reasoning."""
        return self.codec.special_text.sub(
            lambda match: match[0] if match[0] in ("<think>", "</think>") else "", written
        )

    def extracted(self, text: str) -> str | None:
        """Returns the regex's last match."""
        matches = self.regex.findall(text) if self.regex else [text]
        return next((match.strip() for match in reversed(matches) if match), None)

    def texts(self, written: str, reference: Reference) -> tuple[str, str]:
        """Returns what is compared of an answer, and of its reference."""
        wanted = self.plain(reference.written)
        # A reference may be the bare value that the regex looks for in an answer.
        return self.extracted(self.plain(written)) or "", self.extracted(wanted) or wanted

    def same_calls(self, written: str, reference: Reference) -> tuple[bool, bool]:
        """Says whether an answer makes the reference's calls, and whether it names its tools."""
        text = _THOUGHT_ENDS.split(written)[-1]
        wanted_text = _THOUGHT_ENDS.split(reference.written)[-1]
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
