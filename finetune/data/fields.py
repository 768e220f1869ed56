"""Accounts for a record's fields: each is used, or is named, or makes the record bad."""

import re
from dataclasses import dataclass, field
from typing import Any

from finetune.data.values import Fields, as_flag, clean_name
from finetune.errors import brief
from finetune.tokenizer.conversation import RecordError

# Where a field lies, as data.ignore_fields and the reports write it, whatever the dialect.
RECORD = ""
MESSAGE = "messages."
PART = "messages.content."
CALL = "messages.tool_calls."
SYSTEM = "system."
TOOL = "tools."
FUNCTION = "tools.function."

# Flags, with the value that means "train this".
MASKS = {
    "weight": True,
    "loss": True,
    "loss_mask": True,
    "loss_scale": True,
    "loss_weight": True,
    "sample_weight": True,
    "step_loss_mask": True,
    "train": True,
    "train_on_turn": True,
    "trainable": True,
    "training": True,
    "masked": False,
}
# Trainers disagree on what `mask: 1` means, and the others choose characters within a turn.
_UNREADABLE_MASKS = ("mask", "train_detail", "training_detail")
_LIKE_A_MASK = re.compile(r"(^|_)(train|trainable|trained|learn|loss|mask|masked|weight)(_|$)")
_CALLS = ("tool_calls", "toolcalls", "tool_call", "function_call", "function_calls")
MEDIA = re.compile(
    r"(input_)?(image|img|picture|photo|audio|video)s?"
    r"(_?(url|path|file|file_?name|bytes|data|base64|\d+)s?)?"
    r"|inline_?data|file_?data|pixel_values"
)


class LeftOut(RecordError):
    """The record is sound, and says that it should not be trained."""


class Unwanted(LeftOut):
    """The user's data.columns.keep or data.map leaves the record out."""


@dataclass(slots=True)
class Account:
    """What reading one record needs to know, and what it has found."""

    columns: dict[str, str] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()  # data.ignore_fields, under tidy names
    unused: set[str] = field(default_factory=set)
    unused_values: list[tuple[str, Any]] = field(default_factory=list)  # each with its name
    notes: set[str] = field(default_factory=set)
    form: str = ""  # "conversation", "pair", or the name of the field with a plain text
    nulls_are_fill_ins: bool = False
    asks: bool = False  # the record is to be answered, so it needs no answer of its own
    every_tool_turn: bool = True  # or only the last turn of a conversation with tools is trained
    is_of_an_earlier_run: bool = False  # which began with data version 1 or 2

    def ignores(self, scope: str, name: str) -> bool:
        if name == "data.system":  # which is left over only beside plain text
            return True
        return name in self.ignored or scope + name in self.ignored

    def name_unused(self, fields: Fields, scope: str) -> None:
        for name, value in fields.items():
            if not _is_blank(value) and not self.ignores(scope, name):
                self.unused.add(scope + fields.spelling(name))
                self.unused_values.append((scope + fields.spelling(name), value))

    def close(self, fields: Fields, scope: str) -> None:
        """Takes the fields that the reader has left."""
        if not fields:
            return
        for name, value in fields.items():
            if _is_blank(value) or self.ignores(scope, name):
                continue
            if reason := _why_it_matters(scope, name, value):
                path = brief(scope + fields.spelling(name), 60)
                raise RecordError(
                    f"{path} {reason}. To train without it, add {path} to data.ignore_fields"
                )
        self.name_unused(fields, scope)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return isinstance(value, list | dict) and not value


def _defines_tools(value: Any) -> bool:
    if not isinstance(value, list) or not isinstance(value[0], dict):
        return False
    function = value[0].get("function", value[0])
    if not isinstance(function, dict):
        return False
    names = set(map(clean_name, function))
    return {"name", "description"} <= names and bool(names & {"parameters", "input_schema"})


def _why_it_matters(scope: str, name: str, value: Any) -> str | None:
    """Why leaving this field out would train the wrong thing, if it would."""
    if MEDIA.fullmatch(name) and as_flag(value) is not False:
        return "holds images, audio or video, and only text can be trained"
    if name in _CALLS and isinstance(value, list | dict):
        return "holds calls, which belong in an assistant message's tool_calls"
    if scope == RECORD:
        if _defines_tools(value):
            return "defines tools, which are read only if data.columns.tools names it"
        return None
    is_unknown_flag = name not in MASKS and as_flag(value) is not None
    if name in _UNREADABLE_MASKS or (is_unknown_flag and _LIKE_A_MASK.search(name)):
        return "is a mask that can't be followed. Give whole turns a weight of 0 or 1"
    if scope != MESSAGE and name in MASKS and as_flag(value) != MASKS[name]:
        return "masks a part of a turn. Give whole turns a weight of 0 or 1"
    return None
