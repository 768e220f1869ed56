"""Context parallelism (Ulysses): a rank holds a slice of the tokens, and mixes with some heads.

Attention and scans see the whole micro-batch, so every kernel follows the forest as it does on one
rank. On one rank, the functions that trade tokens for heads change nothing.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from model.batch import Batch
from model.kernels.attention import Attend, Attention, repeat_heads
from model.ranks import RankGroup


def local_slice(batch: Batch, ranks: RankGroup, keep_all_targets: bool) -> tuple[Batch, Tensor]:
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


def by_head(x: Tensor, ranks: RankGroup) -> Tensor:
    """Maps (local tokens, heads, ...) to (tokens, local heads, ...). A collective.

    A convolution's channels serve as heads too.
    """
    if ranks.size == 1:
        return x
    return ranks.all_to_all(x.unflatten(1, (ranks.size, -1)).transpose(0, 1)).flatten(0, 1)


def by_key_head(x: Tensor, ranks: RankGroup) -> Tensor:
    """Does `by_head` for heads that each serve several others, repeated until they divide."""
    copies = ranks.size // math.gcd(x.shape[1], ranks.size)
    return by_head(repeat_heads(x, copies) if copies > 1 else x, ranks)


def by_token(x: Tensor, ranks: RankGroup) -> Tensor:
    """Maps (tokens, local heads, ...) to (local tokens, heads, ...). A collective."""
    if ranks.size == 1:
        return x
    return ranks.all_to_all(x.unflatten(0, (ranks.size, -1))).transpose(0, 1).flatten(1, 2)


def local_heads(parameter: Tensor, ranks: RankGroup) -> Tensor:
    """Returns this rank's rows of a parameter that has one for each head."""
    if ranks.size == 1:
        return parameter
    return parameter.unflatten(0, (ranks.size, -1))[ranks.rank]


class ContextAttend:
    """One layer's kernel. It is made inside compiled blocks, where torch 2.9 takes no dataclass."""

    def __init__(self, inner: Attend, ranks: RankGroup) -> None:
        self.inner = inner
        self.ranks = ranks

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        ranks = self.ranks
        q, k, v = by_head(q, ranks), by_key_head(k, ranks), by_key_head(v, ranks)
        sinks = None if sinks is None else local_heads(sinks, ranks)
        return by_token(self.inner(q, k, v, scale, softcap, sinks), ranks)


class ContextAttention:
    """Trades tokens for heads with the other ranks, around an attention over all the tokens."""

    def __init__(self, inner: Attention, ranks: RankGroup) -> None:
        self.inner = inner
        self.ranks = ranks

    def attend(self, layer: int, window: int | None, two_way: bool = False) -> Attend:
        return ContextAttend(self.inner.attend(layer, window, two_way), self.ranks)
