"""The keys under `data`."""

import io
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, Strict

from finetune.config.section import Section
from finetune.config.values import (
    AnyCase,
    EmptyIsDefault,
    Number,
    Switch,
    Text,
    Texts,
    Verbatim,
)
from finetune.errors import UserError, brief, nearest

COLUMNS = (
    "messages",
    "tools",
    "system",
    "prompt",
    "input",
    "completion",
    "chosen",
    "rejected",
    "reasoning",
    "text",
    "role",
    "content",
    "keep",
)
TEMPLATES = ("system", "prompt", "completion")
# The keys that say how records are read. Commands without a config take them as flags.
READING_KEYS = (
    *TEMPLATES,
    "columns",
    "map",
    "ignore_fields",
    "ignore_files",
    "encoding",
    "header",
    "split_lines",
    "on_error",
)

Sources = Annotated[Text | Annotated[list[Any], Strict()], EmptyIsDefault]


@dataclass(frozen=True)
class InstructConfig(Section):
    """How conversations are trained."""

    shuffle: Switch = True
    """Shuffle data.instruct_data in each epoch."""
    dynamic_chunk_fn_call: Switch = True
    """If false, only the last turn of a conversation that lists tools is trained."""


@dataclass(frozen=True)
class DataConfig(Section):
    """What to train and evaluate on."""

    data: Sources = ""
    """Training sources, usually plain text. This or data.instruct_data is required."""
    shuffle: Switch = True
    """Shuffle data.data in each epoch."""
    instruct_data: Sources = ""
    """Training sources, usually conversations."""
    eval_instruct_data: Sources = ""
    """Evaluation sources, usually conversations."""
    eval_data: Sources = ""
    """Plain-text evaluation sources."""
    eval_fraction: Annotated[Number, Field(ge=0, le=0.9)] = 0.0
    """The share of training samples to hold out for evaluation, up to 0.9."""
    instruct: InstructConfig = field(default_factory=InstructConfig)
    columns: Annotated[dict[Verbatim, Verbatim], EmptyIsDefault] = field(default_factory=dict)
    """Your names for the records' fields, as in --data.columns.prompt question."""
    prompt: Text | None = None
    """Makes each record's prompt from text with {column} in it, or from constant text."""
    completion: Text | None = None
    """Makes each record's answer in the same way."""
    system: Text | None = None
    """Makes each conversation's system prompt in the same way."""
    map: Text | None = None
    """A function, as file.py:name or module:name, from a record to a record, a list or None."""
    ignore_fields: Annotated[Texts, EmptyIsDefault] = field(default_factory=list)
    """Fields to leave out. Any other text that would go unused stops the run."""
    ignore_files: Annotated[Texts, EmptyIsDefault] = field(default_factory=list)
    """Files of a folder, or sheets of a workbook, to leave out: names, or patterns with *."""
    encoding: Text = "utf-8"
    """The encoding of text files that have no byte-order mark, such as cp1252."""
    header: Switch = True
    """If false, a table's first row is a record, and its columns are column_1, column_2..."""
    split_lines: Switch = False
    """Make a record of each line of a .txt or .md document, and not one of the whole file."""
    train_on_prompts: Switch | Annotated[Literal["messages"], AnyCase] = False
    """Train a conversation's prompts too. With messages, not where a prompt has a completion."""
    on_error: Annotated[Literal["stop", "skip"], AnyCase] = "stop"
    """What to do about a faulty record. Both choices list its file, line and cause."""
    max_bad_share: Annotated[Number, Field(ge=0, le=1)] = 1.0
    """Stop if more than this share of a source's records is skipped, as bad or as too long."""
    too_long: Annotated[Literal["truncate", "skip", "stop"], AnyCase] = "stop"
    """What to do about a conversation longer than seq_len. Plain text is split."""

    def __post_init__(self) -> None:
        for name in self.columns:
            if name not in COLUMNS:
                suggestion = nearest(name, COLUMNS)
                raise UserError(f"data.columns.{brief(name)} is not a field. {suggestion}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(
                f"data.encoding: {brief(self.encoding, 40)} is not a text encoding. "
                "Give one of Python's names, such as cp1252, cp1250, shift_jis or utf-16-le."
            ) from None

    @property
    def has_eval(self) -> bool:
        return bool(self.eval_instruct_data or self.eval_data or self.eval_fraction)
