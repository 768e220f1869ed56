"""Collectives along the first axis, with gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Collective = Callable[[Tensor, ProcessGroup], Tensor]

# PyTorch 2.13 renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _gather(x: Tensor, group: ProcessGroup) -> Tensor:
    out = x.new_empty(len(x) * group.size(), *x.shape[1:])
    _all_gather(out, x.contiguous(), group=group)
    return out


def _scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    out = x.new_empty(len(x) // group.size(), *x.shape[1:])
    _reduce_scatter(out, x.contiguous(), group=group)
    return out


def _exchange(x: Tensor, group: ProcessGroup) -> Tensor:
    out = x.new_empty(x.shape)
    dist.all_to_all_single(out, x.contiguous(), group=group)
    return out


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: ProcessGroup, forward: Collective, backward: Collective
    ) -> Tensor:
        ctx.group, ctx.transposed = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transposed(grad, ctx.group), None, None, None


def all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    return _Paired.apply(x, group, _gather, _scatter)


def reduce_scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    return _Paired.apply(x, group, _scatter, _gather)


def all_to_all(x: Tensor, group: ProcessGroup) -> Tensor:
    return _Paired.apply(x, group, _exchange, _exchange)
