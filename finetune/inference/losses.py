"""Each sample's summed loss, over all ranks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from finetune.parallel.engine import Engine
from finetune.parallel.passes import Cutter, passes_of
from finetune.parallel.trees.cutting import in_order
from model.batch import Sample
from model.objective import Outputs

_TREE_TOKENS = 2**22  # that are sent to the ranks and cut at once


def losses_of(engine: Engine, samples: list[Sample]) -> np.ndarray:
    """Every rank calls it, and only rank 0's samples count."""
    groups = _in_groups(samples)
    losses = []
    while group := engine.runtime.from_rank0(lambda: next(groups, None)):
        losses.append(_group_losses(engine, group))
    return np.concatenate(losses)


def _in_groups(samples: list[Sample]) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    tokens = 0
    for sample in samples:
        if tokens > _TREE_TOKENS:
            yield group
            group = []
            tokens = 0
        group.append(sample)
        tokens += len(sample[0])
    yield group


def _losses(outputs: Outputs) -> Tensor:
    return -outputs.sum_by_sample(outputs.log_probs())


def _group_losses(engine: Engine, samples: list[Sample]) -> np.ndarray:
    runtime = engine.runtime
    backbone = engine.blueprint.backbone
    size = runtime.backend.full_speed.tokens
    cutter = Cutter(
        ranks=runtime.world,
        size=size if engine.settings.keeps_trunks else min(size, engine.settings.pack_size),
        room=engine.settings.pack_size,
        shares=backbone.shares_prefixes,
        keeps_trunks=engine.settings.keeps_trunks,
        one_sample_each=not backbone.packs_samples,
    )
    cuts = list(in_order(cutter.cuts([], samples)[runtime.rank]))
    passes = passes_of(cuts, samples, cutter.shares)
    totals = torch.zeros(len(samples), dtype=torch.float64)
    for cut, (inputs, _) in zip(cuts, engine.in_turn(passes), strict=True):
        losses = engine.infer(inputs, _losses)
        assert losses is not None
        numbers = torch.tensor([number for number, _ in cut.samples], dtype=torch.long)
        totals.index_add_(0, numbers, losses[: len(numbers)].cpu().double())
    return np.sum(runtime.from_all_ranks(totals.numpy()), axis=0)
