"""What the checks before a run hand to it."""

from dataclasses import dataclass, field
from typing import Any

from finetune.data.dataset import Dataset
from finetune.planning.plan import Plan
from finetune.planning.workload import Workload
from finetune.run.folder import RunFolder
from finetune.run.progress import Checkpoint, Progress
from finetune.tokenizer.codec import Codec
from finetune.training.held_out import HeldOut
from finetune.training.score_budget import ScorePlan
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo


@dataclass(frozen=True)
class Job:
    """What every rank needs. The other ranks read neither the model nor the data files."""

    workload: Workload
    data: Dataset
    packs_per_step: int
    stats: dict[str, Any]  # of the data, for the run folder
    adapter_info: AdapterInfo
    # For the sample answers:
    prompts: list[list[int]]
    prompt_texts: list[str]
    stop_tokens: set[int]
    answer_tokens: int
    scoring: ScorePlan
    shared_tokens: int | None = None  # how many of its teacher's it has, if that has more
    reference_seconds: float = 0.0  # spent before the first step, which counts them

    @property
    def plan(self) -> Plan:
        return self.workload.plan

    @property
    def steps(self) -> int:
        return self.workload.steps


@dataclass(frozen=True)
class Start:
    """Where the run folder says that the job stands."""

    run_id: str
    resume: Checkpoint | None
    finished: int | None = None  # at this step
    evaluations: list[Progress] = field(default_factory=list)  # so far


@dataclass(frozen=True)
class RunFiles:
    """What only rank 0 has open."""

    folder: RunFolder
    base: BaseModel
    codec: Codec
    held_out: HeldOut
