"""The training loop. It is the same on every device, in every layout and for every objective."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.checkpoint.history import Progress, Row
from finetune.config.schema import Config
from finetune.data.packing import scramble
from finetune.engine.engine import Engine
from finetune.engine.optimizer import Optimizer
from finetune.errors import NonFinite, NothingToLearn, RolloutFailed, warning_on_failure
from finetune.inference.losses import Scores
from finetune.objectives.objective import Objective
from finetune.run.monitor import Monitor, Work
from finetune.run.saving import Checkpointer
from finetune.training.evaluator import Evaluator
from finetune.training.job import Job
from finetune.training.out_of_memory import recomputing_until_it_fits
from finetune.training.schedule import rates_at
from finetune.training.steps import Step, StepSource
from finetune.training.stopping import StopRequest, has_stalled
from finetune.training.validation import Answers
from model.loss import Counts

_MOST_UNREAD_STEPS = 100  # so that a run that diverges is stopped, however seldom it logs
_SMALLEST_LOSS_SCALE = 2**-10  # below it, an overflow is not the scale's fault
_NAMED_SAMPLES = 12
_MAY_CHANGE = "Until the run is past that step, its data, optim.* and max_norm may change."


class Diverged(NonFinite):
    """A loss or a gradient is not finite. Every rank raises this at the same step."""


@dataclass(frozen=True)
class Ending:
    step: int
    stopped_by: int = 0  # a signal's number, if the run ended early


@dataclass
class Loop:
    """Trains step after step, and logs, saves and evaluates when those are due."""

    config: Config
    job: Job
    source: StepSource
    stepper: Stepper
    evaluator: Evaluator
    checkpointer: Checkpointer
    monitor: Monitor | None  # on rank 0 only
    evaluations: list[Progress]  # of the whole run
    start_up_seconds: dict[str, float]  # the tower's and the objective's, for the first logged row
    progress: Progress  # up to the latest step that was read
    train_loss: float | None = None  # of that step
    _unread: list[PendingStep] = field(default_factory=list)
    _started: float = 0.0  # when the first of those began

    def run(self, stop: StopRequest) -> Ending:
        """Trains up to the last step, a signal or an early stop. A collective."""
        try:
            return self._run(stop)
        except RolloutFailed as failure:  # on every rank alike, and between two steps
            is_hopeless = isinstance(failure, NothingToLearn)
            if self._unread:  # a run that will resume logs the same steps as an unbroken one
                self._read_and_log(logs=is_hopeless, evaluation_owed=False)
            step = self.progress.step
            if not step or self.config.no_ckpt or is_hopeless:
                raise
            if self.checkpointer.saved_step < step:
                self.checkpointer.save(self.progress)
            self.checkpointer.finish(self.progress)
            failure.args = (f"{failure}\nStep {step:,} is saved. The same command resumes there.",)
            raise

    def _run(self, stop: StopRequest) -> Ending:
        config = self.config
        engine = self.stepper.engine
        last = self.stepper.steps
        if self.progress.evaluation_owed:
            self._evaluate()
        if has_stalled(config, self.evaluations):
            self.checkpointer.finish(self.progress)
            return Ending(self.progress.step)

        signal = 0
        self._started = time.perf_counter()
        for step in self.source.steps(self.job, engine, self.stepper.objective, self.progress.step):
            self._unread.append(self.stepper.train(step))

            is_last = step.number == last
            signal, asked_to_save = (0, False) if is_last else self._requests(stop)
            is_final = is_last or signal != 0
            logs = is_last or _is_due(step.number, config.log_freq)
            evaluates = is_last or _is_due(step.number, config.eval_freq)
            saves = is_final or asked_to_save or _is_due(step.number, config.ckpt_freq)
            if logs or evaluates or saves or len(self._unread) == _MOST_UNREAD_STEPS:
                self._read_and_log(logs, evaluates and self.evaluator.has_work)
                if saves:  # first, since an evaluation may take long, or fail
                    self.checkpointer.save(self.progress)
                # After a signal there may be only seconds left, so the resumed run evaluates.
                if self.progress.evaluation_owed and not signal:
                    self._evaluate()
                self._started = time.perf_counter()

            self.checkpointer.raise_if_failed()
            if signal:
                break
            if evaluates and has_stalled(config, self.evaluations):
                if self.checkpointer.saved_step < step.number:
                    self.checkpointer.save(self.progress)
                break
        self.checkpointer.finish(self.progress)
        return Ending(self.progress.step, stopped_by=signal)

    def _requests(self, stop: StopRequest) -> tuple[int, bool]:
        """Returns any rank's stop signal, and whether rank 0 asks to save. A collective.

        One number carries both. A signal may mask the request, but a signal saves anyway.
        """
        local = 2 * stop.signal_number() + self.checkpointer.wants_to_save()
        signal, saves = divmod(self.stepper.runtime.max_over_ranks(local), 2)
        return signal, bool(saves)

    def _read_and_log(self, logs: bool, evaluation_owed: bool) -> None:
        """Waits for the unread steps, raises if one diverged, and logs the last if `logs`."""
        steps, self._unread = self._unread, []
        results = [self.stepper.read(step) for step in steps]
        for result in results:
            if result.diverged:  # on every rank alike
                self.stepper.rewind_to(result)
                newest = self.checkpointer.step_diverged(result.step.number)
                raise Diverged(_diagnose_step(result, newest) + self._float16_remedy())
        self.train_loss = results[-1].scores.loss
        self.progress = Progress(steps[-1].number, None, evaluation_owed)
        if not self.monitor:
            return
        work = Work(
            steps=len(results),
            seconds=time.perf_counter() - self._started,
            tokens=sum(step.counts.tokens for step in steps),
            flops=sum(
                self.job.plan.flops(each.computed_tokens, each.step.computed_targets, each.pairs)
                for each in results
            ),
        )
        self.monitor.add_work(work)
        if logs:
            row = self._row(results[-1], work)
            for key in steps[-1].figures:
                if key.endswith("_seconds") and "/" not in key:  # which a user's own figures have
                    row[key] = fmean(step.figures[key] for step in steps)  # as step_seconds is
            row |= self.start_up_seconds
            row["step_seconds"] += sum(self.start_up_seconds.values()) / work.steps
            self.start_up_seconds = {}
            self.monitor.train(row)
            self.monitor.rollouts(steps[-1].rollouts)

    def _float16_remedy(self) -> str:
        """Returns a line to add to a divergence's message, if the run computes in float16."""
        if self.job.plan.blueprint.dtype != torch.float16:
            return ""
        wider = "float32" if self.stepper.runtime.backend.lacks_bfloat16 else "bfloat16"
        return f"\nThe likeliest cause is that this model overflows float16. Set dtype: {wider}."

    def _row(self, result: StepResult, work: Work) -> Row:
        step = result.step
        row = {
            "step": step.number,
            "loss": result.scores.loss,
            **self.stepper.objective.logged_metrics(result.scores.metrics),
            **step.figures,
            **self.stepper.balance_figures(step),
            "lr": step.lr,
            "grad_norm": result.grad_norm if math.isfinite(result.grad_norm) else None,
            "epoch": step.epoch,
            "tokens": step.counts.tokens,
            "computed_tokens": result.computed_tokens,
            "target_tokens": step.counts.targets,
            "flops": work.flops / work.steps,
            "step_seconds": work.seconds / work.steps,
        }
        if self.stepper.optimizer.scales_loss:
            row |= self.stepper.optimizer.counters()
        return row

    def _evaluate(self) -> None:
        """Computes the validation loss, generates answers, and reports both. A collective."""
        step = self.progress.step
        scores = self.evaluator.scores(step)
        if scores and not math.isfinite(scores.loss):
            newest = self.checkpointer.evaluation_diverged(step)
            raise Diverged(_diagnose_evaluation(step, newest) + self._float16_remedy())
        started = time.perf_counter()
        samples, answers = self.evaluator.answers(step)
        score = None
        if scores:
            runtime = self.stepper.runtime
            score = runtime.from_rank0(lambda: self._report(step, scores, answers, started))
        if self.monitor:
            with warning_on_failure(f"The sample answers of step {step} are left out."):
                self.monitor.samples(step, samples)
        self.progress = Progress(step, scores.loss if scores else None, False, score)
        if scores:
            self.evaluations.append(self.progress)
        self.checkpointer.evaluated(self.progress)

    def _report(self, step: int, scores: Scores, answers: Answers, started: float) -> float | None:
        """Scores the answers, which were begun at `started`. Returns the first metric's value."""
        assert self.monitor
        findings = self.evaluator.findings(step, scores, answers)
        figures = self.stepper.objective.derived_metrics(scores.loss)
        task = findings.row | ({"score_seconds": time.perf_counter() - started} if answers else {})
        self.monitor.measurements(findings.measurements)
        self.monitor.rollouts(findings.rollouts)
        self.monitor.evaluation(step, self.train_loss, scores, figures, task)
        return task.get("score")


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass(frozen=True)
class PendingStep:
    """A step that the device may still be working on. Its tensors are sums over all ranks."""

    number: int
    epoch: float
    lr: float
    counts: Counts
    computed_targets: int
    locate: Callable[[Sequence[int]], list[str]]
    samples: Sequence[Sequence[int]]  # the samples' numbers in each micro-batch
    totals: Tensor  # see `_split_totals`
    loads: Tensor | None  # the tokens that each expert got, if the model has any
    aux_loss: Tensor | None  # the load-balancing loss, if the run has one
    status: Tensor  # (2,): 1 unless this step or an earlier one diverged, and its loss scale
    figures: Row
    rollouts: list[Row]


