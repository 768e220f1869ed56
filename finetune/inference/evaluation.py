"""An objective's loss and metrics on held-out packs."""

from dataclasses import dataclass

import torch

from finetune.data.packing import Pack
from finetune.parallel.engine import Engine
from finetune.parallel.passes import Cutter, counts_of
from model.objective import Objective

_PACKS_A_RANK = 128


@dataclass(frozen=True)
class Scores:
    loss: float
    metrics: dict[str, float]

    @staticmethod
    def of(objective: Objective, packs: list[Pack], sums: list[float]) -> "Scores":
        """`sums` has the loss and then the metrics, each summed over all of `packs`."""
        normaliser = objective.normaliser(counts_of(packs))
        loss, *metrics = (value / normaliser for value in sums)
        return Scores(loss, dict(zip(objective.metric_names, metrics, strict=True)))


def in_groups(packs: list[Pack], ranks: int) -> list[list[Pack]]:
    """Each is one tree."""
    size = _PACKS_A_RANK * ranks
    return [packs[start : start + size] for start in range(0, len(packs), size)]


def evaluate(engine: Engine, objective: Objective, packs: list[Pack], cutter: Cutter) -> Scores:
    runtime = engine.runtime
    sums = runtime.device.upload(torch.zeros(1 + len(objective.metric_names)))
    for group in in_groups(packs, cutter.ranks):
        sums = sums + engine.evaluate(cutter.passes(group, engine.sharding.data_rank), objective)
        runtime.end_graph()
    sums = runtime.sum_over_ranks(sums)
    runtime.end_graph()
    return Scores.of(objective, packs, sums.tolist())
