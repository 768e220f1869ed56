"""Context parallelism (Ulysses): each rank holds a stretch of the tokens, and attends with some of the heads.

Attention sees the whole pack, so every kernel keeps samples apart and windows right as it does alone.
"""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from finetune.parallel.collectives import all_to_all
from model.batch import Batch
from model.kernels.attention import Attend, Mask


def own_stretch(batch: Batch, group: ProcessGroup, keep_all_targets: bool) -> Batch:
    """Targets elsewhere are dropped, or kept with a weight of zero."""
    length = len(batch) // group.size()
    own = slice(group.rank() * length, (group.rank() + 1) * length)
    index = batch.target_index - own.start
    held = (index >= 0) & (index < length)
    kept = torch.ones_like(held) if keep_all_targets else held.clone()
    kept[0] |= ~kept.any()  # the loss needs a row, even one that counts for nothing
    targets = (
        index.clamp(0, length - 1)[kept],
        batch.target_token[kept],
        (batch.target_weight * held)[kept],
    )
    return Batch(batch.tokens[own], batch.positions[own], batch.end[own], *targets)


class AcrossRanks:
    def __init__(self, mask: Mask, group: ProcessGroup) -> None:
        self.mask, self.group = mask, group

    def _by_head(self, x: Tensor) -> Tensor:
        """(own tokens, all heads) -> (all tokens, own heads)."""
        ranks = self.group.size()
        copies = ranks // math.gcd(x.shape[1], ranks)  # key heads are repeated until they divide
        x = x[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2)
        return all_to_all(x.unflatten(1, (ranks, -1)).transpose(0, 1), self.group).flatten(0, 1)

    def attend(self, layer: int, window: int | None) -> Attend:
        whole = self.mask.attend(layer, window)

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None) -> Tensor:
            out = whole(self._by_head(q), self._by_head(k), self._by_head(v), scale, softcap)
            return (
                all_to_all(out.unflatten(0, (self.group.size(), -1)), self.group)
                .transpose(0, 1)
                .flatten(1, 2)
            )

        return attend
