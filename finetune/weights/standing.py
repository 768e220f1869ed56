"""Where a checkpoint stands in its run: at the end or not, and the best or not."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.errors import MissingFile, UserError, log, note
from finetune.evidence.history import History
from finetune.evidence.paired import Comparison
from finetune.evidence.wording import figures_of
from finetune.files import read_json
from finetune.weights import state

STEPS_KEY = "steps (max_steps or num_epochs)"  # in a run's identity
Manifests = dict[Path, dict[str, Any]]


@dataclass(frozen=True)
class Run:
    folder: Path
    facts: dict[str, Any]  # what run.json holds
    step: int  # of the checkpoint that led here


def run_of(checkpoint: Path) -> Run | None:
    """None unless the checkpoint still lies in its run's folder."""
    if not (checkpoint / state.MANIFEST).exists():
        return None
    folder = Path(os.path.normpath(checkpoint / os.pardir / os.pardir))
    if not (folder / state.RUN_FILE).exists():
        return None
    facts = read_json(folder / state.RUN_FILE)
    manifest = state.read_manifest(checkpoint, verify=False)
    return Run(folder, facts, manifest["step"]) if facts["id"] == manifest["run_id"] else None


def own_checkpoints(run_dir: Path, run_id: str) -> Manifests:
    """Newest first."""
    manifests = {}
    for path in state.checkpoints(run_dir).values():
        try:
            manifest = state.read_manifest(path, verify=False)
        except (UserError, OSError):
            continue
        if manifest["run_id"] == run_id:
            manifests[path] = manifest
    return manifests


def leading_checkpoints(manifests: Manifests) -> list[Path]:
    """Returns the one with the highest score, and then the one with the lowest evaluation loss.

    Either may turn out to be better than the last step, so a run keeps both.
    """
    evaluated = [path for path in manifests if manifests[path]["eval_loss"] is not None]
    evaluated.sort(key=lambda path: manifests[path]["eval_loss"])
    scored = [path for path in evaluated if manifests[path].get("eval_score") is not None]
    scored.sort(key=lambda path: -manifests[path]["eval_score"])
    return list(dict.fromkeys(scored[:1] + evaluated[:1]))


@dataclass(frozen=True)
class Best:
    checkpoint: Path
    step: int
    evidence: Comparison | None  # against the last step, if this is an earlier one

    @property
    def description(self) -> str:
        if self.evidence is None:
            return f"step {self.step:,}, since no earlier step is shown to be better"
        last = self.evidence.theirs.step
        return (
            f"step {self.step:,}, which is better than step {last:,}: {figures_of(self.evidence)}"
        )


def best_of_run(run_dir: Path, run_id: str) -> Best | None:
    """Returns the newest checkpoint, unless an earlier one is shown to be better."""
    by_step = {own["step"]: path for path, own in own_checkpoints(run_dir, run_id).items()}
    if not by_step:
        return None
    evidence = History.of(run_dir, run_id).earlier_and_better(kept=list(by_step))
    step = evidence.ours.step if evidence else max(by_step)
    return Best(by_step[step], step, evidence)


def best_checkpoint(run_dir: Path, run_id: str, manifests: Manifests) -> Path | None:
    """Returns what `--step best` stands for, or None if no checkpoint was evaluated."""
    if History.of(run_dir, run_id).last_step and (best := best_of_run(run_dir, run_id)):
        return best.checkpoint
    # Release 0.1 kept no figures by record, so the lowest loss is all that there is to go by.
    return next(iter(leading_checkpoints(manifests)), None)


def checkpoint_at(path: Path, step: str | int | None, flag: str = "--step") -> Path:
    """Returns the checkpoint that a run folder stands for, or else `path` for `find` to open.

    `step` is best, last or a number. Best and a number need a run folder. With None, a run folder
    stands for its last step, unless an earlier one is shown to be better.
    """
    run_file = path / state.RUN_FILE
    run_id = read_json(run_file).get("id", "") if run_file.exists() else ""
    if step is None and (best := best_of_run(path, run_id) if run_id else None) and best.evidence:
        note(f"Using {best.description}. For the last step, add {flag} last.")
        return best.checkpoint
    if step in (None, "last") or not path.exists():
        return path
    by_step = state.checkpoints(path)
    if not by_step:
        raise UserError(f"{flag} {step} needs a run folder with checkpoints, and {path} is none.")
    kept = ", ".join(map(str, reversed(by_step)))
    if isinstance(step, int):
        if step not in by_step:
            raise MissingFile(f"{flag}: {path} has no step {step}. It has {kept}.")
        return by_step[step]
    checkpoint = best_checkpoint(path, run_id, own_checkpoints(path, run_id))
    if checkpoint is None:
        raise UserError(f"{flag}: no checkpoint in {path} was evaluated. Choose from {kept}.")
    note(f"Using the run's best checkpoint: {checkpoint}")
    return checkpoint


def say_which(run_dir: Path, checkpoint: Path, manifest: dict[str, Any]) -> None:
    """Tells a user who gave the run folder that it stands for its newest checkpoint."""
    step = manifest["step"]
    note(f"Using step {step:,}, the run's newest checkpoint: {checkpoint}")
    run = read_json(run_dir / state.RUN_FILE)
    steps = run.get("last_step") or run.get("identity", {}).get(STEPS_KEY, step)
    if step < steps:
        log.warning(f"The run is unfinished: this is step {step:,} of {steps:,}.")
