"""The CPU attention kernel: one causal call for each unbranched run of tokens, and no mask.

The keys of a run [start, stop) are seen by the queries [start, end) of its subtree, which is what a
top-left causal kernel computes. A query's results from the runs above it are joined by their log-sum-exp.
"""

from typing import Any

import torch
from torch import Tensor

from model.masks import Attend, TiledMask, heads_first

Run = tuple[int, int, int]  # start, stop, end of the subtree


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: list[Run], scale: float) -> Tensor:
        out, log_sum = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        covered = 0
        for start, stop, end in runs:
            part, part_log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *map(heads_first, (q[start:end], k[start:stop], v[start:stop])), 0.0, True, scale=scale
            )
            part, part_log_sum = part[0].transpose(0, 1), part_log_sum[0].T
            if start >= covered:  # the root of a tree
                out[start:end], log_sum[start:end], covered = part, part_log_sum, end
            else:
                share = torch.sigmoid(part_log_sum - log_sum[start:end])
                out[start:end].lerp_(part, share[..., None].to(q.dtype))
                log_sum[start:end] = torch.logaddexp(log_sum[start:end], part_log_sum)
        ctx.runs, ctx.scale = runs, scale
        ctx.save_for_backward(q, k, v, out, log_sum)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
        for start, stop, end in ctx.runs:
            rows, keys = slice(start, end), slice(start, stop)
            inputs = map(heads_first, (grad[rows], q[rows], k[keys], v[keys], out[rows], log_sum[rows]))
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, True, scale=ctx.scale
            )
            for_q, grad_k[keys], grad_v[keys] = (part[0].transpose(0, 1) for part in parts)
            grad_q[rows] += for_q
        return grad_q, grad_k, grad_v, None, None


class SegmentMask(TiledMask):
    """Falls back to tiles for soft-capping, and for a window that this batch exceeds."""

    def plan(self, window: int | None) -> Attend:
        tiled = super().plan(window)
        if window is not None and int(self.positions.max()) >= window:
            return tiled
        ends, lengths = self.end.unique_consecutive(return_counts=True)
        stops = lengths.cumsum(0)
        runs = list(zip((stops - lengths).tolist(), stops.tolist(), ends.tolist(), strict=True))

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None) -> Tensor:
            return tiled(q, k, v, scale, softcap) if softcap else _SegmentAttention.apply(q, k, v, runs, scale)

        return torch.compiler.disable(attend)
