"""Tracks a record's fields: each is used, or is reported as unused, or makes the record bad."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from finetune.data import media
from finetune.data.values import Fields, as_flag, clean_name
from finetune.errors import brief
from finetune.tokenizer.conversation import RecordError

# The scopes: prefixes that say where a field lies, in data.ignore_fields and in the reports.
RECORD = ""
MESSAGE = "messages."
PART = "messages.content."
CALL = "messages.tool_calls."
SYSTEM = "system."
TOOL = "tools."
FUNCTION = "tools.function."

# The loss-mask flags, each with the value that means "train this".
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


class LeftOut(RecordError):
    """The record is valid, but is marked as not to be trained."""


class FilteredOut(LeftOut):
    """The user's data.columns.keep or data.map leaves the record out."""


@dataclass(slots=True)
class ReadState:
    """The options for reading one record, and the unused fields and notes that reading finds."""

    columns: dict[str, str] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()  # data.ignore_fields, under clean names
    unused: set[str] = field(default_factory=set)
    unused_values: list[tuple[str, Any]] = field(default_factory=list)  # each with its name
    notes: set[str] = field(default_factory=set)
    nulls_are_padding: bool = False  # a table gave the record its neighbours' fields, as nulls
    asks: bool = False  # the record is a prompt to generate from, so it needs no answer
    is_sampled: bool = False  # the objective samples its own answers to it
    allows_empty_prompt: bool = False  # an environment adds to it
    passes_columns: bool = False  # a function of the user's gets the record's unused fields
    default_system: str = ""  # for a conversation that has no system prompt
    every_tool_turn: bool = True  # if not, a conversation with tools trains only its last turn
    is_of_an_earlier_run: bool = False  # the run began with data version 1 or 2
    folder: str = ""  # where the paths of its images start
    remote: str = ""  # its file's name, if that is not a local file
    image_hosts: tuple[str, ...] = ()
    has_images: bool = False  # its source has, so a mark in its text stands for one
    lists_files: bool = False  # it is of a folder's metadata file, whose file_name is an image
    prompt_is_image: bool = False  # its source has images and answers, and no other prompt

    def ignores(self, scope: str, name: str) -> bool:
        if name == "data.system":  # This template is left over only beside plain text.
            return True
        return name in self.ignored or scope + name in self.ignored

    def note_unused(self, fields: Fields, scope: str) -> None:
        for name, value in fields.items():
            if not _is_blank(value) and not self.ignores(scope, name):
                self.unused.add(scope + fields.as_written(name))
                self.unused_values.append((scope + fields.as_written(name), value))

    def set_aside(self, fields: Fields, names: Iterable[str]) -> None:
        """Removes these fields from a record, and notes them as unused."""
        removed = Fields({name: fields.pop(name) for name in names if name in fields})
        removed.written = fields.written
        self.note_unused(removed, RECORD)

    def check_unused(self, fields: Fields, scope: str) -> None:
        """Notes the fields that a reader has left. One that changes what is trained is an error."""
        if not fields:
            return
        for name, value in fields.items():
            if _is_blank(value) or self.ignores(scope, name):
                continue
            if reason := _why_it_matters(scope, name, value):
                path = brief(scope + fields.as_written(name), 60)
                raise RecordError(
                    f"{path} {reason}. To train without it, add {path} to data.ignore_fields"
                )
        self.note_unused(fields, scope)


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
    """Returns why leaving this field out would train the wrong thing, or None if it would not."""
    if (kind := media.kind_named(name)) and not media.is_empty(value):
        if kind in ("audio", "video"):
            return f"holds {kind}, which can't be trained on"
        return "holds images that are neither in a user's message nor in the record's image column"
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
