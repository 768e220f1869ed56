"""Puts checkpoints on disk, from a thread of rank 0, while training continues.

state/ is committed first. The files for serving and pruning follow, and can only warn.
"""

import os
import shlex
import stat
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from finetune.checkpoint import format
from finetune.checkpoint.format import Manifest
from finetune.checkpoint.history import Checkpoint, Progress
from finetune.checkpoint.locating import leading_checkpoints, manifests_of_run
from finetune.checkpoint.provenance import provenance_in, provenance_of
from finetune.config.schema import Config
from finetune.errors import UserError, cause_of, log, warning_on_failure
from finetune.export.export import write_in_base_format
from finetune.io.files import PARTIAL, atomic, publish, scratch
from finetune.run.folder import RunFolder, set_aside
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.tensors import Lazy, Tensors

_ADAPTER_PARTS_IN_MEMORY = 8  # past these, training waits for the disk


def saves_adapter(config: Config) -> bool:
    return config.lora.enable and config.save_adapters


def lacks_serving_files(manifest: Manifest) -> bool:
    """Says whether they were never written. Those that the user moved away are still listed."""
    return all(format.is_state(name) for name in manifest["files"])


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class ServingFiles:
    """Writes a checkpoint's adapter or merged model.

    Create it before the base is loaded, so that it notices later edits to the base's files.
    """

    def __init__(self, config: Config, base: BaseModel, info: AdapterInfo) -> None:
        self.base = base
        self.info = info
        self.as_adapter = saves_adapter(config)
        self._stamps = {}
        if not self.as_adapter or config.lora.train_embeddings:  # or they are not read again
            self._stamps = {path: _stamp(path) for path in base.files.weight_files()}

    def add_to(self, checkpoint: Checkpoint, weights: Tensors | None = None) -> None:
        """Writes and lists the files, from `weights` or the checkpoint's. A failure only warns."""
        try:
            self._write(checkpoint, weights or format.read_tensors(checkpoint.path, "weights"))
        except Exception as error:
            if checkpoint.path.exists():
                self._warn(checkpoint.path, error)

    def _write(self, checkpoint: Checkpoint, weights: Tensors) -> None:
        self._require_same_base()
        # The loss may come before or after they are written, and they are the same either way.
        made_by = provenance_in(checkpoint.manifest) | {"eval_loss": None}
        trained = Trained(weights, self.info, provenance=made_by)
        with scratch(checkpoint.path / "serving", folder=True) as staging:
            write_in_base_format(staging, self.base, trained, self.as_adapter)
            self._require_same_base()
            written = format.digests(staging)
            for folder in list(staging.iterdir()):
                place = checkpoint.path / folder.name
                if not place.exists():
                    publish(folder, place)
                elif format.digests(place) != format.digests(folder):
                    return  # the user has exported there, and pruning must not take it for ours
        checkpoint.manifest["files"] |= written
        with warning_on_failure(f"The manifest of {checkpoint.path} lists only its state."):
            format.write_manifest(checkpoint.path, checkpoint.manifest)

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


def _was_added_to(checkpoint: Path, manifest: Manifest) -> bool:
    written = {*manifest["files"], format.MANIFEST}
    for path in checkpoint.rglob("*"):
        name = path.relative_to(checkpoint)
        is_leftover = any(part.endswith(PARTIAL) for part in name.parts)
        if path.is_file() and not is_leftover and str(name) not in written:
            return True
    return False


def _is_read_only(checkpoint: Path) -> bool:
    """Says whether any part is read-only, since removing the rest would leave it damaged."""
    for path in (checkpoint, *checkpoint.rglob("*")):
        # The mode counts for root too: it says that the user wants this kept.
        if not path.stat().st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
            return True
    return False


class Retention:
    """Prunes old checkpoints. It reads the manifests once, and the writer adds each new one."""

    def __init__(self, run_dir: Path, run_id: str) -> None:
        self.manifests = manifests_of_run(run_dir, run_id)
        self._spared: set[Path] = set()  # the user has been told of these

    def prune(self, keep: int, final_steps: list[int], edited_at: int = 0) -> None:
        """Keeps the newest, leading and final ones, and any read-only, added to or in use."""
        present = [path for path in self.manifests if path.exists()]
        present.sort(key=lambda path: self.manifests[path]["step"], reverse=True)
        self.manifests = {path: self.manifests[path] for path in present}
        leading = leading_checkpoints(
            {path: each for path, each in self.manifests.items() if each["step"] > edited_at}
        )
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
                if not format.drop_optimizer(path, manifest):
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
            format.remove_unless_held(path)


