"""Tells the user and the trackers how the run is going. Rank 0 only."""

import sys
from collections import deque
from dataclasses import dataclass
from datetime import timedelta

import rich.progress
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn

from finetune.backends.runtime import GIB, Runtime
from finetune.checkpoint import history
from finetune.checkpoint.history import Progress, Row
from finetune.config.schema import Config
from finetune.errors import log, warning_on_failure
from finetune.inference.losses import Scores
from finetune.io import thumbnails
from finetune.run.folder import RunFolder
from finetune.run.trackers import Outcome, Trackers
from finetune.significance import Measurement, in_a_sentence, number
from finetune.tokenizer.codec import Codec

_SOURCES_SHOWN = 20
_OF_SAMPLED_ANSWERS = ("answer_tokens", "cut_off_share", "tool_calls", "failed_call_share")
_WINDOW = 20  # logged steps over which speed is measured


@dataclass(frozen=True)
class Work:
    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    flops: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            steps=self.steps + other.steps,
            seconds=self.seconds + other.seconds,
            tokens=self.tokens + other.tokens,
            flops=self.flops + other.flops,
        )


def _bits(bits_per_byte: float | None) -> str:
    return "" if bits_per_byte is None else f", {bits_per_byte:.4f} bits a byte"


def _balance(row: Row) -> str:
    """Returns what the progress line says of a model's experts."""
    shown = f"  aux loss {row['aux_loss']:.3f}" if "aux_loss" in row else ""
    if "idle_experts" in row:
        shown += f"  {row['idle_experts']:,}/{row['experts']:,} experts idle"
    if "busiest_rank_share" in row:
        shown += (
            f"  busiest rank {row['busiest_rank_share']:.1%} (even {row['even_rank_share']:.1%})"
        )
    return shown


