"""CPU attention through PyTorch's flash kernel, with no mask to read.

In depth-first order, the tokens that see an unbranched stretch of keys are that stretch and the subtree that follows
it. That is the kernel's own causal rule. A token's results from its stretches are merged by their log-sums.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model.kernels.attention import heads_first

_KEYS = 512  # in a stretch at most: the kernel's own block
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Stretch:
    keys: slice
    queries: slice
    is_root: bool


def stretches(end: Tensor, positions: Tensor) -> Iterator[Stretch]:
    start, depths = 0, positions.numpy()
    for stop, length in zip(
        *(part.tolist() for part in end.unique_consecutive(return_counts=True)), strict=True
    ):
        for first in range(start, start + length, _KEYS):
            yield Stretch(
                slice(first, min(first + _KEYS, start + length)),
                slice(first, stop),
                depths[first] == 0,
            )
        start += length


def _tokens_first(parts: tuple[Tensor, ...]) -> Iterator[Tensor]:
    return (part[0].transpose(0, 1) for part in parts)


class SubtreeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parts: list[Stretch], q: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor:
        out, log_sums = torch.empty(q.shape), torch.empty(q.shape[:2])
        for part in parts:
            rows = part.queries
            inputs = (heads_first(x.float()) for x in (q[rows], k[part.keys], v[part.keys]))
            own_out, own_log_sums = _tokens_first(_flash(*inputs, is_causal=True, scale=scale))
            if part.is_root:
                out[rows], log_sums[rows] = own_out, own_log_sums
            else:
                log_sums[rows] = torch.logaddexp(log_sums[rows], own_log_sums)
                out[rows].lerp_(own_out, (own_log_sums - log_sums[rows]).exp_()[..., None])
        out, ctx.settings = out.to(q.dtype), (parts, scale)
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, log_sums), (parts, scale) = ctx.saved_tensors, ctx.settings
        # The kernel gives each thread whole key heads. A copy for each query head spreads the work more evenly.
        copies = q.shape[1] // k.shape[1] if k.shape[1] % torch.get_num_threads() else 1
        grad_q, grad_k, grad_v = torch.zeros(q.shape), torch.empty_like(k), torch.empty_like(v)
        for part in parts:
            rows, (keys, values) = (
                part.queries,
                (x[part.keys].repeat_interleave(copies, 1) for x in (k, v)),
            )
            inputs = (
                heads_first(x.float())
                for x in (grad[rows], q[rows], keys, values, out[rows], log_sums[rows])
            )
            for_queries, *for_copies = _tokens_first(
                _flash_backward(*inputs, 0.0, is_causal=True, scale=scale)
            )
            grad_q[rows] += for_queries
            grad_k[part.keys], grad_v[part.keys] = (
                x.unflatten(1, (-1, copies)).sum(2) for x in for_copies
            )
        return None, grad_q.to(q.dtype), grad_k, grad_v, None
