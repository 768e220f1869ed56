"""The training loop. It is the same on every device, in every layout and for every objective."""

import math
import time
from dataclasses import dataclass

from finetune.config.schema import Config
from finetune.errors import warning_on_failure
from finetune.inference.evaluation import Scores
from finetune.inference.generation import Answers
from finetune.run.checkpoint import Checkpointer
from finetune.run.metrics import Row
from finetune.run.monitor import Monitor, Work
from finetune.run.progress import Progress
from finetune.training.divergence import Diverged, diagnose_evaluation, diagnose_step
from finetune.training.evaluator import Evaluator
from finetune.training.job import Job
from finetune.training.stepper import PendingStep, Stepper, StepResult
from finetune.training.steps import prefetched_steps
from finetune.training.stopping import StopRequest, has_stalled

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
    stepper: Stepper
    evaluator: Evaluator
    checkpointer: Checkpointer
    monitor: Monitor | None  # on rank 0 only
    evaluations: list[Progress]  # of the whole run
    train_loss: float | None = None  # of the latest step that was read
    has_logged: bool = False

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
        for step in prefetched_steps(self.job, engine.sharding.data_rank, progress.step):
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
            flops=sum(result.flops for result in results),
        )
        self.monitor.add_work(work)
        if logs:
            row = self._row(results[-1], work)
            if self.job.reference_seconds and not self.has_logged:
                row["reference_seconds"] = self.job.reference_seconds
                row["step_seconds"] += self.job.reference_seconds / work.steps
            self.has_logged = True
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
