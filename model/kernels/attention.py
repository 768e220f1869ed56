"""Attention over a forest: one interface, and a kernel for each kind of device.

A mask is made once a batch, from the batch on the host. Queries, keys and values are
(tokens, heads, head_dim), with fewer key heads than query heads where they are grouped.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from model.batch import Batch, upload

Attend = Callable[[Tensor, Tensor, Tensor, float, float | None], Tensor]


class Mask(Protocol):
    def attend(self, layer: int, window: int | None) -> Attend:
        """The function (q, k, v, scale, softcap) -> output for one layer."""


def sees(query: Tensor, key: Tensor, end: Tensor, positions: Tensor, window: int | None) -> Tensor:
    visible = (key <= query) & (query < end[key])
    return visible if window is None else visible & (positions[query] - positions[key] < window)


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def masked_attention(
    visible: Tensor | None, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None
) -> Tensor:
    group = q.shape[1] // k.shape[1]
    # Only the CPU kernel takes grouped heads together with a mask.
    if softcap or q.device.type != "cpu":
        k, v = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
    q, k, v = heads_first(q), heads_first(k), heads_first(v)
    if softcap:
        scores = softcap * torch.tanh((q @ k.mT).float() * (scale / softcap))
        scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
        out = scores.softmax(-1).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(
            q, k, v, visible, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )
    return out[0].transpose(0, 1)


class ForestAttention:
    """Builds a kernel's plan once for each window that the layers ask for."""

    multiple = 1  # of which the number of tokens must be one

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.end, self.positions, self.device = batch.end, batch.positions, device
        self._plans: dict[int | None, Attend] = {}

    def attend(self, layer: int, window: int | None) -> Attend:
        if window not in self._plans:
            self._plans[window] = self.plan(window)
        return self._plans[window]

    def plan(self, window: int | None) -> Attend:
        raise NotImplementedError


class DenseAttention(ForestAttention):
    """The reference, and the kernel for static shapes: one tokens x tokens mask."""

    def plan(self, window: int | None) -> Attend:
        index = torch.arange(len(self.end), device=self.device)
        end, positions = upload(self.end, self.device), upload(self.positions, self.device)
        return partial(masked_attention, sees(index[:, None], index, end, positions, window))


class TiledAttention(ForestAttention):
    """Runs anywhere in linear memory: each tile of queries meets only the keys that it can see."""

    TILE = 256

    def plan(self, window: int | None) -> Attend:
        tiles = []
        for start in range(0, len(self.end), self.TILE):
            stop = min(start + self.TILE, len(self.end))
            reachable = self.end[:stop] > start
            if window is not None:
                reachable &= self.positions[:stop] > self.positions[start:stop].min() - window
            tiles.append((start, upload(reachable.nonzero()[:, 0], self.device)))
        end, positions = upload(self.end, self.device), upload(self.positions, self.device)

        def tile(
            start: int,
            keys: Tensor,
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            cap: float | None,
        ) -> Tensor:
            queries = torch.arange(start, start + len(q), device=q.device)
            visible = sees(queries[:, None], keys, end, positions, window)
            return masked_attention(
                visible, q, k.index_select(0, keys), v.index_select(0, keys), scale, cap
            )

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None) -> Tensor:
            run = partial(checkpoint, tile, use_reentrant=False, preserve_rng_state=False)
            parts = zip(tiles, q.split(self.TILE), strict=True)
            return torch.cat(
                [run(start, keys, rows, k, v, scale, softcap) for (start, keys), rows in parts]
            )

        return torch.compiler.disable(attend)
