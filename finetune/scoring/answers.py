"""Judges an answer against its reference."""

import json
import re
from dataclasses import dataclass

from finetune.errors import UserError, brief
from finetune.scoring.calls import calls_in_text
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


def _is_json(text: str) -> bool:
    """An object or a list. Python's reader would also take NaN."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


@dataclass(frozen=True)
class Judge:
    codec: Codec
    regex: re.Pattern[str] | None

    def plain(self, written: str) -> str:
        """What a user would be shown: no reasoning, no special tokens, no space at the ends."""
        return self.codec.special_text.sub("", _THOUGHT_ENDS.split(written)[-1]).strip()

    def extracted(self, text: str) -> str | None:
        """The regex's last match."""
        matches = self.regex.findall(text) if self.regex else [text]
        return next((match.strip() for match in reversed(matches) if match), None)

    def marks(self, written: str, reference: Reference) -> dict[str, bool]:
        """By the name of each share that applies to this reference."""
        if reference.called:
            return self._call_marks(written, reference)
        answer = self.plain(written)
        wanted = self.plain(reference.written)
        # A reference may be the bare value that the regex looks for in an answer.
        marks = {"exact_match": self.extracted(answer) == (self.extracted(wanted) or wanted)}
        if _is_json(wanted):
            marks["valid_json"] = _is_json(answer)
        return marks

    def _call_marks(self, written: str, reference: Reference) -> dict[str, bool]:
        text = _THOUGHT_ENDS.split(written)[-1]
        wanted_text = _THOUGHT_ENDS.split(reference.written)[-1]
        calls = calls_in_text(text, reference.tools)
        wanted = calls_in_text(wanted_text, reference.tools)
        names = sorted(reference.called)
        if [name for name, _ in wanted] == names:
            named = [name for name, _ in calls]
            return {"tool_call_accuracy": calls == wanted, "tool_name_accuracy": named == names}
        # The template writes calls in a form that we can't take apart.
        return {
            "tool_call_accuracy": self.plain(text) == self.plain(wanted_text),
            "tool_name_accuracy": _mentioned(text, reference.tools)
            == _mentioned(wanted_text, reference.tools),
        }


def _mentioned(text: str, tools: list[str]) -> list[str]:
    return sorted(word for word in re.findall(r"[\w.-]+", text) if word in tools)
