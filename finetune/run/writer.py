"""Puts checkpoints on disk, from a thread of rank 0, while training goes on.

state/ is committed first. The files for serving and pruning follow, and can only warn.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.config.schema import Config
from finetune.errors import UserError, log, warning_on_failure
from finetune.files import atomic
from finetune.run.folder import FINAL_STEPS, RunFolder, set_aside
from finetune.run.progress import Checkpoint, Progress
from finetune.run.provenance import provenance_of
from finetune.run.retention import Retention
from finetune.run.serving import ServingFiles
from finetune.weights import state
from finetune.weights.tensors import Lazy, Tensors

_ADAPTER_PARTS_IN_MEMORY = 8  # past these, training waits for the disk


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
        self._settle_in(folder.path)

    def _settle_in(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self._retention = Retention(run_dir, self.folder.saved["id"])
        # Kept apart from the manifests, which only the writing thread may touch.
        self._evaluated = [Checkpoint(*own).progress for own in self._retention.manifests.items()]

    def has_lost_work(self) -> bool:
        """The run's folder, or the checkpoint being written, was removed. Saving mends that."""
        return self._write_vanished or self.folder.current() != self.run_dir

    def wait(self) -> None:
        """Raises what a write raised."""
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

    def _submit(self, write: Callable[[], None]) -> None:
        self._writes.append(self._thread.submit(write))

    def write(
        self, parts: Iterator[dict[str, Tensor]], manifest: dict[str, Any], prune: bool
    ) -> None:
        """Returns once it has all of `parts`. The earlier writes must have been waited for."""
        self._write_vanished = False
        if self.folder.current() != self.run_dir:
            self._settle_in(self.folder.path)
        path = state.checkpoint_path(self.run_dir, manifest["step"])
        if path.exists():
            log.warning(f"{path} was in the way, and is now {set_aside(path, 'other')}")
        self._evaluated.append(Checkpoint(path, manifest).progress)
        manifest = manifest | {"provenance": provenance_of(self.folder.saved)}
        with ExitStack() as stack:
            partial_folder = stack.enter_context(atomic(path, folder=True))
            writes, adapters = self._write_parts(partial_folder, parts)
            # The last write takes over the parts' errors, and the duty to commit the folder.
            commit = partial(self._commit, stack.pop_all(), writes, partial_folder, manifest)
            self._submit(partial(self._finish, commit, path, adapters, prune))

    def _write_parts(
        self, folder: Path, parts: Iterator[dict[str, Tensor]]
    ) -> tuple[list[Future[None]], Tensors]:
        """Returns their writes, and the adapters, which are small enough to keep."""
        is_lora = self.config.lora.enable
        in_memory = _ADAPTER_PARTS_IN_MEMORY if is_lora else 1
        writes: list[Future[None]] = []
        adapters = {}
        try:
            for number, part in enumerate(parts):
                for name, whole in part.items():
                    if is_lora and name.startswith("weights/"):
                        adapters[name.removeprefix("weights/")] = Lazy.of(whole)
                earlier, _ = wait(writes[:-in_memory])
                if any(write.exception() for write in earlier):
                    continue  # the commit will raise it, and the other ranks are still sending
                writes.append(self._thread.submit(state.write_part, folder, number, part))
        except Exception:
            wait(writes)  # before their folder is removed
            raise
        return writes, adapters

    def _commit(
        self,
        renaming: ExitStack,
        writes: list[Future[None]],
        folder: Path,
        manifest: dict[str, Any],
    ) -> dict[str, Any]:
        with renaming:
            for write in writes:
                write.result()
            return state.write_manifest(folder, manifest)

    def _finish(
        self, commit: Callable[[], dict[str, Any]], path: Path, adapters: Tensors, prune: bool
    ) -> None:
        checkpoint = Checkpoint(path, commit())
        self._retention.manifests[path] = checkpoint.manifest
        self.on_change()
        self.serving.add_to(checkpoint, adapters)
        if prune:
            self._prune()
        self.on_change()

    def would_lead(self, progress: Progress) -> bool:
        """Says whether this step has a higher score, or a lower loss, than any that was saved."""
        if progress.eval_loss is None:
            return False
        others = [own for own in self._evaluated if own.eval_loss is not None]
        has_lowest_loss = all(progress.eval_loss < (own.eval_loss or 0) for own in others)
        return has_lowest_loss or all(progress.merit > own.merit for own in others)

    def record_evaluation(self, progress: Progress) -> None:
        """In the checkpoint of that step, which was saved before it was evaluated."""
        self._evaluated.append(progress)
        self._submit(partial(self._record_evaluation, progress))

    def _record_evaluation(self, progress: Progress) -> None:
        path = state.checkpoint_path(self.run_dir, progress.step)
        manifest = self._retention.manifests.get(path)
        if manifest is None or not path.exists() or not self.folder.holds(self.run_dir):
            return
        manifest.update(asdict(progress))
        with warning_on_failure(f"{path} is saved, but without its evaluation loss."):
            state.write_manifest(path, manifest)
        self._prune()
        self.on_change()

    def tidy(self) -> None:
        """For a finished run, when nothing is being written or uploaded."""
        if self.config.mirror:
            self._prune()  # an upload may have held an old one
        if not self.config.keep_optimizer and self.folder.holds(self.run_dir):
            self._retention.drop_optimizer_state()

    def _prune(self) -> None:
        if self.config.num_ckpt_keep and self.folder.holds(self.run_dir):
            self._retention.prune(self.config.num_ckpt_keep, self.folder.saved.get(FINAL_STEPS, []))
