"""CPU attention through PyTorch's flash kernel, with no mask to read.

In depth-first order, the tokens that see an unbranched stretch of keys are that stretch and the
subtree that follows it. That is the kernel's own causal rule. A token's results from its stretches
are merged by their log-sums.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model.kernels.attention import add_sinks, heads_first, sinks_gradient, tokens_first

_MAX_KEYS = 512  # in a stretch: the kernel's own block
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Stretch:
    keys: slice
    queries: slice
    is_root: bool
    is_causal: bool  # or it lies in the trunk, and its queries see all of it


def unbranched(end: Tensor, first_query: int) -> Iterator[slice]:
    """Such tokens have the same subtree after them, and so the same end."""
    stops = end.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    start = 0
    for stop in sorted({first_query, *stops} - {0}):
        yield slice(start, stop)
        start = stop


def stretches(end: Tensor, positions: Tensor, first_query: int) -> list[Stretch]:
    ends = end.numpy()
    depths = positions.numpy()
    found = []
    for run in unbranched(end, first_query):
        for first in range(run.start, run.stop, _MAX_KEYS):
            keys = slice(first, min(first + _MAX_KEYS, run.stop))
            queries = slice(max(first - first_query, 0), int(ends[first]) - first_query)
            found.append(Stretch(keys, queries, depths[first] == 0, first >= first_query))
    return found


def _for_kernel(*tensors: Tensor) -> list[Tensor]:
    return [heads_first(tensor.float()) for tensor in tensors]


class _SubtreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parts: list[Stretch],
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
            own_out, own_log_sums = map(tokens_first, results)
            if part.is_root:
                out[rows] = own_out
                log_sums[rows] = own_log_sums
            else:
                log_sums[rows] = torch.logaddexp(log_sums[rows], own_log_sums)
                own_share = (own_log_sums - log_sums[rows]).exp_()
                out[rows].lerp_(own_out, own_share[..., None])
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
            own_grad_q, own_grad_k, own_grad_v = map(tokens_first, grads)
            grad_q[rows] += own_grad_q
            grad_k[part.keys] = own_grad_k.unflatten(1, (-1, copies)).sum(2)
            grad_v[part.keys] = own_grad_v.unflatten(1, (-1, copies)).sum(2)
        grad_sinks = sinks_gradient(grad, out, log_sums, sinks)
        return None, grad_q.to(q.dtype), grad_k, grad_v, None, grad_sinks


def attend_by_subtree(
    parts: list[Stretch], q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    return _SubtreeAttention.apply(parts, q, k, v, scale, sinks)
