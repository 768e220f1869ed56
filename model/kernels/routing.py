"""Sends tokens to their experts and back. Every shape is fixed, so nothing waits for the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from model.kernels.compiling import unaliased


class _Spread(torch.autograd.Function):
    """Sums each token's gradient in a fixed order, where autograd would use atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return unaliased(x.index_select(0, tokens))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        return grad[rows].sum(1), None, None


class Routing(NamedTuple):
    """A row is one token at one of its experts. Rows are sorted by expert."""

    experts: Tensor  # of each row
    tokens: Tensor  # of each row
    rows: Tensor  # (tokens, experts for each)
    ends: Tensor  # of each expert's rows

    def spread(self, x: Tensor) -> Tensor:
        """(tokens, dim) -> (rows, dim)"""
        return _Spread.apply(x, self.tokens, self.rows)

    def combine(self, answers: Tensor, weights: Tensor) -> Tensor:
        """(rows, dim) and (tokens, experts for each) -> (tokens, dim)"""
        by_token = answers.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)
        return (by_token * weights[:, :, None]).sum(1)


def route(chosen: Tensor, count: int) -> Routing:
    """`chosen` is (tokens, experts for each), of `count` experts."""
    experts, slots = chosen.flatten().sort(stable=True)
    numbers = torch.arange(slots.shape[0], device=chosen.device)
    rows = torch.empty_like(slots).scatter(0, slots, numbers).view(chosen.shape)
    every = torch.arange(count, device=chosen.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    return Routing(experts, slots // chosen.shape[1], rows, ends)
