"""The training loop. It is the same on every device, in every layout and for every objective."""

import math
import time
from dataclasses import dataclass

from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.errors import UserError
from finetune.run.checkpoint import Checkpointer, Progress
from finetune.run.metrics import Row
from finetune.run.monitor import Monitor, Work
from finetune.training.divergence import diagnose_evaluation, diagnose_step
from finetune.training.evaluator import Evaluator
from finetune.training.stepper import PendingStep, Stepper, StepResult
from finetune.training.steps import prefetched_steps
from finetune.training.stopping import StopRequest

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
    data: Dataset
    stepper: Stepper
    evaluator: Evaluator
    checkpointer: Checkpointer
    monitor: Monitor | None  # on rank 0 only
    train_loss: float | None = None  # of the latest step that was read

    def run(self, progress: Progress, stop: StopRequest) -> Ending:
        config = self.config
        engine = self.stepper.engine
        last = self.stepper.steps
        if progress.evaluation_owed:
            self._evaluate(progress.step)

        ending = Ending(last)
        unread: list[PendingStep] = []
        started = time.perf_counter()
        for step in prefetched_steps(self.data, engine, progress.step, last):
            unread.append(self.stepper.train(step))

            is_last = step.number == last
            signal = 0 if is_last else engine.runtime.max_over_ranks(stop.signal_number())
            is_final = is_last or signal != 0
            logs = is_last or _is_due(step.number, config.log_freq)
            evaluates = is_last or _is_due(step.number, config.eval_freq)
            saves = (is_final or _is_due(step.number, config.ckpt_freq)) and not config.no_ckpt
            if is_final or logs or evaluates or saves or len(unread) == _MOST_UNREAD_STEPS:
                self._read(unread, started, logs)
                # After a signal there may be only seconds left, so the resumed run evaluates.
                owes_evaluation = evaluates and signal != 0
                eval_loss = None
                if evaluates and not owes_evaluation:
                    eval_loss = self._evaluate(step.number)
                if saves:
                    self.checkpointer.save(Progress(step.number, eval_loss, owes_evaluation))
                unread = []
                started = time.perf_counter()

            self.checkpointer.raise_if_failed()
            if signal:
                ending = Ending(step.number, stopped_by=signal)
                break
        self.checkpointer.wait()
        return ending

    def _read(self, steps: list[PendingStep], started: float, logs: bool) -> None:
        results = [self.stepper.read(step) for step in steps]
        for result in results:
            self._end_if(diagnose_step(result, self.stepper.optimizer))
        self.train_loss = results[-1].scores.loss
        if not self.monitor:
            return
        work = Work(
            steps=len(results),
            seconds=time.perf_counter() - started,
            tokens=sum(result.tokens for result in results),
            flops=sum(result.flops for result in results),
        )
        self.monitor.add_work(work)
        if logs:
            self.monitor.train(self._row(results[-1], work))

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

    def _evaluate(self, step: int) -> float | None:
        scores = self.evaluator.scores()
        if scores:
            self._end_if(diagnose_evaluation(step, scores.loss))
        if scores and self.monitor:
            derived = self.stepper.objective.derived_metrics(scores.loss)
            self.monitor.evaluation(step, self.train_loss, scores, derived)
        answers = self.evaluator.answers()
        if self.monitor:
            self.monitor.samples(step, answers)
        return scores.loss if scores else None

    def _end_if(self, problem: str | None) -> None:
        """Every rank finds the same problem. None may end before the last checkpoint is written."""
        if problem:
            self.checkpointer.wait()
            self.stepper.runtime.barrier()
            raise UserError(problem)
