"""Which of a run's checkpoints is the best, and which can go."""

from pathlib import Path
from typing import Any

from finetune.errors import UserError, log
from finetune.files import PARTIAL, remove
from finetune.weights import state

Manifests = dict[Path, dict[str, Any]]


def own_checkpoints(run_dir: Path, run_id: str) -> Manifests:
    """Newest first."""
    manifests = {}
    for path in state.checkpoints(run_dir).values():
        try:
            manifest = state.read_manifest(path, verify=False)
        except UserError:
            continue
        if manifest["run_id"] == run_id:
            manifests[path] = manifest
    return manifests


def best_checkpoint(manifests: Manifests) -> Path | None:
    scored = [path for path in manifests if manifests[path]["eval_loss"] is not None]
    return min(scored, key=lambda path: manifests[path]["eval_loss"], default=None)


def prune(run_dir: Path, run_id: str, keep: int) -> None:
    """Keeps the newest, the best, and any that the user has added to."""
    manifests = own_checkpoints(run_dir, run_id)
    best = best_checkpoint(manifests)
    for path in list(manifests)[keep:]:
        present = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
        written = {*manifests[path]["files"], state.MANIFEST}
        if present - written:
            log.info(f"Keeping {path}, since files were added to it.")
        elif path != best:
            # Renamed first, so that it is never half there under its own name.
            remove(path.rename(path.with_name(f".{path.name}{PARTIAL}")))
