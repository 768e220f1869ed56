"""The keys under `data`."""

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
    shuffle: Switch = False
    """Shuffle data.data in each epoch."""
    instruct_data: Sources = ""
    """Training sources, usually conversations."""
    eval_instruct_data: Sources = ""
    """Evaluation sources, usually conversations. They need no_eval set to false."""
    eval_data: Sources = ""
    """Plain-text evaluation sources."""
    eval_fraction: Annotated[Number, Field(ge=0, le=0.9)] = 0.0
    """The share of training samples to hold out for evaluation, up to 0.9."""
    instruct: InstructConfig = field(default_factory=InstructConfig)
    columns: Annotated[dict[Verbatim, Verbatim], EmptyIsDefault] = field(default_factory=dict)
    """Your names for the records' fields, as in --data.columns.prompt question."""
    ignore_fields: Annotated[Texts, EmptyIsDefault] = field(default_factory=list)
    """Fields that are known to be unused, and so are not reported."""
    on_error: Annotated[Literal["stop", "skip"], AnyCase] = "stop"
    """What to do about a faulty record. Both choices list its file, line and cause."""
    max_bad_share: Annotated[Number, Field(ge=0, le=1)] = 1.0
    """Stop if more than this share of a source's records is skipped, as bad or as too long."""
    too_long: Annotated[Literal["truncate", "skip", "stop"], AnyCase] = "truncate"
    """What to do about a conversation longer than seq_len. Plain text is split."""

    def __post_init__(self) -> None:
        for name in self.columns:
            if name not in COLUMNS:
                suggestion = nearest(name, COLUMNS)
                raise UserError(f"data.columns.{brief(name)} is not a field. {suggestion}")

    @property
    def has_eval(self) -> bool:
        return bool(self.eval_instruct_data or self.eval_data or self.eval_fraction)
