"""Where a checkpoint stands in its run: at the end or not, and the best or not."""

import shlex
from pathlib import Path
from typing import Any

from finetune.errors import UserError, log, note
from finetune.files import read_json
from finetune.weights import state

STEPS_KEY = "steps (max_steps or num_epochs)"  # in a run's identity
Manifests = dict[Path, dict[str, Any]]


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


def say_which(run_dir: Path, checkpoint: Path, manifest: dict[str, Any]) -> None:
    """For a user who gave the run folder, and so left the choice to us."""
    step = manifest["step"]
    note(f"Using step {step:,}, the run's newest checkpoint: {checkpoint}")
    steps = read_json(run_dir / state.RUN_FILE).get("identity", {}).get(STEPS_KEY, step)
    if step < steps:
        log.warning(f"The run is unfinished: this is step {step:,} of {steps:,}.")
    manifests = own_checkpoints(run_dir, manifest["run_id"])
    best = best_checkpoint(manifests)
    if best is None:
        return
    best_loss = manifests[best]["eval_loss"]
    loss = manifest["eval_loss"]
    if loss is not None and loss <= best_loss:
        return
    own = "was not evaluated" if loss is None else f"has an evaluation loss of {loss:.4f}"
    log.warning(
        f"Step {step:,} {own}. The best is step {manifests[best]['step']:,}, with "
        f"{best_loss:.4f}. For that one, give {shlex.quote(str(best))}"
    )
