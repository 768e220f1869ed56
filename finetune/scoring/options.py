"""What `evaluate` is asked. It is checked as it is made, before torch is imported."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.scoring.answers import compile_answer_regex
from finetune.scoring.result_files import require_new_results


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
    no_base: bool = False
    max_tokens: int | None = None
    loss_only: bool = False
    out: Path | None = None
    dtype: str | None = None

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
        if self.data is None and (self.seq_len or dict(self.reading).keys() - {"data.map"}):
            raise UserError(
                "--columns, --seq_len and the flags for reading need --data. "
                "A run's own rows keep its own."
            )
        if self.out:
            if self.out.is_dir():
                raise UserError(f"--out: {self.out} is a folder. Name a new .json file.")
            require_new_results(self.out)
