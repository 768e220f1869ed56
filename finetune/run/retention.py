"""Which of a run's checkpoints is the best, and which can go."""

import os
import stat
from pathlib import Path
from typing import Any

from finetune.errors import cause_of, log, warning_on_failure
from finetune.files import PARTIAL
from finetune.weights import state
from finetune.weights.standing import leading_checkpoints, own_checkpoints


def _was_added_to(checkpoint: Path, manifest: dict[str, Any]) -> bool:
    written = {*manifest["files"], state.MANIFEST}
    for path in checkpoint.rglob("*"):
        name = path.relative_to(checkpoint)
        is_leftover = any(part.endswith(PARTIAL) for part in name.parts)
        if path.is_file() and not is_leftover and str(name) not in written:
            return True
    return False


def _is_read_only(checkpoint: Path) -> bool:
    """Even in part, since removing the rest would leave it damaged."""
    for path in (checkpoint, *checkpoint.rglob("*")):
        # The mode counts for root too: it says that the user wants this kept.
        if not path.stat().st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
            return True
    return False


class Retention:
    """Reads the manifests once. After that, the run tells it of each one that it writes."""

    def __init__(self, run_dir: Path, run_id: str) -> None:
        self.manifests = own_checkpoints(run_dir, run_id)
        self._spared: set[Path] = set()  # the user has been told of these

    def prune(self, keep: int, final_steps: list[int]) -> None:
        """Keeps the newest, leading and final ones, and any read-only, added to or in use."""
        present = [path for path in self.manifests if path.exists()]
        present.sort(key=lambda path: self.manifests[path]["step"], reverse=True)
        self.manifests = {path: self.manifests[path] for path in present}
        leading = leading_checkpoints(self.manifests)
        for path in present[keep:]:
            if path in (*leading, *self._spared) or self.manifests[path]["step"] in final_steps:
                continue
            try:
                self._remove(path)
            except OSError as error:
                self._spared.add(path)
                log.warning(f"{cause_of(error)} The old checkpoint {path} could not be removed.")

    def drop_optimizer_state(self) -> None:
        for path, manifest in self.manifests.items():
            if not path.exists() or _is_read_only(path):
                continue
            with warning_on_failure(f"{path} keeps its optimizer state."):
                if not state.drop_optimizer(path, manifest):
                    log.warning(
                        f"{path} keeps its optimizer state: an earlier release saved it in one "
                        "file with the weights. Export the adapter to keep only that."
                    )

    def _remove(self, path: Path) -> None:
        if _was_added_to(path, self.manifests[path]):
            self._spared.add(path)
            log.info(f"Keeping {path}, since files were added to it.")
        elif _is_read_only(path):
            self._spared.add(path)
            log.warning(f"Keeping {path}, since it is read-only.")
        else:
            state.remove_unless_held(path)