class CheckpointWriter:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        serving: ServingFiles,
        on_change: Callable[[], None],
    ) -> None:
        self.on_change = on_change
        self.config = config
        self.folder = folder
        self.serving = serving
        self._thread = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._write_vanished = False
        self._use_folder(folder.path)

    def _use_folder(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self._retention = Retention(run_dir, self.folder.record["id"])
        # Kept apart from the manifests, which only the writing thread may touch.
        self._evaluated = [Checkpoint(*item).progress for item in self._retention.manifests.items()]

    def has_lost_work(self) -> bool:
        """Says whether the run folder or a write in progress was removed, so it must save again."""
        return self._write_vanished or self.folder.current() != self.run_dir

    def wait(self) -> None:
        """Waits for the writes in progress, and raises what they raised."""
        while self._writes:
            self._take_result()

    def raise_if_failed(self) -> None:
        while self._writes and self._writes[0].done():
            self._take_result()

    def _take_result(self) -> None:
        try:
            self._writes.popleft().result()
        except FileNotFoundError:
            self._write_vanished = True
        except (OSError, UserError):
            if not self.has_lost_work():
                raise

    def close(self) -> None:
        """Lets a write that is under way end, whatever has ended the run."""
        self._thread.shutdown()

    def write(self, parts: Iterator[dict[str, Tensor]], manifest: Manifest, prune: bool) -> None:
        """Starts a write, and returns once it has all `parts`. Wait for earlier writes first."""
        self._write_vanished = False
        if self.folder.current() != self.run_dir:
            self._use_folder(self.folder.path)
        path = format.checkpoint_path(self.run_dir, manifest["step"])
        if path.exists():
            log.warning(f"{path} was in the way, and is now {set_aside(path, 'other')}")
        self._evaluated.append(Checkpoint(path, manifest).progress)
        manifest = manifest | {"provenance": provenance_of(self.folder.record)}
        with ExitStack() as stack:
            partial_folder = stack.enter_context(atomic(path, folder=True))
            writes, adapters = self._write_parts(partial_folder, parts)
            renaming = stack.pop_all()  # `commit` takes over the duty to rename the folder

        def commit() -> None:
            with renaming:
                for write in writes:
                    write.result()
                checkpoint = Checkpoint(path, format.write_manifest(partial_folder, manifest))
            self._retention.manifests[path] = checkpoint.manifest
            self.on_change()
            self.serving.add_to(checkpoint, adapters)
            if prune:
                self._prune()
            self.on_change()

        self._writes.append(self._thread.submit(commit))

    def _write_parts(
        self, folder: Path, parts: Iterator[dict[str, Tensor]]
    ) -> tuple[list[Future[None]], Tensors]:
        """Submits the parts. Returns their futures, and the adapters, which stay in memory."""
        is_lora = self.config.lora.enable
        in_memory = _ADAPTER_PARTS_IN_MEMORY if is_lora else 1
        writes: list[Future[None]] = []
        adapters = {}
        try:
            for number, part in enumerate(parts):
                for name, tensor in part.items():
                    if is_lora and name.startswith("weights/"):
                        adapters[name.removeprefix("weights/")] = Lazy.of(tensor)
                earlier, _ = wait(writes[:-in_memory])
                if any(write.exception() for write in earlier):
                    continue  # the commit will raise it, and the other ranks are still sending
                writes.append(self._thread.submit(format.write_part, folder, number, part))
        except Exception:
            wait(writes)  # before their folder is removed
            raise
        return writes, adapters

    def would_lead(self, progress: Progress) -> bool:
        """Says whether this step has a higher score, or a lower loss, than any that was saved."""
        if progress.eval_loss is None:
            return False
        edited_at = self.folder.record.get("edited_at", 0)
        others = [other for other in self._evaluated if other.eval_loss is not None]
        others = [other for other in others if other.step > edited_at]
        has_lowest_loss = all(progress.eval_loss < (other.eval_loss or 0) for other in others)
        return has_lowest_loss or all(progress.merit > other.merit for other in others)

    def record_evaluation(self, progress: Progress) -> None:
        """Adds the metrics to the checkpoint of a step that was saved before its evaluation."""
        self._evaluated.append(progress)
        self._writes.append(self._thread.submit(self._record_evaluation, progress))

    def _record_evaluation(self, progress: Progress) -> None:
        path = format.checkpoint_path(self.run_dir, progress.step)
        manifest = self._retention.manifests.get(path)
        if manifest is None or not path.exists() or not self.folder.holds(self.run_dir):
            return
        manifest["eval_loss"] = progress.eval_loss
        manifest["eval_score"] = progress.eval_score
        manifest["evaluation_owed"] = progress.evaluation_owed
        with warning_on_failure(f"{path} is saved, but without its evaluation loss."):
            format.write_manifest(path, manifest)
        self._prune()
        self.on_change()

    def tidy(self) -> None:
        """Prunes a finished run and drops its optimizer state, once writes and uploads are over."""
        if self.config.mirror:
            self._prune()  # an upload may have held an old one
        if not self.config.keep_optimizer and self.folder.holds(self.run_dir):
            self._retention.drop_optimizer_state()

    def _prune(self) -> None:
        if self.config.num_ckpt_keep and self.folder.holds(self.run_dir):
            record = self.folder.record
            self._retention.prune(
                self.config.num_ckpt_keep, record.get("final_steps", []), record.get("edited_at", 0)
            )