@dataclass(frozen=True)
class StepResult:
    """What the host reads of a step, once the device has finished it."""

    step: PendingStep
    scores: Scores
    grad_norm: float
    computed_tokens: int
    pairs: float  # query-key pairs in attention, for the FLOP count
    loss_scale: float
    diverged: bool  # this step or an earlier one, so the run must end
    has_finite_loss: bool
    suspects: list[str]  # if it diverged, where the samples that may be the cause came from


def _split_totals(totals: Tensor, microbatches: int) -> tuple[Tensor, Tensor, Tensor]:
    """Splits the vector that one all-reduce sums for a step.

    Returns the gradient's squared norm, the computed tokens and attended pairs as (2,), and the
    losses and metrics as (micro-batches, 1 + metrics).
    """
    return totals[0], totals[1:3], totals[3:].view(microbatches, -1)


class Stepper:
    """Runs optimizer steps without waiting for the device, and reads their results later."""

    def __init__(self, config: Config, engine: Engine, objective: Objective, steps: int) -> None:
        self.config = config
        self.engine = engine
        self.runtime = engine.runtime
        self.objective = objective
        self.steps = steps
        self.optimizer = Optimizer(engine, config.optim, config.max_norm)
        self._healthy = self.runtime.device.upload(torch.ones(1))  # 0 once a step has diverged

    def train(self, step: Step) -> PendingStep:
        """Accumulates gradients over the step's micro-batches, and applies them. A collective."""
        normaliser = self.objective.normaliser(step.counts)
        upload = self.runtime.device.upload
        loss_scale = self.optimizer.loss_scale
        scale = upload(torch.tensor([1 / normaliser]))[0] * loss_scale

        schedule = self.objective.before_step(step.schedule)

        def forward_and_backward() -> Tensor:
            self._seed_dropout(step.number)
            extra = self.objective.extra_pass(schedule)
            return self.engine.train(schedule, self.objective, scale, extra, loss_scale)

        rows = recomputing_until_it_fits(self.config, self.engine, forward_and_backward)
        samples: Sequence[Sequence[int]] = [range(step.counts.samples)]
        if not self.engine.settings.graph_per_microbatch:  # each rank fills in its own rows
            samples = step.schedule.samples
            after = len(samples) - step.schedule.first - len(rows)
            rows = F.pad(rows, (0, 0, step.schedule.first, after))

        work = torch.zeros(2)
        if self.engine.reports_losses:
            work = work.new_tensor([step.schedule.computed_tokens, step.schedule.attended_pairs])
        local = [self.optimizer.squared_norm()[None], upload(work), rows.flatten()]
        balance = self.engine.balance
        loads = [balance.local_loads()] if balance else []
        totals = self.runtime.sum_over_ranks(torch.cat(local + loads))
        summed_loads = None
        if balance:
            totals, summed_loads = totals.split([sum(map(len, local)), len(loads[0])])
        squared_norm, _, rows = _split_totals(totals, len(samples))
        loss = rows[:, 0].sum()
        finite = (loss + squared_norm).abs() < math.inf
        # The host may learn of a divergence many steps later. Until then no step is applied, so
        # the weights stay those of the last good step.
        can_continue = finite
        if self.optimizer.scales_loss:  # fp16 skips a step that overflows, and halves the scale
            can_halve = self.optimizer.loss_scale / 2 > _SMALLEST_LOSS_SCALE
            can_continue = finite | ((loss.abs() < math.inf) & can_halve)
        self._healthy = self._healthy * can_continue.float()
        status = torch.cat([self._healthy, self.optimizer.loss_scale[None]])
        rates = rates_at(self.config.optim, step.number, self.steps)
        self.optimizer.step(squared_norm.sqrt(), finite & (self._healthy[0] > 0), rates)
        self.runtime.end_graph()
        return PendingStep(
            step.number,
            step.epoch,
            rates.lr,
            step.counts,
            step.counts.targets - step.skipped_targets,
            step.locate,
            samples,
            totals,
            summed_loads,
            balance.aux_loss if balance else None,
            status,
            step.figures,
            step.rollouts,
        )

    def _seed_dropout(self, number: int) -> None:
        """Seeds dropout from the step's number, so that a resumed run draws the same masks."""
        rank = np.array([self.engine.sharding.dropout_rank])
        unsigned = int(scramble(rank, self.config.seed, number)[0])
        self.runtime.seed(unsigned >> 1)

    def read(self, step: PendingStep) -> StepResult:
        """Waits for the step's results. Nothing within a step waits."""
        squared_norm, work, rows = _split_totals(step.totals.cpu().double(), len(step.samples))
        computed_tokens, pairs = work.tolist()
        healthy, loss_scale = step.status.tolist()
        losses = zip(step.samples, rows[:, 0].tolist(), strict=True)
        non_finite = [numbers for numbers, loss in losses if not math.isfinite(loss)]
        suspects = []
        if not healthy:
            for numbers in non_finite or [range(step.counts.samples)]:
                suspects += step.locate(numbers)
        return StepResult(
            step=step,
            scores=Scores.of(self.objective, step.counts, rows.sum(0).tolist()),
            grad_norm=squared_norm.sqrt().item(),
            computed_tokens=round(computed_tokens),
            pairs=pairs,
            loss_scale=loss_scale,
            diverged=not healthy,
            has_finite_loss=not non_finite,
            suspects=suspects,
        )

    def balance_figures(self, step: PendingStep) -> Row:
        """Returns what a step's row says of its experts, once `read` has waited for it."""
        balance = self.engine.balance
        if balance is None or step.loads is None:
            return {}
        figures = balance.figures(step.loads.cpu().double(), self.engine.layout.expert)
        return figures if step.aux_loss is None else figures | {"aux_loss": step.aux_loss.item()}

    def rewind_to(self, diverged: StepResult) -> None:
        """Restores the state from just before that step. Only the loss scale has moved since."""
        counters = self.optimizer.counters()
        self.optimizer.load_counters(counters | {"loss_scale": diverged.loss_scale})


