"""The run's JSON Lines files."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from finetune.errors import log
from finetune.evidence.history import TRAINING_FILE
from finetune.files import read_json_lines, write_text
from finetune.run.progress import Progress

FILES = {
    "train": "metrics.train.jsonl",
    "eval": "metrics.eval.jsonl",
    "records": TRAINING_FILE,
    "samples": "samples.jsonl",
}
BY_SOURCE = "eval_loss_by_source"
BITS_BY_SOURCE = "bits_per_byte_by_source"
Row = dict[str, Any]


def read_rows(run_dir: Path, kind: str) -> list[Row]:
    return [row for row in read_json_lines(run_dir / FILES[kind]) if "step" in row]


def _rows_until(run_dir: Path, kind: str, progress: Progress) -> list[Row]:
    last_step = progress.step
    if progress.evaluation_owed and kind != "train":
        last_step -= 1
    return [row for row in read_rows(run_dir, kind) if row["step"] <= last_step]


def evaluations_until(run_dir: Path, progress: Progress) -> list[Progress]:
    rows = _rows_until(run_dir, "eval", progress)
    return [Progress(row["step"], row["eval_loss"], False, row.get("score")) for row in rows]


def rewind(run_dir: Path, progress: Progress) -> None:
    """Forgets the steps, and the evaluation, that will be run again."""
    for kind, name in FILES.items():
        if (run_dir / name).exists():
            rows = _rows_until(run_dir, kind, progress)
            write_text(run_dir / name, "".join(json.dumps(row) + "\n" for row in rows))


class RowWriter:
    """Rows that can't be written wait in memory, and go out with the next ones."""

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
                _append_whole(path, lines)
                lines.clear()
            except OSError as error:
                if not self._has_warned:
                    log.warning(
                        f"{path}: {error.strerror}. Training goes on, "
                        "and the rows are written once they can be."
                    )
                self._has_warned = True


def _append_whole(path: Path, lines: list[str]) -> None:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a") as file:
            file.writelines(lines)
    except OSError:
        if path.is_file():
            os.truncate(path, size)
        raise
