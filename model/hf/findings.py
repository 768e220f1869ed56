"""What the start-up proof found out about an architecture."""

import re
from dataclasses import dataclass, field
from typing import Literal

FOREST = "shardtune"  # our attention and our experts, in transformers' registries


@dataclass(frozen=True)
class Findings:
    # These two list modules by their `pattern`.
    linears: list[str]  # called, and plainly linear
    read: list[str]  # other code reads their weight, so it is held as transformers would hold it
    # By a module's pattern, those of its linear children that it calls on one and the same input.
    fusable: dict[str, list[str]] = field(default_factory=dict)

    attention: str = FOREST  # or one of transformers' own
    sharing: Literal["trees", "packs", "samples"] = "trees"
    reason: str | None = None  # why there is no more sharing
    chunks_head: bool = True
    blocks_are_independent: bool = True
    caches: bool = True
    static_shapes: bool = True
    keeps_trunks: bool = False
    context_fault: str | None = None  # why ranks can't split its tokens


def pattern(name: str) -> str:
    """Returns a module's name with * for the number of its block and of its expert."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def is_listed_expert(name: str) -> bool:
    """Returns whether a module lies in one of a list of experts, which only some tokens reach."""
    return re.search(r"experts?[._]\d+\.", name) is not None