class Monitor:
    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        codec: Codec,
        folder: RunFolder,
        steps: int,
        progress: Progress,
        prompts: list[tuple[str, list[int]]],
    ) -> None:
        self.folder = folder
        self.prompts = prompts  # the text and tokens of those answered at each evaluation
        self.runtime = runtime
        self.codec = codec
        self.steps = steps
        self.outcome: Outcome = "failed"  # unless the run gets to say otherwise
        done = progress.step
        first_step = done + 1 if done else 0  # a new run evaluates at step 0
        with warning_on_failure("The metrics may hold some steps twice."):
            history.rewind(folder.current(), progress)
        self.rows = history.RowWriter()
        self.trackers = Trackers(config, folder.path, folder.record["id"], first_step)
        self.recent: deque[Work] = deque(maxlen=_WINDOW)
        self.all_work = Work()
        self.bar: rich.progress.Progress | None = None
        if sys.stdout.isatty():
            columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
            self.bar = rich.progress.Progress(*columns, refresh_per_second=2)
            self.task = self.bar.add_task("starting", total=steps, completed=done)
            self.bar.start()

    def add_work(self, work: Work) -> None:
        self.recent.append(work)
        self.all_work += work

    def train(self, row: Row) -> None:
        recent = sum(self.recent, Work())
        memory, peak_memory = self.runtime.memory()
        row |= {
            "percent_done": 100 * row["step"] / self.steps,
            "wps": recent.tokens / recent.seconds,
            "avg_wps": self.all_work.tokens / self.all_work.seconds,
            "eta_in_seconds": (self.steps - row["step"]) * recent.seconds / recent.steps,
            "allocated_mem": memory / GIB,
            "peak_allocated_mem": peak_memory / GIB,
        }
        if peak_flops := self.runtime.peak_flops():
            row["mfu"] = recent.flops / recent.seconds / (peak_flops * self.runtime.world)
        self._record("train", row)

        left = timedelta(seconds=round(row["eta_in_seconds"]))
        accuracy = f"  accuracy {row['reward_accuracy']:.0%}" if "reward_accuracy" in row else ""
        figures = f"loss {row['loss']:.4f}{accuracy}"
        if "reward" in row:  # whose loss stays near 0, and says nothing
            reward = "none" if row["reward"] is None else f"{row['reward']:.3f}"
            figures = f"reward {reward}  {row['flat_group_share']:.0%} flat"
        if "answer_tokens" in row:
            figures += f"  {row['answer_tokens']:,.0f} tokens an answer"
            figures += f"  {row['cut_off_share']:.0%} cut off" if row["cut_off_share"] else ""
        figures += _balance(row)
        status = f"{figures}  {row['wps']:,.0f} tokens/s  {left} left"
        line = (
            f"step {row['step']}/{self.steps}  {status}  lr {row['lr']:.2e}  "
            f"{row['peak_allocated_mem']:.1f} GiB"
        )
        if self.bar:
            self.bar.update(self.task, completed=row["step"], description=status)
            log.info(line, extra={"is_on_the_bar": True})
        else:
            log.info(line)

    def evaluation(
        self,
        step: int,
        train_loss: float | None,
        scores: Scores,
        derived: dict[str, float],
        task: Row,
    ) -> None:
        """Logs and records an evaluation. `task` has the answers' metrics, under their row keys."""
        others = derived | {f"eval_{name}": value for name, value in scores.metrics.items()}
        row: Row = {"step": step, "train_loss": train_loss, "eval_loss": scores.loss, **others}
        row |= scores.metrics  # under the names that training rows have too
        if scores.by_source:
            row[history.BY_SOURCE] = scores.by_source
        if scores.bits_per_byte is not None:
            row["bits_per_byte"] = scores.bits_per_byte
        if scores.bits_by_source:
            row[history.BITS_BY_SOURCE] = scores.bits_by_source
        self._record("eval", task | row)
        shown = "".join(f", {name} {value:,.2f}" for name, value in others.items())
        for name in (key.removeprefix("eval_") for key in task if key.startswith("eval_")):
            if name in _OF_SAMPLED_ANSWERS or task[f"eval_{name}"] is None or "/" in name:
                continue
            shown += f", {in_a_sentence(name)} {number(name, task[f'eval_{name}'])}"
        if "eval_answer_tokens" in task:
            shown += f", {task['eval_answer_tokens']:,.0f} tokens an answer"
        if history.is_by_reward(task):
            log.info(f"step {step}: held-out {shown.removeprefix(', ')}")
        else:
            bits = _bits(scores.bits_per_byte)
            log.info(f"step {step}: evaluation loss {scores.loss:.4f}{shown}{bits}")
        for source, loss in list(scores.by_source.items())[:_SOURCES_SHOWN]:
            log.info(f"  {loss:.4f} on {source}{_bits(scores.bits_by_source.get(source))}")

    def measurements(self, measurements: list[Measurement]) -> None:
        for measurement in measurements:
            row = {"run": self.folder.record["id"], **measurement.as_row()}
            self.rows.append(self.folder.current(), "records", row)

    def samples(self, step: int, answers: list[list[int]]) -> None:
        for (prompt, asked), tokens in zip(self.prompts, answers, strict=True):
            answer = self.codec.decode_sampled(tokens)
            row = {"step": step, "prompt": prompt, "answer": answer} | thumbnails.fields_for(asked)
            thumbnails.keep(self.folder.current(), row)
            self.rows.append(self.folder.current(), "samples", row)
            log.info(f"  > {prompt}\n    " + answer.replace("\n", "\n    "))

    def rollouts(self, rows: list[Row]) -> None:
        for row in rows:
            thumbnails.keep(self.folder.current(), row)
            self.rows.append(self.folder.current(), "rollouts", row)

    def _record(self, kind: str, row: Row) -> None:
        self.rows.append(self.folder.current(), kind, row)
        self.trackers.log(kind, history.as_shown(row))

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
        if self.folder.holds(self.folder.path):
            self.rows.flush(self.folder.path)
        self.trackers.close(self.outcome)
