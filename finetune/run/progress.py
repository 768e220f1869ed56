"""How far a run has come, and the checkpoint that says so."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Progress:
    step: int
    eval_loss: float | None
    evaluation_owed: bool  # this step's evaluation is due, and has not been made


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def progress(self) -> Progress:
        manifest = self.manifest
        return Progress(manifest["step"], manifest["eval_loss"], manifest["evaluation_owed"])
