"""Checks the options of `evaluate`, and writes its result files. This does not import torch.

While it writes, a hidden file holds the answers' SHA-256. That tells answers which a killed
command left from a file of the user's, which is never replaced.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.evaluation.answers import compile_answer_regex
from finetune.io.files import atomic, file_digest, make_parents, require_new, try_lock

FUNCTION_KEYS = ("rewards", "tools", "environment")  # under `objective`


def answers_beside(out: Path) -> Path:
    return out.with_name(f"{out.stem}.answers.jsonl")


def _marker_beside(out: Path) -> Path:
    return out.with_name(f".{out.name}.unfinished")


def _has_orphaned_answers(out: Path) -> bool:
    """Returns whether a command wrote the answers, and did not get to write the scores."""
    answers = answers_beside(out)
    marker = _marker_beside(out)
    if out.exists() or not answers.is_file() or not marker.is_file():
        return False
    return marker.read_bytes() == file_digest(answers).encode()


def write_results(out: Path, scores: dict[str, Any], answers: list[dict[str, Any]]) -> None:
    """Writes the scores to `out`, and the answers, if there are any, beside it."""
    make_parents(out)
    with _marker_beside(out).open("ab", buffering=0) as marker:
        if not try_lock(marker.fileno()):
            raise UserError(f"--out: another command is writing {out}. Choose a new path.")
        try:
            if _has_orphaned_answers(out):
                answers_beside(out).unlink()
            if answers:
                with atomic(answers_beside(out), new=True) as partial:
                    _write_lines(partial, (json.dumps(row, ensure_ascii=False) for row in answers))
                    marker.truncate(0)
                    marker.write(file_digest(partial).encode())
                    os.fsync(marker.fileno())
            with atomic(out, new=True) as partial:
                _write_lines(partial, [json.dumps(scores, indent=2, ensure_ascii=False)])
        finally:
            if not _has_orphaned_answers(out):
                _marker_beside(out).unlink(missing_ok=True)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class Options:
    model: str | None = None
    checkpoints: list[Path] = field(default_factory=list)
    step: str | int | None = None
    data: str | None = None
    reading: Sequence[tuple[str, Any]] = ()  # dotted keys under `data`, with their values
    seq_len: int | None = None
    answer_regex: str | None = None
    metrics: Sequence[str] = ()
    # The run's rewards, tools and environment, where the user names them again.
    functions: Mapping[str, list[str]] = field(default_factory=dict)
    no_base: bool = False
    max_tokens: int | None = None
    loss_only: bool = False
    out: Path | None = None
    dtype: str | None = None
    processor_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        compile_answer_regex(self.answer_regex)
        if self.max_tokens is not None and self.max_tokens < 1:
            raise UserError("--max_tokens should be above 0.")
        if not self.model and not self.checkpoints:
            raise UserError("Give --checkpoint, or --model for a base alone.")
        if self.no_base and not self.checkpoints:
            raise UserError("--no_base leaves nothing to score. Give --checkpoint.")
        if self.loss_only and (self.answer_regex or self.max_tokens or self.metrics):
            raise UserError(
                "--metric, --answer_regex and --max_tokens are for answers, and --loss_only "
                "generates none."
            )
        if self.loss_only and self.functions:
            raise UserError("--loss_only generates no answers, so it runs no rewards or tools.")
        if self.metrics and "rewards" in self.functions:
            raise UserError("--metric takes the place of --objective.rewards. Give one of them.")
        if len(self.functions.get("environment", ())) > 1:
            raise UserError("--objective.environment is given twice. Keep one.")
        if self.data is None and (self.seq_len or dict(self.reading).keys() - {"data.map"}):
            raise UserError(
                "--columns, --seq_len and the flags for reading need --data. "
                "A run's own rows keep its own."
            )
        if self.out:
            if self.out.is_dir():
                raise UserError(f"--out: {self.out} is a folder. Name a new .json file.")
            require_new(self.out, "--out")
            if not _has_orphaned_answers(self.out):
                require_new(answers_beside(self.out), "--out")
