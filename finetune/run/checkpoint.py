"""Saves and restores a run. Rank 0 collects whole tensors, so a checkpoint doesn't depend on the layout."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.config.schema import Config
from finetune.errors import UserError, log
from finetune.files import PARTIAL, atomic, remove
from finetune.parallel.engine import Engine
from finetune.parallel.loading import stream
from finetune.parallel.optimizer import Optimizer
from finetune.weights import state
from finetune.weights.base import BaseModel
from finetune.weights.export import write_in_base_format
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.tensors import Lazy
from model.blueprint import Blueprint

PART_BYTES = 2**30
_PARTS_IN_MEMORY = 8  # past these, training waits for the disk


def checkpoint_bytes(config: Config, blueprint: Blueprint, base: BaseModel) -> int:
    trained = sum(map(math.prod, blueprint.trainable.values()))
    whole_model = sum(lazy.nbytes for lazy in base.tensors.values())
    return 12 * trained + (
        base.dtype.itemsize * trained
        if config.lora.enable and config.save_adapters
        else whole_model
    )


def own_checkpoints(run_dir: Path, run_id: str) -> dict[Path, dict[str, Any]]:
    """With their manifests, newest first."""
    manifests = {}
    for path in state.checkpoints(run_dir).values():
        try:
            manifests[path] = state.read_manifest(path, verify=False)
        except UserError:
            continue
    return {path: manifest for path, manifest in manifests.items() if manifest["run_id"] == run_id}


def best_checkpoint(manifests: dict[Path, dict[str, Any]]) -> Path | None:
    scored = [path for path in manifests if manifests[path]["eval_loss"] is not None]
    return min(scored, key=lambda path: manifests[path]["eval_loss"], default=None)


class Checkpointer:
    """`base` is given on rank 0 only, which writes from a thread while training goes on."""

    def __init__(
        self,
        config: Config,
        optimizer: Optimizer,
        engine: Engine,
        base: BaseModel | None,
        recipe: AdapterInfo,
        run_id: str,
    ) -> None:
        self.config, self.engine, self.optimizer = config, engine, optimizer
        self.base, self.recipe, self.run_id = base, recipe, run_id
        self.groups: dict[str, Any] = {"weights": engine.trainable, **optimizer.moments}
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def restore(self, path: Path, manifest: dict[str, Any]) -> None:
        for group, tensors in self.groups.items():

            def take(name: str, whole: Tensor, tensors: dict[str, Tensor] = tensors) -> None:
                if name in tensors:
                    self.engine.put(name, whole, tensors[name])

            saved = state.read_tensors(path, group) if self.base else None
            if (
                saved is not None
                and {name: lazy.shape for name, lazy in saved.items()}
                != self.engine.blueprint.trainable
            ):
                raise UserError(
                    f"{path} holds other tensors than this run trains. Move it out of the run folder."
                )
            stream(self.engine, saved, take)
        self.optimizer.load_counters(manifest["optimizer"])
        self.engine.runtime.end_graph()

    def wait(self, pending: int = 0) -> None:
        """Until at most this many writes are left. Raises what a finished one raised."""
        while len(self._pending) > pending or (self._pending and self._pending[0].done()):
            self._pending.popleft().result()

    def poll(self) -> None:
        self.wait(len(self._pending))

    def save(self, step: int, packs: int, eval_loss: float | None, evaluation_owed: bool) -> None:
        self.wait()
        self.engine.runtime.max_over_ranks(
            0
        )  # the others wait for a slow disk here, and not inside a device's collective
        path = state.checkpoint_path(Path(self.config.run_dir), step)
        with ExitStack() as stack:
            folder = stack.enter_context(atomic(path, folder=True)) if self.base else path
            weights = self._collect(folder, step)
            progress = {
                "step": step,
                "packs": packs,
                "seed": self.config.seed,
                "eval_loss": eval_loss,
            }
            manifest = {
                "run_id": self.run_id,
                **progress,
                "evaluation_owed": evaluation_owed,
                "optimizer": self.optimizer.counters(),
                "recipe": asdict(self.recipe),
            }
            if self.base:
                parts, self._pending = list(self._pending), deque()
                self._pending.append(
                    self._writer.submit(
                        self._finish, stack.pop_all(), parts, folder, weights, manifest
                    )
                )

    def _collect(self, folder: Path, step: int) -> dict[str, Lazy]:
        """Hands the state to the writer in parts. Returns the adapters, which are small enough to keep."""
        entries = [
            (group, name) for group in self.groups for name in self.engine.blueprint.trainable
        ]
        part, size, number, weights = dict[str, Tensor](), 0, 0, {}
        for group, name in entries:
            whole = self.engine.whole(name, self.groups[group].get(name))
            if whole is None:
                continue
            if not whole.isfinite().all():
                raise UserError(
                    f"Step {step} made {name} non-finite, so nothing is saved. Lower optim.lr."
                )
            if group == "weights" and self.config.lora.enable:
                weights[name] = Lazy.of(whole)
            part[f"{group}/{name}"], size = whole, size + whole.nbytes
            if size >= PART_BYTES or (group, name) == entries[-1]:
                self.wait(_PARTS_IN_MEMORY if self.config.lora.enable else 1)
                self._pending.append(self._writer.submit(state.write_part, folder, number, part))
                part, size, number = {}, 0, number + 1
        return weights

    def _finish(
        self,
        commit: ExitStack,
        parts: list[Future[None]],
        folder: Path,
        weights: dict[str, Lazy],
        manifest: dict[str, Any],
    ) -> None:
        assert self.base
        with commit:
            for part in parts:
                part.result()
            trained = Trained(weights or state.read_tensors(folder, "weights"), self.recipe)
            write_in_base_format(
                folder, self.base, trained, self.config.lora.enable and self.config.save_adapters
            )
            state.write_manifest(folder, manifest)
        self.prune()

    def prune(self) -> None:
        manifests = own_checkpoints(Path(self.config.run_dir), self.run_id)
        best = best_checkpoint(manifests)
        for path in list(manifests)[self.config.num_ckpt_keep or len(manifests) :]:
            files = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
            if files - {*manifests[path]["files"], state.MANIFEST}:
                log.info(f"Keeping {path}, since files were added to it.")
            elif path != best:
                remove(
                    path.rename(path.with_name(f".{path.name}{PARTIAL}"))
                )  # never half there under its name
