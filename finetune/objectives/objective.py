"""The interface of an objective: a loss function, and what it needs of the run around it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.batching.scheduler import BatchSchedule, Scheduler
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.packing import Pack
from finetune.engine.engine import Engine
from finetune.parallel.layout import Layout
from finetune.run.folder import RunFolder
from finetune.tokenizer.image_processor import ImageProcessor
from finetune.weights.base import BaseModel
from model.kernels.divergence import Prediction
from model.loss import Counts, LossFunction
from model.sample import Sample


@dataclass(frozen=True)
class RunContext:
    """What an objective may use before the first step, and before a checkpoint is restored."""

    engine: Engine
    data: Dataset
    scheduler: Scheduler
    evaluation_scheduler: Scheduler
    layouts: list[Layout]  # of the model, and of any second one that the plan has
    most_keys: int  # that a token attends to
    steps_done: int
    folder: RunFolder | None  # on rank 0, unless the run only traces its graphs
    # Loads the model as the run began into the engine, where that is not the base. A collective.
    load_starting_point: Callable[[], None]


class Objective(LossFunction):
    """What a run minimises. A subclass writes its loss, and overrides the hooks that it needs."""

    name: str  # a run records it, and resumes under no other
    splits_samples = False  # its loss is a sum over targets, so a sample may span micro-batches
    is_cross_entropy = False  # so it can be stated in bits per byte
    # For a config that leaves them out: the most epochs, and what divides the learning rate.
    most_epochs = 10
    rate_divisor: tuple[float, str] | None = None  # with the reason for it

    def samples_of(self, packs: list[Pack]) -> list[Sample]:
        """Returns a sample for each row of the packs, with the groups and values that it reads."""
        return [sample for pack in packs for sample in pack.samples()]

    def check(self, config: Config, base: BaseModel) -> None:
        """Raises if it cannot serve the run, before the data is read. Rank 0 only."""

    def check_images(self, data: Dataset, processor: ImageProcessor) -> None:
        """Raises if it cannot serve data that has images. Rank 0 only."""

    def download(self) -> dict[str, Any]:
        """Fetches any weights it needs, and returns what resuming must not change. Rank 0 only."""
        return {}

    def start(self, run: RunContext) -> dict[str, float]:
        """Does its work before the first step, and returns the seconds to log. A collective."""
        return {}

    def infers(self, config: Config) -> bool:
        """Says whether the run has micro-batches without gradients, which compile apart."""
        return config.evaluates

    def before_step(self, schedule: BatchSchedule) -> BatchSchedule:
        """Returns the schedule with any values that only the engine can give. A collective."""
        return schedule

    def extra_pass(self, schedule: BatchSchedule) -> Iterator[Prediction] | None:
        """Yields a second model's prediction for each micro-batch, for `Outputs.extra`."""
        return None

    def logged_metrics(self, metrics: dict[str, float]) -> Mapping[str, float | None]:
        """Returns what a step's row shows of its metrics, which the normaliser has divided."""
        return metrics

    def derived_metrics(self, eval_loss: float) -> dict[str, float]:
        """Returns other ways to state an evaluation's loss, by name."""
        return {}


class OnPolicy(Objective):
    """An objective over answers that the model samples. The data's samples are only prompts."""

    splits_samples = True
    draws_padding = True  # the sampler may draw the head's rows that have no token, as in the loss

    def __init__(self, config: Config) -> None:
        self.config = config

    def samples_of(self, packs: list[Pack]) -> list[Sample]:
        """Returns the worst case for the planner: answers of max_tokens that differ at once."""
        objective = self.config.objective
        samples: list[Sample] = []
        for pack in packs:
            for cached in pack.samples():
                prompt = cached.ids[:-1]
                if objective.has_tools:  # their definitions are not in the cache
                    prompt = np.pad(prompt, (0, max(self.config.seq_len - len(prompt), 0)))
                is_answer = np.arange(len(prompt) + objective.max_tokens) >= len(prompt)
                for _ in range(objective.group_size):
                    answer = np.full(objective.max_tokens, len(samples))
                    samples.append(Sample(np.concatenate([prompt, answer]), is_answer))
        return samples

    def normaliser(self, counts: Counts) -> float:
        return counts.targets


def counts_of(packs: list[Pack]) -> Counts:
    """Counts what the packs hold, from the token cache's index alone."""
    return Counts(
        samples=sum(len(pack.rows) for pack in packs),
        tokens=sum(pack.tokens for pack in packs),
        targets=sum(pack.targets for pack in packs),
        groups=sum(len(pack.records()) for pack in packs if pack.has_groups),
    )
