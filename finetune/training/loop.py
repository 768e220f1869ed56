"""The training loop. It is the same on every device, in every layout and for every objective."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.checkpoint.history import Progress, Row
from finetune.config.schema import Config
from finetune.data.packing import scramble
from finetune.engine.engine import Engine
from finetune.engine.optimizer import Optimizer
from finetune.errors import NonFinite, warning_on_failure
from finetune.inference.losses import Scores
from finetune.inference.sampler import Answers
from finetune.objectives.objective import Objective
from finetune.run.monitor import Monitor, Work
from finetune.run.saving import Checkpointer
from finetune.training.evaluator import Evaluator
from finetune.training.job import Job
from finetune.training.out_of_memory import recomputing_until_it_fits
from finetune.training.schedule import rates_at
from finetune.training.steps import Step, StepSource
from finetune.training.stopping import StopRequest, has_stalled
from model.loss import Counts

_NAMED_SAMPLES = 12
_MAY_CHANGE = "Until the run is past that step, its data, optim.* and max_norm may change."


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
    counts: Counts
    locate: Callable[[Sequence[int]], list[str]]
    samples_by_pass: Sequence[Sequence[int]]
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
    attended_pairs: float
    loss_scale: float
    diverged: bool  # this step or an earlier one, so the run must end
    has_finite_loss: bool
    suspects: list[str]  # if it diverged, where the samples that may be the cause came from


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
        normaliser = self.objective.normaliser(step.counts)
        upload = self.runtime.device.upload
        scale = upload(torch.tensor([1 / normaliser]))[0] * self.optimizer.loss_scale

        def run_passes() -> Tensor:
            self._seed_dropout(step.number)
            extra = self.objective.extra_pass(step.schedule)
            return self.engine.train(step.schedule, self.objective, scale, extra)

        own_rows = recomputing_until_it_fits(self.config, self.engine, run_passes)
        samples_by_pass: Sequence[Sequence[int]] = [range(step.counts.samples)]
        by_pass = own_rows
        if not self.engine.settings.graph_per_microbatch:
            samples_by_pass = step.schedule.samples
            after = len(samples_by_pass) - step.schedule.first - len(own_rows)
            by_pass = F.pad(own_rows, (0, 0, step.schedule.first, after))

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
            counts=step.counts,
            locate=step.locate,
            samples_by_pass=samples_by_pass,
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
        if self.engine.reports_losses:
            work = [step.schedule.computed_tokens, step.schedule.attended_pairs]
            return torch.tensor(work, dtype=torch.float32)
        return torch.zeros(2)

    def read(self, step: PendingStep) -> StepResult:
        """Waits for the device. Nothing else in a step does, but for unstacked experts."""
        totals = Totals(step.totals.flat.cpu().double(), step.totals.passes)
        computed_tokens, attended_pairs = totals.work.tolist()
        sound, loss_scale = step.standing.tolist()
        losses = zip(step.samples_by_pass, totals.losses.tolist(), strict=True)
        non_finite = [numbers for numbers, loss in losses if not math.isfinite(loss)]
        suspects = []
        if not sound:
            for numbers in non_finite or [range(step.counts.samples)]:
                suspects += step.locate(numbers)
        return StepResult(
            number=step.number,
            epoch=step.epoch,
            lr=step.lr,
            scores=Scores.of(self.objective, step.counts, totals.by_pass.sum(0).tolist()),
            grad_norm=totals.squared_norm.sqrt().item(),
            tokens=step.counts.tokens,
            computed_tokens=round(computed_tokens),
            target_tokens=step.counts.targets,
            attended_pairs=attended_pairs,
            loss_scale=loss_scale,
            diverged=not sound,
            has_finite_loss=not non_finite,
            suspects=suspects,
        )


class Diverged(NonFinite):
    """Every rank raises it, at the same step."""


def diagnose_step(result: StepResult, newest: Path | None) -> str:
    """`newest` is the checkpoint that the same command would go on from."""
    what = "gradient" if result.has_finite_loss else "loss"
    places = list(dict.fromkeys(result.suspects))
    named = "; ".join(places[:_NAMED_SAMPLES])
    if len(places) > _NAMED_SAMPLES:
        named += f"; and {len(places) - _NAMED_SAMPLES} more"
    problem = (
        f"Step {result.number} has a non-finite {what}, so it was not applied. "
        f"Its samples: {named}."
    )
    if newest is None:
        return f"{problem} Mend or remove them, lower optim.lr, or use dtype: bfloat16 or float32."
    return (
        f"{problem}\nThe run is saved in {newest}. Mend or remove those samples, or use "
        "dtype: bfloat16 or float32, and run the same command. If the loss had been rising, lower "
        f"optim.lr instead, and remove the checkpoints saved since it began to. {_MAY_CHANGE}"
    )


def diagnose_evaluation(step: int, newest: Path | None) -> str:
    problem = f"The evaluation loss at step {step} is non-finite."
    if step == 0:
        return f"{problem} Check the model with `finetune verify`, or use dtype: float32."
    if newest is None:
        return f"{problem} Lower optim.lr, or use dtype: float32."
    return (
        f"{problem} Lower optim.lr or use dtype: float32, and run the same command "
        f"to go on from {newest}. {_MAY_CHANGE}"
    )


_MOST_UNREAD_STEPS = 100  # so that a run that diverges is stopped, however seldom it logs


@dataclass(frozen=True)
class Ending:
    step: int
    stopped_by: int = 0  # a signal's number, if the run ended early


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass
class Loop:
    config: Config
    job: Job
    source: StepSource
    stepper: Stepper
    evaluator: Evaluator
    checkpointer: Checkpointer
    monitor: Monitor | None  # on rank 0 only
    evaluations: list[Progress]  # of the whole run
    start_up_seconds: dict[
        str, float
    ]  # the objective's, by name. The first logged row counts them.
    train_loss: float | None = None  # of the latest step that was read

    def run(self, progress: Progress, stop: StopRequest) -> Ending:
        config = self.config
        engine = self.stepper.engine
        last = self.stepper.steps
        if progress.evaluation_owed:
            progress = self._evaluate(progress.step)
        if has_stalled(config, self.evaluations):
            self.checkpointer.finish(progress)
            return Ending(progress.step)

        signal = 0
        unread: list[PendingStep] = []
        started = time.perf_counter()
        for step in self.source.steps(self.job, engine, self.stepper.objective, progress.step):
            unread.append(self.stepper.train(step))

            is_last = step.number == last
            signal, asked_to_save = (0, False) if is_last else self._requests(stop)
            is_final = is_last or signal != 0
            logs = is_last or _is_due(step.number, config.log_freq)
            evaluates = is_last or _is_due(step.number, config.eval_freq)
            saves = is_final or asked_to_save or _is_due(step.number, config.ckpt_freq)
            if logs or evaluates or saves or len(unread) == _MOST_UNREAD_STEPS:
                self._read(unread, started, logs)
                owed = evaluates and self.evaluator.has_work
                progress = Progress(step.number, eval_loss=None, evaluation_owed=owed)
                if saves:  # first, since an evaluation may take long, or fail
                    self.checkpointer.save(progress)
                # After a signal there may be only seconds left, so the resumed run evaluates.
                if owed and not signal:
                    progress = self._evaluate(step.number)
                unread = []
                started = time.perf_counter()

            self.checkpointer.raise_if_failed()
            if signal:
                break
            if evaluates and has_stalled(config, self.evaluations):
                if self.checkpointer.saved_step < step.number:
                    self.checkpointer.save(progress)
                break
        self.checkpointer.finish(progress)
        return Ending(progress.step, stopped_by=signal)

    def _requests(self, stop: StopRequest) -> tuple[int, bool]:
        """Any rank's signal, and rank 0's wish to save, in one exchange between the hosts.

        A signal may hide the wish, but it saves too.
        """
        own = 2 * stop.signal_number() + self.checkpointer.wants_to_save()
        signal, wish = divmod(self.stepper.runtime.max_over_ranks(own), 2)
        return signal, bool(wish)

    def _read(self, steps: list[PendingStep], started: float, logs: bool) -> None:
        results = [self.stepper.read(step) for step in steps]
        for result in results:
            if result.diverged:  # on every rank alike
                self.stepper.rewind_to(result)
                newest = self.checkpointer.step_diverged(result.number)
                raise Diverged(diagnose_step(result, newest))
        self.train_loss = results[-1].scores.loss
        if not self.monitor:
            return
        work = Work(
            steps=len(results),
            seconds=time.perf_counter() - started,
            tokens=sum(result.tokens for result in results),
            flops=sum(
                self.job.plan.flops(
                    result.computed_tokens, result.target_tokens, result.attended_pairs
                )
                for result in results
            ),
        )
        self.monitor.add_work(work)
        if logs:
            row = self._row(results[-1], work)
            row |= self.start_up_seconds
            row["step_seconds"] += sum(self.start_up_seconds.values()) / work.steps
            self.start_up_seconds = {}
            self.monitor.train(row)

    def _row(self, result: StepResult, work: Work) -> Row:
        row = {
            "step": result.number,
            "loss": result.scores.loss,
            **result.scores.metrics,
            "lr": result.lr,
            "grad_norm": result.grad_norm if math.isfinite(result.grad_norm) else None,
            "epoch": result.epoch,
            "tokens": result.tokens,
            "computed_tokens": result.computed_tokens,
            "target_tokens": result.target_tokens,
            "flops": work.flops / work.steps,
            "step_seconds": work.seconds / work.steps,
        }
        if self.stepper.optimizer.scales_loss:
            row |= self.stepper.optimizer.counters()
        return row

    def _evaluate(self, step: int) -> Progress:
        scores = self.evaluator.scores()
        if scores and not math.isfinite(scores.loss):
            newest = self.checkpointer.evaluation_diverged(step)
            raise Diverged(diagnose_evaluation(step, newest))
        started = time.perf_counter()
        samples, answers = self.evaluator.answers(step)
        score = None
        if scores:
            runtime = self.stepper.runtime
            score = runtime.from_rank0(lambda: self._report(step, scores, answers, started))
        if self.monitor:
            with warning_on_failure(f"The sample answers of step {step} are left out."):
                self.monitor.samples(step, samples)
        progress = Progress(step, scores.loss if scores else None, False, score)
        if scores:
            self.evaluations.append(progress)
        self.checkpointer.evaluated(progress)
        return progress

    def _report(self, step: int, scores: Scores, answers: Answers, started: float) -> float | None:
        """Scores the answers, which were begun at `started`. Returns the first metric's value."""
        held_out = self.evaluator.held_out
        assert held_out and self.monitor
        metrics = held_out.scores(step, answers) if answers else []
        deciding = [own for own in metrics if own.figure == held_out.metrics[0].name]
        figures = self.stepper.objective.derived_metrics(scores.loss)
        task: Row = {f"eval_{own.figure}": own.value for own in metrics}
        if deciding:
            task |= {"metric": deciding[0].figure, "score": deciding[0].value}
        if answers:
            task["score_seconds"] = time.perf_counter() - started
        baselines = held_out.baselines() if step == 0 else []
        self.monitor.measurements([*held_out.losses(step, scores.by_row), *deciding, *baselines])
        self.monitor.evaluation(step, self.train_loss, scores, figures, task)
        return task.get("score")
