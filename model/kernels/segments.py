"""CPU attention with a window or a soft cap: plain products of each token with its ancestors, in cache-sized tiles.

A segment is an unbranched stretch of tokens. Along the path from its root, attention is simply causal.
The backward pass forms each tile's probabilities again. With no window or soft cap, subtrees.py takes over.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model.kernels.attention import Attend, ForestAttention
from model.kernels.subtrees import SubtreeFunction, stretches

_TILE = 96
_LATER = torch.full((_TILE, _TILE), -torch.inf, device="cpu").triu(1)[:, None]
_TOO_OLD = torch.full((_TILE, _TILE), -torch.inf, device="cpu").tril()[:, None]


@dataclass(frozen=True)
class _Segment:
    start: int
    path: Tensor  # the tokens from its root to its own last one
    depth: int  # how many of those lie above it

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.path) - self.depth)

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return (
            q[self.rows].float(),
            k.index_select(0, self.path).float(),
            v.index_select(0, self.path).float(),
        )

    def tiles(self, window: int | None) -> Iterator[tuple[slice, slice]]:
        """Its own rows, and the stretch of the path that they see."""
        for first in range(self.depth, len(self.path), _TILE):
            last = min(first + _TILE, len(self.path))
            rows = slice(first - self.depth, last - self.depth)
            yield rows, slice(max(first - window + 1, 0) if window else 0, last)


def _by_key_head(x: Tensor, heads: int) -> Tensor:
    return x.float().unflatten(1, (heads, -1)).transpose(0, 1).contiguous()


def _probabilities(
    q: Tensor, k: Tensor, window: int | None, softcap: float | None
) -> tuple[Tensor, Tensor | None]:
    """And the slope of the soft cap. The queries are the last of the keys."""
    scores, slope, count = q.flatten(1, 2) @ k.mT, None, q.shape[1]
    if softcap:
        slope = 1 - scores.div_(softcap).tanh_().square()
        scores *= softcap
    by_token = scores.view(*q.shape[:3], -1)
    by_token[..., -count:] += _LATER[:count, :, :count]
    if window and (beyond := k.shape[1] - window) > 0:
        by_token[:, -beyond:, :, :beyond] += _TOO_OLD[:beyond, :, :beyond]
    return scores.softmax(-1), slope


def _tiled(
    segment: _Segment, q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float | None
) -> Tensor:
    queries, keys, values = (
        _by_key_head(q, k.shape[1]),
        *(x.transpose(0, 1).contiguous() for x in (k, v)),
    )
    out = torch.empty_like(queries)
    for rows, seen in segment.tiles(window):
        probabilities, _ = _probabilities(queries[:, rows], keys[:, seen], window, cap)
        out[:, rows].flatten(1, 2).copy_(probabilities @ values[:, seen])
    return out.transpose(0, 1).flatten(1, 2)


def _tiled_backward(
    segment: _Segment,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, ...]:
    queries, grad = _by_key_head(q, k.shape[1]), _by_key_head(grad, k.shape[1])
    keys, values = (x.transpose(0, 1).contiguous() for x in (k, v))
    for_queries, (for_keys, for_values) = torch.empty_like(queries), torch.zeros(2, *keys.shape)
    for rows, seen in segment.tiles(window):
        probabilities, slope = _probabilities(queries[:, rows], keys[:, seen], window, cap)
        own_grad, own_queries = grad[:, rows].flatten(1, 2), queries[:, rows].flatten(1, 2)
        for_values[:, seen] += probabilities.mT @ own_grad
        for_scores = own_grad @ values[:, seen].mT
        for_scores = torch._softmax_backward_data(for_scores, probabilities, -1, torch.float32)
        for_scores = for_scores if slope is None else for_scores.mul_(slope)
        for_queries[:, rows].flatten(1, 2).copy_(for_scores @ keys[:, seen])
        for_keys[:, seen] += for_scores.mT @ own_queries
    return (
        for_queries.transpose(0, 1).flatten(1, 2),
        for_keys.transpose(0, 1),
        for_values.transpose(0, 1),
    )


class _SegmentFunction(torch.autograd.Function):
    """Keeps q, k and v once, however many segments share a prefix."""

    @staticmethod
    def forward(
        ctx: Any,
        segments: list[_Segment],
        window: int | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        cap: float | None,
    ) -> Tensor:
        out = torch.empty_like(q)
        for segment in segments:
            own, keys, values = segment.inputs(q, k, v)
            out[segment.rows] = _tiled(segment, own * scale, keys, values, window, cap)
        ctx.settings = segments, window, scale, cap
        ctx.save_for_backward(q, k, v)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v), (segments, window, scale, cap) = ctx.saved_tensors, ctx.settings
        grad_q, (grad_k, grad_v) = torch.empty_like(q), torch.zeros(2, *k.shape)
        for segment in segments:
            rows, (own, keys, values) = segment.rows, segment.inputs(q, k, v)
            for_own, for_keys, for_values = _tiled_backward(
                segment, grad[rows], own * scale, keys, values, window, cap
            )
            grad_q[rows] = for_own * scale
            grad_k.index_add_(0, segment.path, for_keys)
            grad_v.index_add_(0, segment.path, for_values)
        return None, None, grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), None, None


class SegmentAttention(ForestAttention):
    def plan(self, window: int | None) -> Attend:
        segments, start, path = [], 0, torch.zeros(0, dtype=torch.long)
        depths = self.positions.numpy()
        for length in self.end.unique_consecutive(return_counts=True)[1].tolist():
            path = torch.cat([path[: depths[start]], torch.arange(start, start + length)])
            segments.append(_Segment(start, path, int(depths[start])))
            start += length
        parts, sees_all = (
            list(stretches(self.end, self.positions)),
            not window or depths.max() < window,
        )

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
            if sees_all and not cap:
                return SubtreeFunction.apply(parts, q, k, v, scale)
            return _SegmentFunction.apply(segments, window, q, k, v, scale, cap)

        return torch.compiler.disable(attend)
