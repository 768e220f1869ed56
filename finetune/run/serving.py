"""Adds the files that other programs read to a checkpoint whose state is already safe."""

import shlex
from pathlib import Path
from typing import Any

from finetune.config.schema import Config
from finetune.errors import UserError, cause_of, log, warning_on_failure
from finetune.files import publish, scratch
from finetune.run.progress import Checkpoint
from finetune.weights import provenance, state
from finetune.weights.base import BaseModel
from finetune.weights.export import write_in_base_format
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.tensors import Tensors


def saves_adapter(config: Config) -> bool:
    return config.lora.enable and config.save_adapters


def lacks_serving_files(manifest: dict[str, Any]) -> bool:
    """They were never written. Those that the user has moved away are still listed."""
    return all(state.is_state(name) for name in manifest["files"])


def _stamp(path: Path) -> tuple[int, int, int]:
    facts = path.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


class ServingFiles:
    """Rank 0 makes it before the weights are loaded, to know them from any that come later."""

    def __init__(self, config: Config, base: BaseModel, info: AdapterInfo) -> None:
        self.base = base
        self.info = info
        self.as_adapter = saves_adapter(config)
        self._stamps = {}
        if not self.as_adapter or config.lora.train_embeddings:  # or they are not read again
            self._stamps = {path: _stamp(path) for path in base.files.weight_files()}

    def add_to(self, checkpoint: Checkpoint, weights: Tensors | None = None) -> None:
        """Lists them in its manifest too. A failure is only a warning.

        Without `weights`, they are read from the checkpoint.
        """
        try:
            self._write(checkpoint, weights or state.read_tensors(checkpoint.path, "weights"))
        except Exception as error:
            if checkpoint.path.exists():
                self._warn(checkpoint.path, error)

    def _write(self, checkpoint: Checkpoint, weights: Tensors) -> None:
        self._require_same_base()
        # The loss may come before or after they are written, and they are the same either way.
        made_by = provenance.of_manifest(checkpoint.manifest) | {"eval_loss": None}
        trained = Trained(weights, self.info, provenance=made_by)
        with scratch(checkpoint.path / "serving", folder=True) as staging:
            write_in_base_format(staging, self.base, trained, self.as_adapter)
            self._require_same_base()
            written = state.digests(staging)
            for folder in list(staging.iterdir()):
                place = checkpoint.path / folder.name
                if not place.exists():
                    publish(folder, place)
                elif state.digests(place) != state.digests(folder):
                    return  # the user has exported there, and pruning must not take it for ours
        checkpoint.manifest["files"] |= written
        with warning_on_failure(f"The manifest of {checkpoint.path} lists only its state."):
            state.write_manifest(checkpoint.path, checkpoint.manifest)

    def _require_same_base(self) -> None:
        if changes := self.info.tokenizer_changes(self.base.files):
            raise UserError(
                f"{self.base.files.name} was edited during this run ({'; '.join(changes)})."
            )
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise UserError(
                    f"{path} has changed since this run loaded it, so it is not merged in."
                )

    def _warn(self, checkpoint: Path, error: Exception) -> None:
        kind = "peft" if self.as_adapter else self.base.files.format
        log.warning(
            f"{cause_of(error)} {checkpoint} is saved, and resumes, but has no files for serving. "
            "With the base that it was trained on, this writes them: finetune export "
            f"--checkpoint {shlex.quote(str(checkpoint))} --model BASE --format {kind} --out DIR"
        )
