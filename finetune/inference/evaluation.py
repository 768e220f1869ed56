"""An objective's loss and metrics on held-out packs."""

from dataclasses import dataclass

import torch

from finetune.data.packing import Pack
from finetune.parallel.engine import Engine
from finetune.parallel.passes import counts_of
from model.objective import Objective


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


def evaluate(engine: Engine, objective: Objective, packs: list[Pack]) -> Scores:
    runtime = engine.runtime
    ranks = engine.layout.data
    sums = runtime.device.upload(torch.zeros(1 + len(objective.metric_names)))
    # A pack for each rank at a time, which keeps a lazy device's graph small.
    for start in range(0, len(packs), ranks):
        passes = engine.cut(packs[start : start + ranks], passes_per_rank=1)
        sums = sums + engine.evaluate(passes, objective)
        runtime.end_graph()
    sums = runtime.sum_over_ranks(sums)
    runtime.end_graph()
    return Scores.of(objective, packs, sums.tolist())
