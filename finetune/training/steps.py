"""Where a run's steps come from: the token cache, or any other source of samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from finetune.batching.scheduler import BatchSchedule
from finetune.checkpoint.history import Row
from finetune.data.dataset import Dataset
from finetune.data.packing import Pack
from finetune.engine.engine import Engine
from finetune.objectives.objective import Objective, counts_of
from finetune.training.evaluator import Evaluator
from finetune.training.job import Job, RunFiles
from finetune.training.validation import HeldOut
from model.loss import Counts
from model.sample import Sample


@dataclass(frozen=True)
class Step:
    """One optimizer step's data."""

    number: int  # from 1
    schedule: BatchSchedule  # this rank's micro-batches
    counts: Counts  # over all ranks
    epoch: float  # how much of the data has been seen, this step included
    # Says where the samples with these numbers came from, for the message about a divergence.
    locate: Callable[[Sequence[int]], list[str]]
    # A source that samples answers has figures for the step's row, and some of the answers.
    figures: Row = field(default_factory=dict)
    rollouts: list[Row] = field(default_factory=list)
    skipped_targets: int = 0  # of those counted, which have no gradient and are not computed

    @staticmethod
    def of(
        number: int, samples: list[Sample], job: Job, engine: Engine, objective: Objective
    ) -> "Step":
        """Schedules the samples of a whole step. Every rank must give the same ones."""
        objective.require_values(samples)
        counts = Counts.of(samples)
        if not counts.targets:
            raise ValueError(f"Step {number} has no target to train on.")
        schedule = job.workload.scheduler.schedule(samples, engine.sharding.data_rank)
        return Step(number, schedule, counts, number / job.steps, _by_number)


def _by_number(numbers: Sequence[int]) -> list[str]:
    return [f"sample {number + 1}" for number in numbers]


class StepSource(ABC):
    """Supplies a run's steps. The loop asks for one only after it has applied the one before."""

    name: str  # a run records it, and resumes under no other
    # The most tokens in a sample, unless the steps are those of the config's data. The planner
    # then leaves room for the worst case.
    longest_sample: int | None = None

    def prepare(self, data: Dataset, files: RunFiles, packs_per_step: int) -> None:  # noqa: B027
        """Opens and checks what it needs, before any weights load. Rank 0 only."""

    def evaluator(
        self, job: Job, engine: Engine, objective: Objective, held_out: HeldOut | None
    ) -> Evaluator:
        """Returns what evaluates the run. Only rank 0 has `held_out`. A collective."""
        return Evaluator(job, engine, objective, held_out)

    @abstractmethod
    def steps(self, job: Job, engine: Engine, objective: Objective, done: int) -> Iterator[Step]:
        """Yields steps `done + 1` to `job.steps`, on every rank. It may run the engine."""


class DataSteps(StepSource):
    """Reads each step from the token cache, in a thread, while the one before it trains."""

    name = "data"

    def steps(self, job: Job, engine: Engine, objective: Objective, done: int) -> Iterator[Step]:
        steps = self._read(job, engine.sharding.data_rank, objective, done)
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(next, steps, None)
            while step := upcoming.result():
                upcoming = reader.submit(next, steps, None)
                yield step

    def _read(self, job: Job, data_rank: int, objective: Objective, done: int) -> Iterator[Step]:
        epoch_tokens = sum(part.tokens for part in job.data.train)
        seen = 0
        for number, packs in enumerate(job.data.step_packs(job.packs_per_step), 1):
            seen += sum(pack.tokens for pack in packs)
            if number > done:
                samples = objective.samples_of(packs)
                objective.require_values(samples)
                pack_sizes = [len(pack.rows) for pack in packs]
                schedule = job.workload.scheduler.schedule(samples, data_rank, pack_sizes)
                locate = partial(_files_and_lines, packs)
                yield Step(number, schedule, counts_of(packs), seen / epoch_tokens, locate)


def _files_and_lines(packs: list[Pack], numbers: Sequence[int]) -> list[str]:
    places = []
    first = 0
    for pack in packs:
        is_named = np.isin(first + np.arange(len(pack.rows)), numbers)
        places += replace(pack, rows=pack.rows[is_named]).places()
        first += len(pack.rows)
    return places
