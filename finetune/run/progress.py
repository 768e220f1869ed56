"""How far a run has come, and the checkpoint that says so."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any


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
    manifest: dict[str, Any]

    @property
    def progress(self) -> Progress:
        manifest = self.manifest
        owed = manifest["evaluation_owed"]
        return Progress(manifest["step"], manifest["eval_loss"], owed, manifest.get("eval_score"))
