"""A rank's place on each axis, which part of each parameter it holds, and its collectives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from finetune.parallel.stage import Stage, Views, Wrapping
from model.blueprint import Blueprint
from model.kernels.compiling import unaliased
from model.parameters import ParameterInfo
from model.ranks import ALONE, RankGroup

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


def _exchange_unequal(
    sent: list[int], received: list[int], x: Tensor, group: ProcessGroup
) -> Tensor:
    out = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(out, x.contiguous(), received, sent, group=group)
    return out


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    out = x.clone()
    dist.all_reduce(out, group=group)
    return out


def _unchanged(x: Tensor, group: ProcessGroup) -> Tensor:
    return x


class _Paired(torch.autograd.Function):
    """Runs one collective on a tensor, and another on its gradient."""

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
    """A process group with differentiable collectives, which split and join the first axis."""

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

    def exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        there = partial(_exchange_unequal, sent, received)
        back = partial(_exchange_unequal, received, sent)
        return _Paired.apply(x, self.group, there, back)


class Sharding(ABC):
    """How parameters are split. mesh.py does it with DTensor and FSDP, and xla.py without them."""

    blueprint: Blueprint

    pipeline_rank = 0
    data_rank = 0
    context_rank = 0
    tensor_rank = 0
    dropout_rank = 0  # ranks with the same one draw the same masks

    token_ranks = 1  # how many ranks split a micro-batch's tokens
    tensor_ranks: RankGroup = ALONE  # as the network's own arithmetic must see them
    context_ranks: ProcessRanks | None = None
    fsdp_mesh: DeviceMesh | None = None
    expert_ranks: ProcessRanks | None = None
    expert_fsdp_mesh: DeviceMesh | None = None  # if FSDP shards each expert rank's part further
    averaged_ranks = 1  # the backward pass divides gradients by this

    @abstractmethod
    def split(self, stage: Stage, infos: dict[str, ParameterInfo]) -> tuple[Views, list[Wrapping]]:
        """Leaves this rank its part of each parameter, and says how to compute with the parts."""

    @abstractmethod
    def copy_local_part(self, name: str, full: Tensor, into: Tensor) -> None:
        """Copies this rank's part of `full` to a tensor that is laid out like parameter `name`."""

    def copy_local_rows(self, info: ParameterInfo, rows: slice, full: Tensor, into: Tensor) -> None:
        """Does the same where `full` is only these rows of the parameter."""
        raise NotImplementedError("with static shapes, nothing is fused or loaded in pieces")

    def kept_rows(self, info: ParameterInfo, parameter: Tensor) -> range:
        """Returns the rows of the full parameter outside which `copy_local_rows` takes nothing."""
        return range(info.shape[0])

    @abstractmethod
    def gather(self, name: str, part: Tensor) -> Tensor | None:
        """Returns a full copy on the host, at least on a stage's first rank.

        It is a collective of the stage.
        """

    @abstractmethod
    def copies(self, name: str, parameter: Tensor) -> int:
        """Returns how many of a stage's ranks hold the same part of the parameter as this one."""

    def sum_gradients(self, trained: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Sums gradients over data ranks, unless the backward pass has done so. A collective."""
