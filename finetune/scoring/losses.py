"""Each sample's summed loss, over all ranks."""

import numpy as np
import torch
from torch import Tensor

from finetune.parallel.engine import Engine
from finetune.parallel.passes import Cutter, passes_of
from finetune.parallel.trees.cutting import in_order
from model.batch import Sample
from model.objective import Outputs


def _losses(outputs: Outputs) -> Tensor:
    return -outputs.sum_by_sample(outputs.log_probs())


def sample_losses(engine: Engine, samples: list[Sample]) -> np.ndarray:
    """Every rank calls it, with the same samples."""
    runtime = engine.runtime
    backbone = engine.blueprint.backbone
    cutter = Cutter(
        ranks=runtime.world,
        size=min(runtime.backend.full_speed.tokens, engine.settings.pack_size),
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
