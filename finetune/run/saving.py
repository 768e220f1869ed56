"""Saves and restores a run. Rank 0 collects full tensors, so the layout leaves no trace."""

import math
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

from torch import Tensor

from finetune.checkpoint import format
from finetune.checkpoint.format import Manifest
from finetune.checkpoint.history import Checkpoint, Progress
from finetune.config.schema import Config
from finetune.engine.engine import Engine
from finetune.engine.loading import load_trained
from finetune.engine.optimizer import Optimizer
from finetune.errors import NonFinite, UserError, log
from finetune.io.files import require_space
from finetune.run.folder import set_aside
from finetune.run.writer import CheckpointWriter, saves_adapter
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo
from finetune.weights.tensors import Tensors, total_bytes
from model.blueprint import Blueprint

_SMALL_FILES_BYTES = 2**16
PART_BYTES = 2**30
_STATE_BYTES = 12  # for each trained number: it and Adam's two moments, in fp32


def require_room_for_checkpoints(config: Config, run_dir: Path, steps: int, size: int) -> None:
    """Raises unless the disk can hold the most checkpoints that the run will keep at once."""
    at_once = math.ceil(steps / config.ckpt_freq) if config.ckpt_freq > 0 else 1
    if config.num_ckpt_keep:
        # Beside those kept there is the one being written, and the best by score and by loss.
        beside = 3 if config.evaluates else 1
        at_once = min(at_once, config.num_ckpt_keep + beside)
    count = 0 if config.no_ckpt else max(at_once - len(format.checkpoints(run_dir)), 1)
    what = f"this run, with {count} checkpoint(s) to come,"
    require_space(run_dir, count * size + _SMALL_FILES_BYTES, what)


def checkpoint_bytes(config: Config, blueprint: Blueprint, base: BaseModel) -> int:
    trained = sum(math.prod(shape) for shape in blueprint.trainable.values())
    if saves_adapter(config):
        serving_files = trained * base.dtype.itemsize
    else:
        serving_files = total_bytes(base.tensors)
    return trained * _STATE_BYTES + serving_files


