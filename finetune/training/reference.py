"""The reference: what the model, as the run began, made of each pair. It is computed once."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from torch import Tensor

from finetune.batching.scheduler import Cutter, PairCutter
from finetune.data.packing import Pack, Part
from finetune.engine.engine import Engine
from finetune.errors import log, warning_on_failure
from finetune.inference.losses import by_source, in_groups
from finetune.io.files import atomic
from finetune.run.folder import REFERENCE_FILE, RunFolder
from finetune.training.job import Job
from model.objective import Outputs

Table = dict[int, tuple[float, float]]

_SECONDS_BETWEEN_NEWS = 30.0
_SECONDS_BETWEEN_SAVES = 300.0


def _owner(folder: RunFolder) -> str:
    """A run without a checkpoint begins anew, perhaps from an adapter that has changed."""
    return folder.saved["id"] + folder.saved.get("started_from", {}).get("fingerprint", "")


def _checksum(tensors: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the SHA-256 of the table and its owner, as bytes."""
    digest = hashlib.sha256()
    for name in ("run", "digests", "log_probs"):
        digest.update(f"{tensors[name].dtype}{tensors[name].shape}".encode())
        digest.update(tensors[name].tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def read_reference(folder: RunFolder) -> Table:
    """Empty unless this run saved it."""
    path = folder.path / REFERENCE_FILE
    if not path.exists():
        return {}
    try:
        saved = load_file(path)
        # The run folder's format lets a file have none.
        if "checksum" in saved and not np.array_equal(saved["checksum"], _checksum(saved)):
            raise ValueError("its checksum differs")
        if saved["run"].tobytes().decode() != _owner(folder):
            return {}
        sides = map(tuple, saved["log_probs"].tolist())
        return dict(zip(saved["digests"].tolist(), sides, strict=True))
    except (SafetensorError, KeyError, ValueError):
        log.warning(f"{path} is damaged, so the reference is computed again.")
        return {}


def _save(table: Table, folder: RunFolder) -> None:
    path = folder.current() / REFERENCE_FILE
    tensors: dict[str, np.ndarray] = {
        "run": np.frombuffer(_owner(folder).encode(), np.uint8),
        "digests": np.array(list(table), np.uint64),
        "log_probs": np.array(list(table.values()), np.float32),
    }
    with warning_on_failure("A resume will compute the reference again."), atomic(path) as partial:
        save_file(tensors | {"checksum": _checksum(tensors)}, partial)


def _digests(parts: Iterable[Part]) -> set[int]:
    return {digest for part in parts for digest in part.column("digest").tolist()}


def unscored(job: Job, table: Table, done: int) -> list[tuple[Cutter, list[Pack]]]:
    """The steps and evaluations that bring a new pair.

    They are cut as they will be later, so that they round alike and the first loss is ln 2.
    """
    workload = job.workload
    wanted = _digests(job.data.train)

    def groups() -> Iterator[tuple[Cutter, list[Pack]]]:
        for packs in by_source(job.data.eval_packs()).values():
            for group in in_groups(packs, workload.cutter.ranks):
                yield workload.evaluation_cutter, group
        for number, packs in enumerate(job.data.step_packs(job.packs_per_step), 1):
            if not wanted:
                return
            if number > done:
                yield workload.cutter, packs

    known = set(table)
    wanted -= known
    found = []
    for cutter, packs in groups():
        if new := _digests(packs) - known:
            found.append((cutter, packs))
            known |= new
            wanted -= new
    return found


def _sides(outputs: Outputs) -> Tensor:
    return outputs.sum_by_sample(outputs.log_probs())


def score(engine: Engine, cutter: Cutter, packs: list[Pack]) -> Table:
    """Every rank calls it, and gets the pairs of all."""
    runtime = engine.runtime
    passes = cutter.passes(packs, engine.sharding.data_rank)
    results = []
    for inputs, _ in engine.in_turn(passes):
        results.append(engine.infer(inputs, _sides))
        runtime.end_graph()
    own: Table = {}
    for digests, sums in zip(passes.pairs, results, strict=True):
        if sums is not None and engine.reports_passes:
            values = sums.cpu().tolist()
            own |= {digest: (values[2 * n], values[2 * n + 1]) for n, digest in enumerate(digests)}
    return {digest: sides for part in runtime.from_all_ranks(own) for digest, sides in part.items()}


def complete_reference(
    engine: Engine, table: Table, groups: list[tuple[Cutter, list[Pack]]], folder: RunFolder | None
) -> float:
    """Adds to `table`, and gives the seconds that it took. Rank 0 has `folder`."""
    log.info("Computing the reference's log-probabilities, once for the whole run.")
    seconds = 0.0
    told = saved = time.perf_counter()
    for number, (cutter, packs) in enumerate(groups, 1):
        started = time.perf_counter()
        scored = score(engine, cutter, packs)
        table |= {digest: sides for digest, sides in scored.items() if digest not in table}
        now = time.perf_counter()
        seconds += now - started
        if now - told > _SECONDS_BETWEEN_NEWS:
            log.info(f"  {number / len(groups):.0%}")
            told = now
        if folder and (number == len(groups) or now - saved > _SECONDS_BETWEEN_SAVES):
            _save(table, folder)
            saved = now
    engine.release(always=True)  # or a checkpoint would be restored behind gathered copies
    return seconds


def with_reference(job: Job, table: Table) -> Job:
    workload = job.workload
    training, evaluation = workload.cutter, workload.evaluation_cutter
    assert isinstance(training, PairCutter) and isinstance(evaluation, PairCutter)
    workload = replace(
        workload,
        cutter=replace(training, reference=table),
        evaluation_cutter=replace(evaluation, reference=table),
    )
    return replace(job, workload=workload)
