"""An objective's loss and metrics on held-out packs."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.packing import Pack
from finetune.parallel.engine import Engine
from finetune.parallel.passes import Cutter, counts_of
from model.objective import Objective

_PACKS_A_RANK = 128


@dataclass(frozen=True)
class Scores:
    loss: float
    metrics: dict[str, float]
    by_source: dict[str, float] = field(default_factory=dict)  # the loss, if there are several
    bits_per_byte: float | None = None
    bits_by_source: dict[str, float] = field(default_factory=dict)
    # The summed loss by source, and by row of its token cache, if the objective gives it.
    by_row: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(objective: Objective, packs: list[Pack], sums: list[float]) -> "Scores":
        """`sums` has the loss and then the metrics, each summed over all of `packs`."""
        normaliser = objective.normaliser(counts_of(packs))
        loss, *metrics = (value / normaliser for value in sums)
        return Scores(loss, dict(zip(objective.metric_names, metrics, strict=True)))


def by_source(packs: list[Pack]) -> dict[str, list[Pack]]:
    sources: dict[str, list[Pack]] = {}
    for pack in packs:
        sources.setdefault(pack.source.name, []).append(pack)
    return sources


def in_groups(packs: list[Pack], ranks: int) -> list[list[Pack]]:
    """Each is one tree."""
    size = _PACKS_A_RANK * ranks
    return [packs[start : start + size] for start in range(0, len(packs), size)]


def evaluate(engine: Engine, objective: Objective, packs: list[Pack], cutter: Cutter) -> Scores:
    """Every rank calls it, and gets the same result."""
    runtime = engine.runtime
    sources = by_source(packs)
    rows, losses = zip(
        *(_own_sums(engine, objective, own, cutter) for own in sources.values()), strict=True
    )
    sums = runtime.sum_over_ranks(torch.stack(rows))
    runtime.end_graph()
    sums = sums.cpu()
    scores = Scores.of(objective, packs, sums.sum(0).tolist())
    if len(sources) > 1:
        for (name, own), row in zip(sources.items(), sums.tolist(), strict=True):
            scores.by_source[name] = Scores.of(objective, own, row).loss
    for of_a_rank in runtime.from_all_ranks(losses):
        for name, own_losses in zip(sources, of_a_rank, strict=True):
            scores.by_row.setdefault(name, Counter()).update(own_losses)
    return scores


def _own_sums(
    engine: Engine, objective: Objective, packs: list[Pack], cutter: Cutter
) -> tuple[Tensor, dict[int, float]]:
    """Returns this rank's sums for one source, and its losses by row of the token cache."""
    sums = engine.runtime.device.upload(torch.zeros(1 + len(objective.metric_names)))
    by_row: dict[int, float] = defaultdict(float)
    for group in in_groups(packs, cutter.ranks):
        passes = cutter.passes(group, engine.sharding.data_rank)
        own_sums, by_sample = engine.evaluate(passes, objective)
        sums = sums + own_sums
        engine.runtime.end_graph()
        rows = np.concatenate([pack.rows for pack in group])
        index = group[0].entry.index
        for numbers, losses in zip(passes.samples, by_sample, strict=False):
            own_rows = rows[numbers].tolist()
            if group[0].has_pairs:  # a pair's loss goes to its first row
                pairs = itertools.groupby(own_rows, index["record"].__getitem__)
                own_rows = [next(members) for _, members in pairs]
            values = [] if losses is None else losses.cpu().tolist()
            for row, loss in zip(own_rows, values, strict=False):  # padding follows
                by_row[row] += loss
    return sums, by_row
