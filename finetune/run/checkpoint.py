"""Saves and restores a run. Rank 0 collects whole tensors, so the layout leaves no trace."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.config.schema import Config
from finetune.errors import UserError
from finetune.files import atomic
from finetune.parallel.engine import Engine
from finetune.parallel.loading import stream
from finetune.parallel.optimizer import Optimizer
from finetune.run.retention import prune
from finetune.weights import state
from finetune.weights.base import BaseModel
from finetune.weights.export import write_in_base_format
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.tensors import Lazy, Tensors, total_bytes
from model.blueprint import Blueprint

PART_BYTES = 2**30
_ADAPTER_PARTS_IN_MEMORY = 8  # past these, training waits for the disk
_STATE_BYTES = 12  # for each trained number: it and Adam's two moments, in fp32


@dataclass(frozen=True)
class Progress:
    step: int
    eval_loss: float | None
    evaluation_owed: bool  # this step's evaluation is due, and has not been made


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def progress(self) -> Progress:
        manifest = self.manifest
        return Progress(manifest["step"], manifest["eval_loss"], manifest["evaluation_owed"])


def _saves_adapter(config: Config) -> bool:
    return config.lora.enable and config.save_adapters


def checkpoint_bytes(config: Config, blueprint: Blueprint, base: BaseModel) -> int:
    trained = sum(math.prod(shape) for shape in blueprint.trainable.values())
    if _saves_adapter(config):
        serving_files = trained * base.dtype.itemsize
    else:
        serving_files = total_bytes(base.tensors)
    return trained * _STATE_BYTES + serving_files


class Checkpointer:
    """`base` is given on rank 0 only, which writes from a thread while training goes on."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        optimizer: Optimizer,
        base: BaseModel | None,
        info: AdapterInfo,
        run_id: str,
    ) -> None:
        self.config = config
        self.run_dir = Path(config.run_dir)
        self.engine = engine
        self.optimizer = optimizer
        self.base = base
        self.info = info
        self.run_id = run_id
        self.groups: dict[str, Mapping[str, Tensor]] = {"weights": engine.trainable}
        self.groups.update(optimizer.moments)
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()

    def restore(self, checkpoint: Checkpoint) -> None:
        for group in self.groups:
            saved = None
            if self.engine.runtime.rank == 0:
                saved = self._read_group(checkpoint.path, group)
            stream(self.engine, saved, partial(self._restore_tensor, group))
        self.optimizer.load_counters(checkpoint.manifest["optimizer"])
        self.engine.runtime.end_graph()

    def _read_group(self, path: Path, group: str) -> Tensors:
        saved = state.read_tensors(path, group)
        shapes = {name: lazy.shape for name, lazy in saved.items()}
        if shapes != self.engine.blueprint.trainable:
            raise UserError(
                f"{path} holds other tensors than this run trains. Move it out of the run folder."
            )
        return saved

    def _restore_tensor(self, group: str, name: str, whole: Tensor) -> None:
        if name in self.groups[group]:  # or it is another stage's
            self.engine.put(name, whole, into=self.groups[group][name])

    def wait(self, writes_left: int = 0) -> None:
        """Raises what a write raised."""
        while len(self._writes) > writes_left:
            self._writes.popleft().result()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def save(self, progress: Progress) -> None:
        """Every rank calls this. It returns once rank 0 has the tensors."""
        self.wait()
        # The others wait for a slow disk here, and not inside a device's collective.
        self.engine.runtime.barrier()
        if self.engine.runtime.rank != 0:
            for _ in self._whole_tensors():
                pass
            return
        with ExitStack() as stack:
            path = state.checkpoint_path(self.run_dir, progress.step)
            folder = stack.enter_context(atomic(path, folder=True))
            adapters = self._write_state(folder, progress.step)
            manifest = self._manifest(progress)
            # The last write takes over the parts' errors, and the duty to commit the folder.
            parts = list(self._writes)
            self._writes.clear()
            finish = partial(self._finish, stack.pop_all(), parts, folder, adapters, manifest)
            self._writes.append(self._writer.submit(finish))

    def _whole_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each with its group and name, on rank 0. The other ranks only send their parts."""
        for group, parts in self.groups.items():
            for name in self.engine.blueprint.trainable:
                whole = self.engine.whole(name, parts.get(name))
                if whole is not None:
                    yield group, name, whole

    def _write_state(self, folder: Path, step: int) -> Tensors:
        """Hands it to the writer in parts. Returns the adapters, which are small enough to keep."""
        adapters = {}
        part: dict[str, Tensor] = {}
        part_bytes = 0
        number = 0
        for group, name, whole in self._whole_tensors():
            if not whole.isfinite().all():
                raise UserError(
                    f"Step {step} made {name} non-finite, so nothing is saved. Lower optim.lr."
                )
            if group == "weights" and self.config.lora.enable:
                adapters[name] = Lazy.of(whole)
            part[f"{group}/{name}"] = whole
            part_bytes += whole.nbytes
            if part_bytes >= PART_BYTES:
                self._write_part(folder, number, part)
                part = {}
                part_bytes = 0
                number += 1
        if part:
            self._write_part(folder, number, part)
        return adapters

    def _write_part(self, folder: Path, number: int, part: dict[str, Tensor]) -> None:
        self.wait(writes_left=_ADAPTER_PARTS_IN_MEMORY if self.config.lora.enable else 1)
        self._writes.append(self._writer.submit(state.write_part, folder, number, part))

    def _manifest(self, progress: Progress) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "step": progress.step,
            "packs": progress.step * self.engine.packs_per_step,
            "seed": self.config.seed,
            "eval_loss": progress.eval_loss,
            "evaluation_owed": progress.evaluation_owed,
            "optimizer": self.optimizer.counters(),
            "recipe": asdict(self.info),
        }

    def _finish(
        self,
        commit: ExitStack,
        parts: list[Future[None]],
        folder: Path,
        adapters: Tensors,
        manifest: dict[str, Any],
    ) -> None:
        assert self.base
        with commit:
            for part in parts:
                part.result()
            trained = Trained(adapters or state.read_tensors(folder, "weights"), self.info)
            write_in_base_format(folder, self.base, trained, _saves_adapter(self.config))
            state.write_manifest(folder, manifest)
        if self.config.num_ckpt_keep:
            prune(self.run_dir, self.run_id, self.config.num_ckpt_keep)
