"""The CPU's attention kernel.

It is cpu/attention.cpp where that has been compiled. Elsewhere subtrees.py does the work, unless
there is a window or a soft cap. Then each token is multiplied with its ancestors in cache-sized
tiles. A segment is an unbranched stretch of tokens: along the path from
its root, attention is simply causal. The backward pass forms each tile's probabilities again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.kernels.attention import Attend, ForestAttention
from model.kernels.cpu import library
from model.kernels.cpu.attention import NativeAttention
from model.kernels.subtrees import attend_by_subtree, stretches, unbranched

_TILE = 96
_LATER = torch.full((_TILE, _TILE), -torch.inf, device="cpu").triu(1)[:, None]
_TOO_OLD = torch.full((_TILE, _TILE), -torch.inf, device="cpu").tril()[:, None]


@dataclass(frozen=True)
class _Segment:
    rows: slice
    path: Tensor  # the tokens from its root to its own last one
    depth: int  # how many of those lie above it

    def tiles(self, window: int | None) -> Iterator[tuple[slice, slice]]:
        """Some of its own rows, and the stretch of the path that they see."""
        for first in range(self.depth, len(self.path), _TILE):
            last = min(first + _TILE, len(self.path))
            oldest = max(first - window + 1, 0) if window else 0
            yield slice(first - self.depth, last - self.depth), slice(oldest, last)

    def along_path(self, x: Tensor) -> Tensor:
        """Keys or values, as (key heads, path, head_dim)."""
        return x.index_select(0, self.path).float().transpose(0, 1).contiguous()


def _segments(end: Tensor, positions: Tensor, first_query: int) -> list[_Segment]:
    depths = positions.numpy()
    segments = []
    path = torch.zeros(0, dtype=torch.long)
    for run in unbranched(end, first_query):
        depth = int(depths[run.start])
        path = torch.cat([path[:depth], torch.arange(run.start, run.stop)])
        if run.start >= first_query:
            rows = slice(run.start - first_query, run.stop - first_query)
            segments.append(_Segment(rows, path, depth))
    return segments


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """(tokens, heads, head_dim) -> (key heads, tokens, group, head_dim)"""
    return x.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2)


def _probabilities(
    q: Tensor, k: Tensor, window: int | None, softcap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """And the slope of the soft cap. The queries are the last of the keys."""
    scores = q.flatten(1, 2) @ k.mT
    slope = None
    if softcap:
        slope = 1 - scores.div_(softcap).tanh_().square()
        scores *= softcap
    count = q.shape[1]
    by_token = scores.view(*q.shape[:3], -1)
    by_token[..., -count:] += _LATER[:count, :, :count]
    if window and k.shape[1] > window:
        beyond = k.shape[1] - window
        by_token[:, -beyond:, :, :beyond] += _TOO_OLD[:beyond, :, :beyond]
    if sinks is None:
        return scores.softmax(-1), slope
    column = sinks.float().view(len(q), 1, -1, 1).expand(-1, count, -1, -1).flatten(1, 2)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1].contiguous(), slope


class _TiledSegments(torch.autograd.Function):
    """Keeps q, k and v once, however many segments share a prefix."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: list[_Segment],
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        out = torch.empty_like(q)
        for segment in segments:
            queries = _by_key_head(q[segment.rows].float() * scale, k.shape[1])
            keys = segment.along_path(k)
            values = segment.along_path(v)
            own_out = torch.empty_like(queries)
            for rows, seen in segment.tiles(window):
                probabilities, _ = _probabilities(
                    queries[:, rows], keys[:, seen], window, softcap, sinks
                )
                own_out[:, rows].flatten(1, 2).copy_(probabilities @ values[:, seen])
            out[segment.rows] = _by_token(own_out)
        ctx.settings = segments, scale, window, softcap
        ctx.save_for_backward(q, k, v, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        segments, scale, window, softcap = ctx.settings
        grad_q = torch.empty_like(q)
        grad_k = torch.zeros(k.shape)
        grad_v = torch.zeros(v.shape)
        grad_sinks = None
        if sinks is not None and sinks.requires_grad:
            grad_sinks = torch.zeros(sinks.shape)
        for segment in segments:
            queries = _by_key_head(q[segment.rows].float() * scale, k.shape[1])
            keys = segment.along_path(k)
            values = segment.along_path(v)
            grad_out = _by_key_head(grad[segment.rows].float(), k.shape[1])
            grad_queries = torch.empty_like(queries)
            grad_keys = torch.zeros_like(keys)
            grad_values = torch.zeros_like(values)
            for rows, seen in segment.tiles(window):
                tile = queries[:, rows]
                probabilities, slope = _probabilities(tile, keys[:, seen], window, softcap, sinks)
                grad_tile = grad_out[:, rows].flatten(1, 2)
                grad_values[:, seen] += probabilities.mT @ grad_tile
                grad_scores = torch._softmax_backward_data(
                    grad_tile @ values[:, seen].mT, probabilities, -1, torch.float32
                )
                if grad_sinks is not None:
                    # A softmax's gradients add up to zero, so the sink has what the keys leave.
                    grad_sinks -= grad_scores.sum(-1).view(tile.shape[:3]).sum(1).flatten()
                if slope is not None:
                    grad_scores *= slope
                grad_queries[:, rows].flatten(1, 2).copy_(grad_scores @ keys[:, seen])
                grad_keys[:, seen] += grad_scores.mT @ tile.flatten(1, 2)
            grad_q[segment.rows] = _by_token(grad_queries) * scale
            grad_k.index_add_(0, segment.path, grad_keys.transpose(0, 1))
            grad_v.index_add_(0, segment.path, grad_values.transpose(0, 1))
        return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), None, None, None, None, grad_sinks


class SegmentAttention(ForestAttention):
    def plan(self, window: int | None) -> Attend:
        if library.loaded:
            return torch.compiler.disable(partial(self._natively, window))
        segments = _segments(self.end, self.positions, self.first_query)
        parts = stretches(self.end, self.positions, self.first_query)
        window_cuts = bool(window and self.positions.numpy().max() >= window)

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            if window_cuts or softcap:
                return _TiledSegments.apply(q, k, v, segments, scale, window, softcap, sinks)
            return attend_by_subtree(parts, q, k, v, scale, sinks)

        return torch.compiler.disable(attend)

    def _natively(
        self,
        window: int | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        settings = window, scale, softcap
        return NativeAttention.apply(q, k, v, sinks, self.end, self.positions, settings)