def _diagnose_step(result: StepResult, newest: Path | None) -> str:
    """Explains a divergence. `newest` is the checkpoint that the same command would resume."""
    what = "gradient" if result.has_finite_loss else "loss"
    places = list(dict.fromkeys(result.suspects))
    named = "; ".join(places[:_NAMED_SAMPLES])
    if len(places) > _NAMED_SAMPLES:
        named += f"; and {len(places) - _NAMED_SAMPLES} more"
    problem = (
        f"Step {result.step.number} has a non-finite {what}, so it was not applied. "
        f"Its samples: {named}."
    )
    if newest is None:
        return f"{problem} Fix or remove them, lower optim.lr, or use dtype: bfloat16 or float32."
    return (
        f"{problem}\nThe run is saved in {newest}. Fix or remove those samples, or use "
        "dtype: bfloat16 or float32, and run the same command. If the loss had been rising, lower "
        f"optim.lr instead, and remove the checkpoints saved since it began to. {_MAY_CHANGE}"
    )


def _diagnose_evaluation(step: int, newest: Path | None) -> str:
    problem = f"The evaluation loss at step {step} is non-finite."
    if step == 0:
        return f"{problem} Check the model with `finetune verify`, or use dtype: float32."
    if newest is None:
        return f"{problem} Lower optim.lr, or use dtype: float32."
    return (
        f"{problem} Lower optim.lr or use dtype: float32, and run the same command "
        f"to resume from {newest}. {_MAY_CHANGE}"
    )
