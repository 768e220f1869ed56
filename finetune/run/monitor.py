"""Tells the user and the trackers how the run is going. Rank 0 only."""

import math
import shlex
import sys
from collections import deque
from datetime import timedelta
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from finetune.backends.runtime import Runtime
from finetune.config.schema import Config
from finetune.errors import log
from finetune.run import metrics
from finetune.run.checkpoint import best_checkpoint, own_checkpoints
from finetune.run.metrics import Row
from finetune.run.trackers import Trackers

_WINDOW = 20  # logged steps over which speed is measured


class Monitor:
    def __init__(
        self, config: Config, runtime: Runtime, run_id: str, steps: int, resumed_at: int | None
    ) -> None:
        self.run_dir, self.runtime, self.steps = Path(config.run_dir), runtime, steps
        metrics.rewind(self.run_dir, -1 if resumed_at is None else resumed_at)
        self.trackers = Trackers(config, run_id, 0 if resumed_at is None else resumed_at + 1)
        self.recent: deque[tuple[int, float, float, float]] = deque(maxlen=_WINDOW)
        self.tokens = self.seconds = 0.0
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, refresh_per_second=2) if sys.stdout.isatty() else None
        if self.bar:
            self.task = self.bar.add_task("starting", total=steps, completed=resumed_at or 0)
            self.bar.start()

    def add_work(self, steps: int, seconds: float, tokens: float, flops: float) -> None:
        self.recent.append((steps, seconds, tokens, flops))
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds

    def train(self, row: Row) -> None:
        steps, seconds, tokens, flops = map(sum, zip(*self.recent, strict=True))
        now, peak = self.runtime.memory()
        row |= {
            "percent_done": 100 * row["step"] / self.steps,
            "wps": tokens / seconds,
            "avg_wps": self.tokens / self.seconds,
            "eta_in_seconds": (self.steps - row["step"]) * seconds / steps,
            "allocated_mem": now / 2**30,
            "peak_allocated_mem": peak / 2**30,
        }
        if peak_flops := self.runtime.peak_flops():
            row["mfu"] = flops / seconds / (peak_flops * self.runtime.world)
        self._record("train", row)
        left = timedelta(seconds=round(row["eta_in_seconds"]))
        status = f"loss {row['loss']:.4f}  {row['wps']:,.0f} tokens/s  {left} left"
        if self.bar:
            self.bar.update(self.task, completed=row["step"], description=status)
        else:
            log.info(
                f"step {row['step']}/{self.steps}  {status}  lr {row['lr']:.2e}  {row['peak_allocated_mem']:.1f} GiB"
            )

    def evaluation(self, step: int, loss: float, train_loss: float | None) -> None:
        perplexity = math.exp(min(loss, 700))
        self._record(
            "eval",
            {"step": step, "train_loss": train_loss, "eval_loss": loss, "perplexity": perplexity},
        )
        log.info(f"step {step}: evaluation loss {loss:.4f}, perplexity {perplexity:,.2f}")

    def samples(self, step: int, answers: list[tuple[str, str]]) -> None:
        for prompt, answer in answers:
            metrics.append(
                self.run_dir, "samples", {"step": step, "prompt": prompt, "answer": answer}
            )
            log.info(f"  > {prompt}\n    " + answer.replace("\n", "\n    "))

    def _record(self, kind: str, row: Row) -> None:
        metrics.append(self.run_dir, kind, row)
        self.trackers.log(kind, row)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
        self.trackers.close()


def summarise(run_dir: Path, run_id: str) -> None:
    train, evaluations = (metrics.read_rows(run_dir, kind) for kind in ("train", "eval"))
    if train:
        log.info(f"Training loss: {train[0]['loss']:.4f} -> {train[-1]['loss']:.4f}")
        tokens, computed = (sum(row[key] for row in train) for key in ("tokens", "computed_tokens"))
        log.info(
            f"Computed {computed:,} of the logged steps' {tokens:,} tokens ({max(1 - computed / tokens, 0):.0%} saved)."
        )
    if evaluations:
        log.info(
            f"Evaluation loss: {evaluations[0]['eval_loss']:.4f} -> {evaluations[-1]['eval_loss']:.4f}"
        )
    manifests = own_checkpoints(run_dir, run_id)
    best = best_checkpoint(manifests)
    if chosen := best or next(iter(manifests), None):
        path, out = shlex.quote(str(chosen)), shlex.quote(str(run_dir / "merged"))
        log.info(f"{'Best' if best else 'Last'} checkpoint: {chosen}")
        log.info(f"  Try it:    python -m utils.generate --checkpoint {path}")
        log.info(f"  Export it: python -m utils.export --checkpoint {path} --format hf --out {out}")
    log.info(f"Report: {run_dir / 'report.html'}")
