"""A run's metrics files, and its measurements on each record of the validation set."""

import json
import math
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from finetune.checkpoint.format import Manifest
from finetune.errors import log
from finetune.io.files import read_json_lines, write_text
from finetune.significance import LOSS, Comparison, Measurement, compare

TRAINING_FILE = "metrics.records.jsonl"
EVALUATE_FOLDER = "evaluations/records"

FILES = {
    "train": "metrics.train.jsonl",
    "eval": "metrics.eval.jsonl",
    "records": TRAINING_FILE,
    "samples": "samples.jsonl",
    "rollouts": "rollouts.jsonl",
}
BY_SOURCE = "eval_loss_by_source"
BITS_BY_SOURCE = "bits_per_byte_by_source"
Row = dict[str, Any]


@dataclass(frozen=True)
class Progress:
    step: int
    eval_loss: float | None
    evaluation_owed: bool  # this step's evaluation is due, and has not been made
    eval_score: float | None = None  # by the run's first metric

    @property
    def merit(self) -> tuple[float, float]:
        """Orders evaluated steps by their score, and those with the same one by their loss."""
        score = -math.inf if self.eval_score is None else self.eval_score
        return score, -math.inf if self.eval_loss is None else -self.eval_loss


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def progress(self) -> Progress:
        manifest = self.manifest
        owed = manifest["evaluation_owed"]
        return Progress(manifest["step"], manifest["eval_loss"], owed, manifest.get("eval_score"))


def read_rows(run_dir: Path, kind: str) -> list[Row]:
    return [row for row in read_json_lines(run_dir / FILES[kind]) if "step" in row]


def is_by_reward(evaluation: Row) -> bool:
    """Says whether an evaluation is GRPO's, whose eval_loss is only minus its reward."""
    return "eval_reward" in evaluation and "eval_answer_tokens" in evaluation


def as_shown(row: Row) -> Row:
    """Returns the row without the losses of a GRPO evaluation, which would mislead."""
    hidden = ("eval_loss", "train_loss") if is_by_reward(row) else ()
    return {name: value for name, value in row.items() if name not in hidden}


def _rows_until(run_dir: Path, kind: str, progress: Progress) -> list[Row]:
    def is_done(row: Row) -> bool:
        is_of_an_evaluation = row.get("held_out", kind != "train")
        return row["step"] <= progress.step - (is_of_an_evaluation and progress.evaluation_owed)

    return list(filter(is_done, read_rows(run_dir, kind)))


def evaluations_until(run_dir: Path, progress: Progress) -> list[Progress]:
    rows = _rows_until(run_dir, "eval", progress)
    return [Progress(row["step"], row["eval_loss"], False, row.get("score")) for row in rows]


def rewind(run_dir: Path, progress: Progress) -> None:
    """Removes the rows of the steps, and of the evaluation, that will be run again."""
    for kind, name in FILES.items():
        if (run_dir / name).exists():
            rows = _rows_until(run_dir, kind, progress)
            write_text(run_dir / name, "".join(json.dumps(row) + "\n" for row in rows))


class RowWriter:
    """Appends metrics. Rows that can't be written wait in memory, and go out with the next."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[str]] = {kind: [] for kind in FILES}
        self._has_warned = False

    def append(self, run_dir: Path, kind: str, row: Row) -> None:
        now = datetime.now(UTC).replace(tzinfo=None).isoformat()
        self._waiting[kind].append(json.dumps(row | {"at": now}) + "\n")
        self.flush(run_dir)

    def flush(self, run_dir: Path) -> None:
        for kind, lines in self._waiting.items():
            if not lines:
                continue
            path = run_dir / FILES[kind]
            try:
                _append_all_or_none(path, lines)
                lines.clear()
            except OSError as error:
                if not self._has_warned:
                    log.warning(
                        f"{path}: {error.strerror}. Training continues, "
                        "and the rows are written once they can be."
                    )
                self._has_warned = True


def _append_all_or_none(path: Path, lines: list[str]) -> None:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a") as file:
            file.writelines(lines)
    except OSError:
        if path.is_file():
            os.truncate(path, size)
        raise


@dataclass
class Series:
    """The measurements of one metric on one set of records, over a run."""

    steps: dict[int, Measurement]  # step 0 is the model that the run began as
    baselines: list[Measurement]

    @property
    def last(self) -> Measurement:
        return self.steps[max(self.steps)]

    @property
    def is_telling_score(self) -> bool:
        """Says whether it is a score that was ever above zero, as exact match on essays is not."""
        return not self.last.is_loss and any(one.sums.any() for one in self.steps.values())

    def against(self, step: int, later: int) -> Comparison:
        """Compares a step with a later one, allowing for its being picked among all before that."""
        candidates = sum(0 < other < later for other in self.steps)
        return compare(self.steps[step], self.steps[later], max(candidates, 1))


@dataclass(frozen=True)
class History:
    series: list[Series]

    @staticmethod
    def of(run_dir: Path, run_id: str) -> "History":
        paths = [run_dir / TRAINING_FILE, *sorted((run_dir / EVALUATE_FOLDER).glob("*.jsonl"))]
        found: dict[tuple[str, str, str | None], Series] = {}
        for row in (row for path in paths for row in read_json_lines(path)):
            if row.get("run") != run_id:
                continue
            measurement = Measurement.from_row(row)
            key = measurement.figure, measurement.eval_set, measurement.source
            series = found.setdefault(key, Series({}, []))
            if measurement.baseline:
                series.baselines.append(measurement)
            else:
                series.steps[measurement.step] = measurement
        return History([series for series in found.values() if series.steps])

    @property
    def last_step(self) -> int:
        return max((max(series.steps) for series in self.series), default=0)

    def having(self, *steps: int) -> list[Series]:
        """Returns the series over all sources that have these steps, the largest first."""
        found = [series for series in self.series if series.steps.keys() >= set(steps)]
        found = [series for series in found if series.last.source is None]
        found.sort(key=lambda one: one.last.figure == "reward")  # a run's `metrics` outrank it
        return sorted(found, key=lambda one: (one.last.records, len(one.baselines)), reverse=True)

    def deciding(self, *steps: int) -> list[Series]:
        """Returns the scores among `having(*steps)`, or else the losses or a reward of zero."""
        found = self.having(*steps)
        scores = [series for series in found if series.is_telling_score]
        losses = [series for series in found if series.last.figure == LOSS]
        return scores or losses or [series for series in found if series.last.figure == "reward"]

    def by_source(self, figure: str) -> list[Series]:
        return [one for one in self.series if one.last.source and one.last.figure == figure]

    def earlier_and_better(self, kept: list[int] | None = None) -> Comparison | None:
        """Returns the evidence for the best earlier step, if any is shown to beat the last one.

        Some set of records must show it better, and none worse. `kept` are the steps to choose
        from, if not all.
        """
        last = self.last_step
        all_series = self.deciding(last)
        for series in all_series:
            earlier = [one for one in series.steps.values() if 0 < one.step < last]
            for measurement in sorted(earlier, key=lambda one: (one.merit, one.step), reverse=True):
                step = measurement.step
                if kept is not None and step not in kept:
                    continue
                evidence = series.against(step, last)
                others = (other.against(step, last) for other in all_series if step in other.steps)
                if evidence.outcome == "better" and all(c.outcome != "worse" for c in others):
                    return evidence
        return None
