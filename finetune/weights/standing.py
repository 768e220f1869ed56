"""Where a checkpoint stands in its run: at the end or not, and the best or not."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.errors import MissingFile, UserError, log, note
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


def best_checkpoint(manifests: Manifests) -> Path | None:
    scored = [path for path in manifests if manifests[path]["eval_loss"] is not None]
    return min(scored, key=lambda path: manifests[path]["eval_loss"], default=None)


def checkpoint_at(path: Path, step: str | int, flag: str = "--step") -> Path:
    """`step` is best, last or a number. Anything but last needs a run folder."""
    if step == "last" or not path.exists():
        return path
    by_step = state.checkpoints(path)
    if not by_step:
        raise UserError(f"{flag} {step} needs a run folder with checkpoints, and {path} is none.")
    kept = ", ".join(map(str, reversed(by_step)))
    if isinstance(step, int):
        if step not in by_step:
            raise MissingFile(f"{flag}: {path} has no step {step}. It has {kept}.")
        return by_step[step]
    best = None
    if (path / state.RUN_FILE).exists():
        best = best_checkpoint(own_checkpoints(path, read_json(path / state.RUN_FILE)["id"]))
    if best is None:
        raise UserError(f"{flag}: no checkpoint in {path} was evaluated. Choose from {kept}.")
    note(f"Using the run's best checkpoint: {best}")
    return best


def say_which(run_dir: Path, checkpoint: Path, manifest: dict[str, Any]) -> None:
    """For a user who gave the run folder, and so left the choice to us."""
    step = manifest["step"]
    note(f"Using step {step:,}, the run's newest checkpoint: {checkpoint}")
    run = read_json(run_dir / state.RUN_FILE)
    steps = run.get("last_step") or run.get("identity", {}).get(STEPS_KEY, step)
    if step < steps:
        log.warning(f"The run is unfinished: this is step {step:,} of {steps:,}.")
    manifests = own_checkpoints(run_dir, manifest["run_id"])
    best = best_checkpoint(manifests)
    if best is None:
        return
    best_loss = manifests[best]["eval_loss"]
    loss = manifest["eval_loss"]
    if loss is not None and round(loss, 4) <= round(best_loss, 4):  # as the warning shows them
        return
    own = "was not evaluated" if loss is None else f"has an evaluation loss of {loss:.4f}"
    log.warning(
        f"Step {step:,} {own}. The best is step {manifests[best]['step']:,}, with "
        f"{best_loss:.4f}. For that one, add --step best, or give {shlex.quote(str(best))}"
    )
