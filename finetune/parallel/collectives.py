"""Collectives along the first axis, with gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from model.kernels.compiling import unaliased
from model.ranks import RankGroup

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


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    out = x.clone()
    dist.all_reduce(out, group=group)
    return out


def _unchanged(x: Tensor, group: ProcessGroup) -> Tensor:
    return x


class _Paired(torch.autograd.Function):
    """One collective forward, and another on the gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: ProcessGroup, forward: Collective, backward: Collective
    ) -> Tensor:
        ctx.group = group
        ctx.on_gradient = backward
        return unaliased(forward(x, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.on_gradient(grad, ctx.group), None, None, None


class ProcessRanks(RankGroup):
    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()

    def sum(self, values: Tensor) -> Tensor:
        return _Paired.apply(values, self.group, _sum, _unchanged)

    def stack(self, values: Tensor) -> Tensor:
        return self.all_gather(values[None])

    def all_gather(self, x: Tensor) -> Tensor:
        return _Paired.apply(x, self.group, _gather, _scatter)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return _Paired.apply(x, self.group, _scatter, _gather)

    def all_to_all(self, x: Tensor) -> Tensor:
        return _Paired.apply(x, self.group, _exchange, _exchange)
