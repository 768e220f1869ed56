"""One step: forward and backward over its passes, and then the update."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.config.schema import Config
from finetune.data.packing import Pack, scramble
from finetune.inference.evaluation import Scores
from finetune.parallel.engine import Engine
from finetune.parallel.optimizer import Optimizer
from finetune.parallel.passes import counts_of
from finetune.training.out_of_memory import recomputing_until_it_fits
from finetune.training.schedule import rates_at
from finetune.training.steps import Step
from model.objective import Objective

_SMALLEST_LOSS_SCALE = 2**-10  # below it, an overflow is not the scale's fault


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
    packs_by_pass: list[list[Pack]]
    totals: Totals
    standing: Tensor  # 1 unless this step or an earlier one diverged, and the step's loss scale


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
    loss_scale: float
    diverged: bool  # this step or an earlier one, so the run must end
    diverged_packs: list[Pack]  # those whose loss is not finite


class Stepper:
    def __init__(self, config: Config, engine: Engine, objective: Objective, steps: int) -> None:
        self.config = config
        self.engine = engine
        self.runtime = engine.runtime
        self.objective = objective
        self.steps = steps
        self.optimizer = Optimizer(engine, config.optim, config.max_norm)
        self._sound = self.runtime.device.upload(torch.ones(1))  # 0 once a step has diverged

    def train(self, step: Step) -> PendingStep:
        normaliser = self.objective.normaliser(counts_of(step.packs))
        upload = self.runtime.device.upload
        scale = upload(torch.tensor([1 / normaliser]))[0] * self.optimizer.loss_scale

        def run_passes() -> Tensor:
            self._seed_dropout(step.number)
            return self.engine.train(step.passes, self.objective, scale)

        own_rows = recomputing_until_it_fits(self.config, self.engine, run_passes)
        packs_by_pass = [step.packs]
        by_pass = own_rows
        if not self.engine.settings.graph_a_pass:
            packs_by_pass = step.passes.packs
            after = len(packs_by_pass) - step.passes.first - len(own_rows)
            by_pass = F.pad(own_rows, (0, 0, step.passes.first, after))

        own = Totals.join(by_pass, self.optimizer.squared_norm(), upload(self._own_work(step)))
        totals = Totals(self.runtime.sum_over_ranks(own), passes=len(by_pass))
        finite = (totals.losses.sum() + totals.squared_norm).abs() < math.inf
        # The host may hear of a divergence many steps later. Until then no step is applied, so
        # the weights that it finds are the last good step's.
        can_go_on = finite
        if self.optimizer.scales_loss:
            can_go_on = finite | self._is_mere_overflow(totals)
        self._sound = self._sound * can_go_on.float()
        standing = torch.cat([self._sound, self.optimizer.loss_scale[None]])
        rates = rates_at(self.config.optim, step.number, self.steps)
        self.optimizer.step(totals.squared_norm.sqrt(), finite & (self._sound[0] > 0), rates)
        self.runtime.end_graph()
        return PendingStep(
            number=step.number,
            epoch=step.epoch,
            lr=rates.lr,
            packs=step.packs,
            packs_by_pass=packs_by_pass,
            totals=totals,
            standing=standing,
        )

    def _is_mere_overflow(self, totals: Totals) -> Tensor:
        """Of a step that is not finite. fp16 skips such a step, and halves its loss scale."""
        can_halve = self.optimizer.loss_scale / 2 > _SMALLEST_LOSS_SCALE
        return (totals.losses.sum().abs() < math.inf) & can_halve

    def rewind_to(self, diverged: StepResult) -> None:
        """To just before that step. Only the loss scale has moved since."""
        counters = self.optimizer.counters()
        self.optimizer.load_counters(counters | {"loss_scale": diverged.loss_scale})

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
        """Waits for the device. Nothing else in a step does, but for unstacked experts."""
        totals = Totals(step.totals.flat.cpu().double(), step.totals.passes)
        computed_tokens, attended_pairs = totals.work.tolist()
        sound, loss_scale = step.standing.tolist()
        targets = counts_of(step.packs).targets
        diverged = []
        for packs, loss in zip(step.packs_by_pass, totals.losses.tolist(), strict=True):
            if not math.isfinite(loss):
                diverged += packs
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
            loss_scale=loss_scale,
            diverged=not sound,
            diverged_packs=diverged,
        )
