"""Context parallelism (Ulysses): a rank holds a slice of the tokens, and attends with some heads.

Attention sees the whole micro-batch, so every kernel keeps samples apart as it does on one rank.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from finetune.parallel.sharding import ProcessRanks
from model.batch import Batch
from model.kernels.attention import Attend, Attention, repeat_heads


def local_slice(batch: Batch, ranks: ProcessRanks, keep_all_targets: bool) -> tuple[Batch, Tensor]:
    """Returns this rank's slice of the batch, and a mask of the targets that it kept, (targets,).

    Other ranks' targets are dropped, or with `keep_all_targets` kept with a weight of zero.
    """
    length = len(batch) // ranks.size
    tokens = slice(ranks.rank * length, (ranks.rank + 1) * length)
    index = batch.target_index - tokens.start
    is_local = (index >= 0) & (index < length)
    is_kept = torch.ones_like(is_local) if keep_all_targets else is_local.clone()
    if not is_kept.numpy().any():
        is_kept[0] = True  # the head needs a row, even one that counts for nothing
    local = replace(
        batch.map_tokens(lambda values: values[tokens]),
        target_index=index.clamp(0, length - 1),
        target_weight=batch.target_weight * is_local,
        images=batch.images and batch.images.within(batch.tokens, tokens),
    )
    return local.map_targets(lambda values: values[is_kept]), is_kept


class ContextAttention:
    """Trades tokens for heads with the other ranks, around an attention over all the tokens."""

    def __init__(self, inner: Attention, ranks: ProcessRanks) -> None:
        self.inner = inner
        self.ranks = ranks

    def _by_head(self, x: Tensor) -> Tensor:
        """Maps (local tokens, heads, width) to (tokens, local heads, width). A collective."""
        size = self.ranks.size
        x = repeat_heads(x, size // math.gcd(x.shape[1], size))  # until the key heads divide
        return self.ranks.all_to_all(x.unflatten(1, (size, -1)).transpose(0, 1)).flatten(0, 1)

    def _by_token(self, x: Tensor) -> Tensor:
        """Maps (tokens, local heads, width) to (local tokens, heads, width). A collective."""
        x = self.ranks.all_to_all(x.unflatten(0, (self.ranks.size, -1)))
        return x.transpose(0, 1).flatten(1, 2)

    def attend(self, layer: int, window: int | None, two_way: bool = False) -> Attend:
        inner = self.inner.attend(layer, window, two_way)

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            assert sinks is None, "no backbone with the context axis has them"
            out = inner(self._by_head(q), self._by_head(k), self._by_head(v), scale, softcap)
            return self._by_token(out)

        return attend
