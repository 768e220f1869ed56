"""Attention over a forest: one interface, its mask rule, and the kernels that run on any device.

An Attention is made for each micro-batch, from its tensors on the host. Queries, keys and values
are (tokens, heads, head_dim), with fewer key heads than query heads where they are grouped.
"""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from model.batch import Batch
from model.device import Device
from model.images import two_way_spans
from model.kernels.compiling import mark_dynamic


class Attend(Protocol):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Returns the output, shaped as `q`. A head's sink is an extra score with no value."""


class Attention(Protocol):
    def attend(self, layer: int, window: int | None, two_way: bool = False) -> Attend:
        """Returns a layer's kernel. With `two_way`, an image's tokens all see each other."""


def sees(
    query: Tensor,
    key: Tensor,
    end: Tensor,
    positions: Tensor,
    window: int | None,
    start: Tensor | None = None,
) -> Tensor:
    """Returns the mask: a token sees its ancestors, as far back as the window reaches.

    `start` has the first token that sees each key, which is otherwise the key itself.
    """
    visible = ((key if start is None else start[key]) <= query) & (query < end[key])
    if window is None:
        return visible
    return visible & (positions[query] - positions[key] < window)


def heads_first(x: Tensor) -> Tensor:
    """Turns (tokens, heads, ...) into (1, heads, tokens, ...), as PyTorch's kernels take them."""
    return x.transpose(0, 1)[None]


def tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def repeat_heads(x: Tensor, copies: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns the softmax of (..., heads, queries, keys), less the share of each head's sink."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def add_sinks(out: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Takes the sinks' share from `out` in place, and returns the log-sums with the sinks added."""
    out *= torch.sigmoid(log_sums - sinks)[..., None]
    return torch.logaddexp(log_sums, sinks.float())


def sinks_gradient(
    grad: Tensor, out: Tensor, log_sums: Tensor, sinks: Tensor | None
) -> Tensor | None:
    if sinks is None or not sinks.requires_grad:
        return None
    along_output = (grad.float() * out).sum(-1)
    return -((sinks - log_sums).exp() * along_output).sum(0).to(sinks.dtype)


def masked_attention(
    visible: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None = None,
    *,
    device: Device,
) -> Tensor:
    needs_scores = bool(softcap) or sinks is not None
    if needs_scores or not device.traits.masks_grouped_heads:
        group = q.shape[1] // k.shape[1]
        k = repeat_heads(k, group)
        v = repeat_heads(v, group)
    is_grouped = k.shape[1] != q.shape[1]
    q, k, v = map(heads_first, (q, k, v))
    if needs_scores:
        scores = (q @ k.mT).float() * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        out = softmax_with_sinks(scores.masked_fill(~visible, -torch.inf), sinks).to(v.dtype) @ v
    else:
        if visible.is_floating_point():  # it is added to the scores
            visible = visible.to(q.dtype)
        out = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=is_grouped)
    return tokens_first(out)


class ForestAttention(ABC):
    """An attention kernel. It plans once for each window that the layers ask for.

    Behind a trunk, the keys are padding, the trunk's, and then the batch's own, as `end` and
    `positions` are here. Only the batch's own tokens have queries.
    """

    multiple = 1  # the number of tokens must be a multiple of this
    longest = math.inf  # the most tokens in a micro-batch
    changes_scores = True  # it takes a soft cap and sinks
    # If torch.compile makes this kernel: a slower one for the same device, which starts at once.
    uncompiled: "type[ForestAttention] | None" = None

    def __init__(self, batch: Batch, device: Device) -> None:
        self.depth = len(batch.trunk_end)
        padding = -self.depth % self.multiple
        self.first_query = padding + self.depth
        self.tokens = batch.tokens
        self.end = batch.end
        self.positions = batch.positions
        if self.depth:
            ends = torch.cat([batch.trunk_end, batch.end]) + self.first_query
            self.end = F.pad(ends, (padding, 0))
            positions = torch.cat([torch.arange(self.depth), batch.positions])
            self.positions = F.pad(positions, (padding, 0))
        # No target depends on the tokens after these, such as padding.
        targets = batch.target_index.numpy()
        self.needed_tokens = 1 + int(targets.max(initial=0))
        self.furthest_target = int(batch.positions.numpy()[targets].max(initial=0))  # its position
        self.device = device
        self._plans: dict[tuple[int | None, bool], Attend] = {}

    def attend(self, layer: int, window: int | None, two_way: bool = False) -> Attend:
        if (window, two_way) not in self._plans:
            self._plans[window, two_way] = self.plan(window, self._start() if two_way else None)
        return self._plans[window, two_way]

    def _start(self) -> Tensor:
        """Returns the first token that sees each key, where an image's tokens see each other."""
        tokens = F.pad(self.tokens, (self.first_query, 0))  # a trunk's images precede every query
        firsts, _ = two_way_spans(tokens.numpy(), self.positions.numpy())
        return torch.from_numpy(firsts)

    @abstractmethod
    def plan(self, window: int | None, start: Tensor | None) -> Attend:
        """Returns the kernel for one mask. See `sees`."""

    def uploaded(self, start: Tensor | None) -> Tensor | None:
        return None if start is None else self.device.upload(start)


class DenseAttention(ForestAttention):
    """The reference, and the kernel for static shapes: one tokens x tokens mask."""

    def visible(self, window: int | None, start: Tensor | None) -> Tensor:
        index = torch.arange(len(self.end), device=self.device.torch_device)
        end = self.device.upload(self.end)
        positions = self.device.upload(self.positions)
        return sees(
            index[self.first_query :, None], index, end, positions, window, self.uploaded(start)
        )

    def plan(self, window: int | None, start: Tensor | None) -> Attend:
        return partial(
            masked_attention, mark_dynamic(self.visible(window, start), 0, 1), device=self.device
        )


class TiledAttention(ForestAttention):
    """Runs anywhere in linear memory: each tile of queries meets only the keys that it can see."""

    TILE = 256

    def _reachable_keys(self, first: int, window: int | None, start: Tensor | None) -> Tensor:
        stop = last_key = min(first + self.TILE, len(self.end))
        if start is not None:
            last_key = int(torch.searchsorted(start, stop))
        reachable = self.end[:last_key] > first
        if window is not None:
            reachable &= self.positions[:last_key] > self.positions[first:stop].min() - window
        return self.device.upload(reachable.nonzero()[:, 0])

    def plan(self, window: int | None, start: Tensor | None) -> Attend:
        firsts = range(self.first_query, len(self.end), self.TILE)
        keys_of = {first: self._reachable_keys(first, window, start) for first in firsts}
        start = self.uploaded(start)
        end = self.device.upload(self.end)
        positions = self.device.upload(self.positions)

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            def attend_tile(first: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                keys = keys_of[first]
                queries = torch.arange(first, first + len(q), device=q.device)
                visible = sees(queries[:, None], keys, end, positions, window, start)
                k = k.index_select(0, keys)
                v = v.index_select(0, keys)
                return masked_attention(visible, q, k, v, scale, softcap, sinks, device=self.device)

            # Kept for the backward pass, the tiles' masks would add up to a square.
            run = partial(checkpoint, attend_tile, use_reentrant=False, preserve_rng_state=False)
            tiles = zip(firsts, q.split(self.TILE), strict=True)
            return torch.cat([run(first, tile, k, v) for first, tile in tiles])

        return torch.compiler.disable(attend)
