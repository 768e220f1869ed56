"""One step: forward and backward over its passes, and then the update."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.config.schema import Config
from finetune.data.packing import Pack, scramble
from finetune.inference.evaluation import Scores
from finetune.parallel.engine import Engine
from finetune.parallel.optimizer import Optimizer
from finetune.parallel.passes import counts_of
from finetune.training.schedule import schedule
from finetune.training.steps import Step
from model.objective import Objective


@dataclass(frozen=True)
class Totals:
    """A step's figures, summed over all ranks in one collective."""

    flat: Tensor
    passes: int

    @staticmethod
    def join(by_pass: Tensor, squared_norm: Tensor, work: Tensor) -> Tensor:
        return torch.cat([squared_norm[None], work, by_pass.flatten()])

    @property
    def squared_norm(self) -> Tensor:
        return self.flat[0]

    @property
    def work(self) -> Tensor:
        """Computed tokens, and attended pairs."""
        return self.flat[1:3]

    @property
    def by_pass(self) -> Tensor:
        """A row for each pass: its loss, and then its metrics."""
        return self.flat[3:].view(self.passes, -1)

    @property
    def losses(self) -> Tensor:
        return self.by_pass[:, 0]


@dataclass(frozen=True)
class PendingStep:
    """A step that the device may still be working on."""

    number: int
    epoch: float
    lr: float
    packs: list[Pack]
    packs_by_pass: list[Pack | None]
    totals: Totals


@dataclass(frozen=True)
class StepResult:
    number: int
    epoch: float
    lr: float
    scores: Scores
    grad_norm: float
    tokens: int
    computed_tokens: int
    target_tokens: int
    flops: float
    packs: list[Pack]
    diverged_packs: list[Pack]  # those whose loss is not finite


class Stepper:
    def __init__(self, config: Config, engine: Engine, objective: Objective, steps: int) -> None:
        self.config = config
        self.engine = engine
        self.runtime = engine.runtime
        self.objective = objective
        self.steps = steps
        self.optimizer = Optimizer(engine, config.optim.weight_decay, config.max_norm)

    def train(self, step: Step) -> PendingStep:
        self._seed_dropout(step.number)
        normaliser = self.objective.normaliser(counts_of(step.packs))
        upload = self.runtime.device.upload
        scale = upload(torch.tensor([1 / normaliser]))[0] * self.optimizer.loss_scale
        by_pass = self.engine.train(step.passes, self.objective, scale)

        own = Totals.join(by_pass, self.optimizer.squared_norm(), upload(self._own_work(step)))
        totals = Totals(self.runtime.sum_over_ranks(own), passes=len(by_pass))
        finite = (totals.losses.sum() + totals.squared_norm).abs() < math.inf
        lr, beta1 = schedule(self.config.optim, step.number, self.steps)
        self.optimizer.step(totals.squared_norm.sqrt(), finite, lr, beta1)
        self.runtime.end_graph()
        return PendingStep(
            number=step.number,
            epoch=step.epoch,
            lr=lr,
            packs=step.packs,
            packs_by_pass=step.passes.packs,
            totals=totals,
        )

    def _seed_dropout(self, number: int) -> None:
        """From where the run stands alone, so that a resumed run draws the same masks."""
        rank = np.array([self.engine.sharding.dropout_rank])
        unsigned = int(scramble(rank, self.config.seed, number)[0])
        self.runtime.seed(unsigned >> 1)

    def _own_work(self, step: Step) -> Tensor:
        if self.engine.reports_passes:
            work = [step.passes.computed_tokens, step.passes.attended_pairs]
            return torch.tensor(work, dtype=torch.float32)
        return torch.zeros(2)

    def read(self, step: PendingStep) -> StepResult:
        """Waits for the device. Nothing else in a step does, but for the routing of experts."""
        totals = Totals(step.totals.flat.cpu().double(), step.totals.passes)
        computed_tokens, attended_pairs = totals.work.tolist()
        targets = counts_of(step.packs).targets
        diverged = []
        for pack, loss in zip(step.packs_by_pass, totals.losses.tolist(), strict=True):
            if pack is not None and not math.isfinite(loss):
                diverged.append(pack)
        return StepResult(
            number=step.number,
            epoch=step.epoch,
            lr=step.lr,
            scores=Scores.of(self.objective, step.packs, totals.by_pass.sum(0).tolist()),
            grad_norm=totals.squared_norm.sqrt().item(),
            tokens=sum(pack.tokens for pack in step.packs),
            computed_tokens=round(computed_tokens),
            target_tokens=targets,
            flops=self.engine.blueprint.flops(computed_tokens, targets, attended_pairs),
            packs=step.packs,
            diverged_packs=diverged,
        )
