"""What a case is, and what its function is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.backends.runtime import Runtime

Figures = dict[str, Any]


@dataclass(frozen=True)
class Case:
    run: Callable[["Trial"], None]
    about: str
    model: dict[str, Any] = field(default_factory=dict)  # a config.json, or a model with images
    keys: dict[str, Any] = field(default_factory=dict)  # of a run's config
    ranks: int = 1
    seconds: float = 300  # after which it is killed
    keeps_trunks: bool = False
    is_traced: bool = False  # even in a rehearsal. Tracing takes most of a case's time.
    timed_on: str | None = None  # the name of its work. A case that is timed runs alone.
    goal: int | None = None  # in tokens a second, on one H100
    peer: str | None = None  # the case that times PEFT on the same work
    vllm: str | None = None  # the case that times vLLM on the same work
    generates: bool = False  # its rate is of generated tokens
    samples: bool = False  # it is timed on steps that sample their answers, and train on them
    is_ours: bool = True  # a peer's failure is reported, and does not fail the check


@dataclass(frozen=True)
class Trial:
    """One rank's run of a case."""

    case: Case
    runtime: Runtime
    folder: Path  # for scratch files, shared by the ranks
    # Adds figures to the report at once. The case fails if `problems` has any.
    note: Callable[[Figures], None]
    is_rehearsal: bool = False
    layers: int | None = None  # of a model that is timed, in place of its own
