"""Sends tokenized data to the machines that don't share rank 0's cache folder."""

from pathlib import Path

import numpy as np
import torch

from finetune.backends.runtime import Runtime
from finetune.data.cache import TokenCache
from finetune.files import remove, write_json

_SEND_BYTES = 2**25


def copy_to_other_machines(entry: TokenCache, runtime: Runtime) -> None:
    """Sends rank 0's entry to the machines that don't share its cache folder."""
    missing = runtime.local_rank == 0 and not entry.is_whole()
    if not runtime.max_over_ranks(missing):
        return
    summary = runtime.from_rank0(lambda: entry.summary)
    own = entry.folder.with_name(f".{entry.key}.from-rank-{runtime.rank}")
    if missing:
        remove(own)
        own.mkdir(parents=True)
        write_json(own / "summary.json", summary)
    for name, size in summary["sizes"].items():
        for start in range(0, size or 1, _SEND_BYTES):
            count = min(_SEND_BYTES, size - start)
            part = (
                None
                if runtime.rank
                else torch.from_numpy(np.fromfile(entry.folder / name, "u1", count, offset=start))
            )
            received = runtime.broadcast(part, (count,), torch.uint8)
            if missing:
                with (own / name).open("ab") as file:
                    file.write(received.cpu().numpy().data)
    if missing:
        entry.fill(lambda folder: _move_files(own, folder))
        remove(own)
    runtime.barrier()


def _move_files(source: Path, target: Path) -> None:
    for path in source.iterdir():
        path.rename(target / path.name)
