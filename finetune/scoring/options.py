"""What `evaluate` is asked. It is checked as it is made, before torch is imported."""

from dataclasses import dataclass, field
from pathlib import Path

from finetune.errors import UserError
from finetune.files import require_new
from finetune.scoring.answers import compile_answer_regex


def answers_beside(out: Path) -> Path:
    return out.with_name(f"{out.stem}.answers.jsonl")


@dataclass(frozen=True)
class Options:
    model: str | None = None
    checkpoints: list[Path] = field(default_factory=list)
    step: str | int = "last"
    data: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    seq_len: int | None = None
    answer_regex: str | None = None
    max_tokens: int | None = None
    loss_only: bool = False
    out: Path | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        compile_answer_regex(self.answer_regex)
        if not self.model and not self.checkpoints:
            raise UserError("Give --checkpoint, or --model for a base alone.")
        if self.loss_only and (self.answer_regex or self.max_tokens):
            raise UserError(
                "--answer_regex and --max_tokens are for answers, and --loss_only generates none."
            )
        if self.data is None and (self.columns or self.seq_len):
            raise UserError("--columns and --seq_len need --data. A run's own rows keep its own.")
        if self.out:
            if self.out.is_dir():
                raise UserError(f"--out: {self.out} is a folder. Name a new .json file.")
            require_new(self.out, "--out")
            require_new(answers_beside(self.out), "--out")
