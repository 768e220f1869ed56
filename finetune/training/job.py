"""What the preflight checks give a run, and how other machines get its token caches."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.checkpoint.history import Checkpoint, Progress
from finetune.data.cache import TokenCache
from finetune.data.dataset import Dataset
from finetune.data.packing import Part
from finetune.inference.sampler import Vocabulary
from finetune.io.files import remove, write_json
from finetune.planning.plan import Plan
from finetune.planning.workload import Workload
from finetune.run.folder import RunFolder
from finetune.tokenizer.codec import Codec
from finetune.training.validation import HeldOut, ScorePlan
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo

_SEND_BYTES = 2**25  # in one broadcast


@dataclass(frozen=True)
class Job:
    """What every rank needs. The other ranks read neither the model nor the data files."""

    workload: Workload
    data: Dataset
    packs_per_step: int
    stats: dict[str, Any]  # of the data, for the run folder
    adapter_info: AdapterInfo
    # These are for the answers that evaluations generate.
    prompts: list[list[int]]
    prompt_texts: list[str]
    vocabulary: Vocabulary
    scoring: ScorePlan

    @property
    def plan(self) -> Plan:
        return self.workload.plan

    @property
    def steps(self) -> int:
        return self.workload.steps

    def images_in_use(self) -> set[int]:
        """Returns the images of the steps and the validation set. A short run skips the others."""
        data = self.data
        if data.config.num_epochs and not data.mixes_epochs:
            return data.image_ids()
        by_row = {cache.key: cache.images_by_row() for _, cache in data.sources}
        total = len(data.image_ids())
        ids: set[int] = set()
        steps = data.step_packs(self.packs_per_step)
        groups: Iterator[Sequence[Part]] = itertools.chain([data.evaluation], steps)
        for parts in groups:
            for part in parts:
                ids.update(*(by_row[part.cache.key].get(row, ()) for row in part.rows.tolist()))
            if len(ids) == total:
                break
        return ids


@dataclass(frozen=True)
class Start:
    """Where the job starts, according to the run folder."""

    run_id: str
    resume: Checkpoint | None
    finished: int | None = None  # the last step, if the run has nothing left to train
    evaluations: list[Progress] = field(default_factory=list)  # so far


@dataclass(frozen=True)
class RunFiles:
    """What only rank 0 has open."""

    folder: RunFolder
    base: BaseModel
    codec: Codec
    held_out: HeldOut
    modules: dict[str, ModuleType]  # the user's files that have run, as `load_function` keeps them


def copy_to_other_machines(cache: TokenCache, runtime: Runtime) -> None:
    """Sends rank 0's token cache to the machines that lack it. A collective."""
    receives = runtime.local_rank == 0 and not cache.is_whole()
    if not runtime.max_over_ranks(receives):
        return
    summary = runtime.from_rank0(lambda: cache.summary)
    # Machines may share a cache with each other, so each receives into a folder of its own.
    inbox = cache.folder.with_name(f".{cache.key}.from-rank-{runtime.rank}")
    if receives:
        remove(inbox)
        inbox.mkdir(0o700, parents=True)
        write_json(inbox / "summary.json", summary)
    for name, size in summary["sizes"].items():
        for chunk in _broadcast_file(runtime, cache.folder / name, size):
            if receives:
                with (inbox / name).open("ab") as file:
                    file.write(chunk.cpu().numpy().data)
    if receives:
        cache.fill(lambda folder: _move_files(inbox, folder))
        remove(inbox)
    runtime.barrier()


def _broadcast_file(runtime: Runtime, path: Path, size: int) -> Iterator[Tensor]:
    """Yields rank 0's file in chunks on every rank. An empty file is one chunk. A collective."""
    for start in range(0, max(size, 1), _SEND_BYTES):
        count = min(_SEND_BYTES, size - start)
        chunk = None
        if runtime.rank == 0:
            chunk = torch.from_numpy(np.fromfile(path, np.uint8, count, offset=start))
        yield runtime.broadcast(chunk, (count,), torch.uint8)


def _move_files(source: Path, target: Path) -> None:
    for path in source.iterdir():
        path.rename(target / path.name)