class Checkpointer:
    """Saves and restores. Every rank makes the same calls, and only rank 0 has a `writer`."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        optimizer: Optimizer,
        writer: CheckpointWriter | None,
        info: AdapterInfo,
        run_id: str,
        frozen: Tensors,
    ) -> None:
        self.frozen = frozen  # what rank 0 keeps of init_from, which is saved among the weights
        self.config = config
        self.engine = engine
        self.optimizer = optimizer
        self.writer = writer
        self.info = info
        self.run_id = run_id
        self.groups: dict[str, Mapping[str, Tensor]] = {"weights": engine.trainable}
        self.groups.update(optimizer.moments)
        self.saved_step = 0
        self._timer_started = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        self.saved_step = checkpoint.progress.step
        for group in self.groups:
            is_first = self.engine.runtime.rank == 0
            saved = self._read_group(checkpoint.path, group) if is_first else None
            load_trained(self.engine, saved, into=self.groups[group])
        counters = checkpoint.manifest["optimizer"]
        assert counters is not None  # a run that has dropped them is refused before this
        self.optimizer.load_counters(counters)
        self.engine.runtime.end_graph()

    def _read_group(self, path: Path, group: str) -> Tensors:
        saved = format.read_tensors(path, group)
        saved = {name: lazy for name, lazy in saved.items() if name not in self.frozen}
        shapes = {name: lazy.shape for name, lazy in saved.items()}
        if shapes != self.engine.blueprint.trainable:
            raise UserError(
                f"{path} holds other tensors than this run trains. Move it out of the run folder."
            )
        return saved

    def wants_to_save(self) -> bool:
        """Says whether an unplanned checkpoint is due. Only rank 0 knows, and tells the others."""
        if not self.writer or self.config.no_ckpt:
            return False
        if self.writer.has_lost_work():
            return True
        minutes = (time.monotonic() - self._timer_started) / 60
        if not 0 < self.config.ckpt_minutes <= minutes:
            return False
        self._timer_started = time.monotonic()
        return self._has_room_to_spare("the checkpoint that ckpt_minutes asks for")

    def _has_room_to_spare(self, what: str) -> bool:
        """Says whether an unplanned checkpoint would leave room for the last step's."""
        assert self.writer
        size = checkpoint_bytes(self.config, self.engine.blueprint, self.writer.serving.base)
        run_dir = self.writer.folder.current()
        if shutil.disk_usage(run_dir).free >= 2 * size:
            return True
        log.warning(
            f"{run_dir}: {what} is left out, to keep room for the last step's. "
            f"Each takes {size / 2**20:,.1f} MiB. Free some space."
        )
        return False

    def raise_if_failed(self) -> None:
        if self.writer:
            self.writer.raise_if_failed()

    def _wait(self) -> None:
        if self.writer:
            self.writer.wait()
        # The others wait for a slow disk here, and not inside a device's collective.
        self.engine.runtime.barrier()

    def save(self, progress: Progress, prune: bool = True) -> None:
        """Starts saving a checkpoint, and returns once rank 0 has the tensors. A collective."""
        if self.config.no_ckpt:
            return
        self._wait()
        if self.writer:
            # The evaluation may yet show that the older checkpoints are the good ones.
            prune = prune and not progress.evaluation_owed
            self.writer.write(self._parts(progress.step), self._manifest(progress), prune)
        else:
            for _ in self._full_tensors():
                pass
        self.saved_step = progress.step
        self._timer_started = time.monotonic()

    def evaluated(self, progress: Progress) -> None:
        """Records the metrics in the step's checkpoint, or saves a new best. A collective."""
        step = progress.step
        if step == 0 or self.config.no_ckpt:
            return
        if step == self.saved_step:
            if self.writer:
                self.writer.record_evaluation(progress)
            return
        leads = self.writer is not None and self.writer.would_lead(progress)
        saves = leads and self._has_room_to_spare(f"the checkpoint of step {step}, a new best,")
        if self.engine.runtime.max_over_ranks(saves):
            self.save(progress)

    def finish(self, progress: Progress) -> None:
        """Returns once `progress`, which was saved last, is on disk. A collective."""
        if self.config.no_ckpt or self._wait_until_saved():
            return
        self.save(progress)
        if not self._wait_until_saved():
            raise UserError(
                f"Step {progress.step} was removed twice while it was being saved. "
                f"Stop whatever removes files from {self.config.run_dir}, and run the same command."
            )

    def _wait_until_saved(self) -> bool:
        self._wait()
        is_lost = self.writer is not None and self.writer.has_lost_work()
        return not self.engine.runtime.max_over_ranks(is_lost)

    def step_diverged(self, step: int) -> Path | None:
        """Saves the step before, pruning nothing. Returns the newest checkpoint. A collective."""
        last_good = Progress(step - 1, eval_loss=None, evaluation_owed=False)
        if last_good.step > self.saved_step:
            self.save(last_good, prune=False)
        if last_good.step > 0:
            self.finish(last_good)
        return self.engine.runtime.from_rank0(partial(self._note_divergence, step))

    def evaluation_diverged(self, step: int) -> Path | None:
        """Sets that step's checkpoint aside, and returns the newest one left. A collective."""
        self._wait()
        if self.writer and 0 < step == self.saved_step and not self.config.no_ckpt:
            path = format.checkpoint_path(self.writer.folder.current(), step)
            if path.exists():
                log.warning(f"Step {step} is set aside as {set_aside(path, 'diverged')}")
        return self.engine.runtime.from_rank0(partial(self._note_divergence, step))

    def _note_divergence(self, step: int) -> Path | None:
        assert self.writer
        self.writer.folder.note_divergence(step)
        return next(iter(format.checkpoints(self.writer.folder.path).values()), None)

    def _full_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields each full tensor with its group and name, on rank 0. A collective."""
        for name, lazy in self.frozen.items():
            yield "weights", name, lazy.load()
        for group, parts in self.groups.items():
            for name, full in self.engine.full_state_dict(parts):
                yield group, name, full

    def _parts(self, step: int) -> Iterator[dict[str, Tensor]]:
        part: dict[str, Tensor] = {}
        part_bytes = 0
        for group, name, full in self._full_tensors():
            if not full.isfinite().all():
                self._note_divergence(step)
                raise NonFinite(
                    f"Step {step} made {name} non-finite, so it is not saved. "
                    "Lower optim.lr, and run the same command."
                )
            starts_moments = group != "weights" and next(iter(part), "").startswith("weights/")
            if starts_moments:  # in parts of their own, which a finished run can drop
                yield part
                part = {}
                part_bytes = 0
            part[f"{group}/{name}"] = full
            part_bytes += full.nbytes
            if part_bytes >= PART_BYTES:
                yield part
                part = {}
                part_bytes = 0
        if part:
            yield part

    def _manifest(self, progress: Progress) -> Manifest:
        packs = progress.step * self.engine.layout.data * self.config.num_microbatches
        return {
            "run_id": self.run_id,
            "step": progress.step,
            "packs": None if self.config.records_per_step else packs,
            "seed": self.config.seed,
            "eval_loss": progress.eval_loss,
            "eval_score": progress.eval_score,
            "evaluation_owed": progress.evaluation_owed,
            "optimizer": self.optimizer.counters(),
            "recipe": asdict(self.info),
        }
