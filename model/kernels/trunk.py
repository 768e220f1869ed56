"""Lets a pass attend to a trunk that earlier passes computed, and sends them its gradients.

Keys and values cross from pass to pass inside two operators that the compiler can't see into. So
they work the same in a block that is compiled, recomputed or sharded, on any backbone.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from model.kernels.attention import Attend, ForestAttention
from model.kernels.compiling import may_vary

_numbers = itertools.count()
# Operators take only tensors, so they find a pass by its number.
_passes: "WeakValueDictionary[int, TrunkAttention]" = WeakValueDictionary()


def slot(number: int) -> Tensor:
    """Tells the layers apart. As a tensor, it lets them share a compiled graph."""
    return torch.tensor([number], device="cpu")


@dataclass(frozen=True)
class BehindTrunk:
    inner: Attend
    ticket: Tensor  # the pass's number, once for each key that it attends to
    slot: Tensor

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        k, v = _join(k, v, self.ticket, self.slot)
        return self.inner(q, k, v, scale, softcap, sinks)


class TrunkAttention:
    """One pass's. It must live until that pass has run backward."""

    def __init__(
        self, kernel: ForestAttention, parent: "TrunkAttention | None", kept_tokens: int
    ) -> None:
        self.kernel = kernel
        self.parent = parent
        self.kept_tokens = kept_tokens  # its first so many, for the passes that branch from it
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, by slot
        self.gradients: dict[int, tuple[Tensor, Tensor]] = {}  # of those, from the branches
        number = next(_numbers)
        self.ticket = may_vary(torch.full((len(kernel.end),), number, device="cpu"), 0)
        _passes[number] = self

    def attend(self, layer: int, window: int | None) -> Attend:
        return BehindTrunk(self.kernel.attend(layer, window), self.ticket, slot(layer))

    def _above(self) -> Iterator[tuple["TrunkAttention", slice]]:
        """Each earlier pass that this one sees, with the place of its keys among this one's."""
        padding = self.kernel.first_query - self.kernel.depth
        below = self
        while below.kernel.depth:
            above = below.parent
            assert above is not None and below.kernel.depth > above.kernel.depth
            yield above, slice(padding + above.kernel.depth, padding + below.kernel.depth)
            below = above

    def join(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.kept_tokens and layer not in self.kept:  # a recomputed block comes here again
            self.kept[layer] = k[: self.kept_tokens].clone(), v[: self.kept_tokens].clone()
        first = self.kernel.first_query
        joined = []
        for which, own in enumerate((k, v)):
            whole = own.new_empty(first + len(own), *own.shape[1:])
            whole[: first - self.kernel.depth] = 0
            for above, rows in self._above():
                whole[rows] = above.kept[layer][which][: rows.stop - rows.start]
            whole[first:] = own
            joined.append(whole)
        return joined[0], joined[1]

    def part(self, layer: int, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the trunk its part of the gradients, and adds the branches' to this pass's own."""
        from_branches = self.gradients.pop(layer, None)
        parted = []
        for which, whole in enumerate((grad_k, grad_v)):
            for above, rows in self._above():
                above.gradients_of(layer)[which][: rows.stop - rows.start] += whole[rows]
            own = whole[self.kernel.first_query :].clone(memory_format=torch.contiguous_format)
            if from_branches is not None:
                own[: self.kept_tokens] += from_branches[which]
            parted.append(own)
        return parted[0], parted[1]

    def gradients_of(self, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self.gradients:
            k, v = (torch.zeros_like(kept, dtype=torch.float32) for kept in self.kept[layer])
            self.gradients[layer] = k, v
        return self.gradients[layer]


@torch.library.custom_op("shardtune::join_trunk", mutates_args=())
def _join(k: Tensor, v: Tensor, ticket: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    return _passes[int(ticket[0])].join(int(slot), k, v)


@_join.register_fake
def _(k: Tensor, v: Tensor, ticket: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    keys = ticket.shape[0]
    return k.new_empty(keys, *k.shape[1:]), v.new_empty(keys, *v.shape[1:])


@torch.library.custom_op("shardtune::part_from_trunk", mutates_args=())
def _part(
    grad_k: Tensor, grad_v: Tensor, ticket: Tensor, slot: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    return _passes[int(ticket[0])].part(int(slot), grad_k, grad_v)


@_part.register_fake
def _(k: Tensor, v: Tensor, ticket: Tensor, slot: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    return k.new_empty(tokens, *k.shape[1:]), v.new_empty(tokens, *v.shape[1:])


def _keep_ticket(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    k, _, ticket, slot = inputs
    ctx.tokens = k.shape[0]
    ctx.save_for_backward(ticket, slot)


def _backward(ctx: Any, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
    return *_part(grad_k, grad_v, *ctx.saved_tensors, ctx.tokens), None, None


_join.register_autograd(_backward, setup_context=_keep_ticket)
