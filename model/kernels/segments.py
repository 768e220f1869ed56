"""Attention on the CPU: cpu/attention.cpp where that has been compiled, or else two fallbacks.

A segment is an unbranched run of tokens. In depth-first order, the tokens that see its keys are the
segment and the subtree after it, which is the causal rule of PyTorch's flash kernel. So the first
fallback calls that kernel on each block of keys, and merges the results by their log-sums.

With a window or a soft cap, the second multiplies each segment with its ancestors in cache-sized
tiles. Its backward pass forms each tile's probabilities again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model.kernels.attention import (
    Attend,
    TiledAttention,
    add_sinks,
    heads_first,
    sinks_gradient,
    tokens_first,
)
from model.kernels.cpu import operators
from model.kernels.cpu.operators import CpuAttention

_MAX_KEYS = 512  # in a block of keys, as in the flash kernel

_TILE = 96
_LATER = torch.full((_TILE, _TILE), -torch.inf, device="cpu").triu(1)[:, None]
_TOO_OLD = torch.full((_TILE, _TILE), -torch.inf, device="cpu").tril()[:, None]


_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class _KeyBlock:
    keys: slice
    queries: slice
    is_root: bool
    is_causal: bool  # or it lies in the trunk, and its queries see all of it


def _unbranched(end: Tensor, first_query: int) -> Iterator[slice]:
    """Yields the segments. The tokens of one have the same subtree after them, and the same end."""
    stops = end.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    start = 0
    for stop in sorted({first_query, *stops} - {0}):
        yield slice(start, stop)
        start = stop


def _key_blocks(end: Tensor, positions: Tensor, first_query: int) -> list[_KeyBlock]:
    ends = end.numpy()
    depths = positions.numpy()
    found = []
    for run in _unbranched(end, first_query):
        for first in range(run.start, run.stop, _MAX_KEYS):
            keys = slice(first, min(first + _MAX_KEYS, run.stop))
            queries = slice(max(first - first_query, 0), int(ends[first]) - first_query)
            found.append(_KeyBlock(keys, queries, depths[first] == 0, first >= first_query))
    return found


def _for_kernel(*tensors: Tensor) -> list[Tensor]:
    return [heads_first(tensor.float()) for tensor in tensors]


class _SubtreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parts: list[_KeyBlock],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        out = torch.empty(q.shape)
        log_sums = torch.empty(q.shape[:2])
        for part in parts:
            rows = part.queries
            inputs = _for_kernel(q[rows], k[part.keys], v[part.keys])
            results = _flash(*inputs, is_causal=part.is_causal, scale=scale)
            part_out, part_log_sums = map(tokens_first, results)
            if part.is_root:
                out[rows] = part_out
                log_sums[rows] = part_log_sums
            else:
                log_sums[rows] = torch.logaddexp(log_sums[rows], part_log_sums)
                share = (part_log_sums - log_sums[rows]).exp_()
                out[rows].lerp_(part_out, share[..., None])
        if sinks is not None:
            log_sums = add_sinks(out, log_sums, sinks)
        out = out.to(q.dtype)
        ctx.parts = parts
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, out, log_sums, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, sinks = ctx.saved_tensors
        # The kernel gives each thread whole key heads. Where those don't divide evenly, a copy for
        # each query head spreads the work better.
        copies = 1
        if k.shape[1] % torch.get_num_threads():
            copies = q.shape[1] // k.shape[1]
        grad_q = torch.zeros(q.shape)
        grad_k = torch.empty_like(k)
        grad_v = torch.empty_like(v)
        for part in ctx.parts:
            rows = part.queries
            keys = k[part.keys].repeat_interleave(copies, 1)
            values = v[part.keys].repeat_interleave(copies, 1)
            inputs = _for_kernel(grad[rows], q[rows], keys, values, out[rows], log_sums[rows])
            grads = _flash_backward(*inputs, 0.0, part.is_causal, scale=ctx.scale)
            part_grad_q, part_grad_k, part_grad_v = map(tokens_first, grads)
            grad_q[rows] += part_grad_q
            grad_k[part.keys] = part_grad_k.unflatten(1, (-1, copies)).sum(2)
            grad_v[part.keys] = part_grad_v.unflatten(1, (-1, copies)).sum(2)
        grad_sinks = sinks_gradient(grad, out, log_sums, sinks)
        return None, grad_q.to(q.dtype), grad_k, grad_v, None, grad_sinks


@dataclass(frozen=True)
class _Segment:
    rows: slice
    path: Tensor  # the tokens from its root to its own last one
    depth: int  # how many of those lie above it

    def tiles(self, window: int | None) -> Iterator[tuple[slice, slice]]:
        """Yields each tile's rows within the segment, and the part of the path that they see."""
        for first in range(self.depth, len(self.path), _TILE):
            last = min(first + _TILE, len(self.path))
            oldest = max(first - window + 1, 0) if window else 0
            yield slice(first - self.depth, last - self.depth), slice(oldest, last)

    def along_path(self, x: Tensor) -> Tensor:
        """Returns the keys or values of the path, as (key heads, path, head_dim)."""
        return x.index_select(0, self.path).float().transpose(0, 1).contiguous()


def _segments(end: Tensor, positions: Tensor, first_query: int) -> list[_Segment]:
    depths = positions.numpy()
    segments = []
    path = torch.zeros(0, dtype=torch.long)
    for run in _unbranched(end, first_query):
        depth = int(depths[run.start])
        path = torch.cat([path[:depth], torch.arange(run.start, run.stop)])
        if run.start >= first_query:
            rows = slice(run.start - first_query, run.stop - first_query)
            segments.append(_Segment(rows, path, depth))
    return segments


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """Turns (tokens, heads, head_dim) into (key heads, tokens, group, head_dim)."""
    return x.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2)


def _probabilities(
    q: Tensor, k: Tensor, window: int | None, softcap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Returns a tile's softmax and the soft cap's slope. The queries are the last of the keys."""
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
    """Saves q, k and v once, however many segments share a prefix."""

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
            part_out = torch.empty_like(queries)
            for rows, seen in segment.tiles(window):
                probabilities, _ = _probabilities(
                    queries[:, rows], keys[:, seen], window, softcap, sinks
                )
                part_out[:, rows].flatten(1, 2).copy_(probabilities @ values[:, seen])
            out[segment.rows] = _by_token(part_out)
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


class SegmentAttention(TiledAttention):
    def plan(self, window: int | None, start: Tensor | None) -> Attend:
        forest = self.end, self.positions
        is_compiled = operators.loaded is not None
        if start is None:
            start = torch.arange(len(self.end))
        elif not is_compiled:  # both fallbacks rest on the causal rule
            return super().plan(window, start)
        if not is_compiled:
            segments = _segments(*forest, self.first_query)
            parts = _key_blocks(*forest, self.first_query)
            window_cuts = bool(window and self.positions.numpy().max() >= window)

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            if is_compiled:
                return CpuAttention.apply(
                    q, k, v, sinks, [start, *forest], (window, scale, softcap)
                )
            if window_cuts or softcap:
                return _TiledSegments.apply(q, k, v, segments, scale, window, softcap, sinks)
            return _SubtreeAttention.apply(parts, q, k, v, scale, sinks)

        return torch.compiler.disable(attend)
