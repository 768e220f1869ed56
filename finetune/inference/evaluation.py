"""An objective's loss and metrics on held-out packs."""

from dataclasses import dataclass, field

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
    runtime = engine.runtime
    sources = by_source(packs)
    rows = [_own_sums(engine, objective, own, cutter) for own in sources.values()]
    sums = runtime.sum_over_ranks(torch.stack(rows))
    runtime.end_graph()
    sums = sums.cpu()
    scores = Scores.of(objective, packs, sums.sum(0).tolist())
    if len(sources) > 1:
        for (name, own), row in zip(sources.items(), sums.tolist(), strict=True):
            scores.by_source[name] = Scores.of(objective, own, row).loss
    return scores


def _own_sums(engine: Engine, objective: Objective, packs: list[Pack], cutter: Cutter) -> Tensor:
    sums = engine.runtime.device.upload(torch.zeros(1 + len(objective.metric_names)))
    for group in in_groups(packs, cutter.ranks):
        sums = sums + engine.evaluate(cutter.passes(group, engine.sharding.data_rank), objective)
        engine.runtime.end_graph()
    return sums
