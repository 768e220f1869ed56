"""Lets a micro-batch attend to a trunk that earlier ones computed, and sends them its gradients.

Keys and values cross between micro-batches inside two operators that the compiler can't see into.
So they work the same in a block that is compiled, recomputed or sharded, on any backbone.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from model.kernels.attention import Attend, ForestAttention
from model.kernels.compiling import mark_dynamic

_numbers = itertools.count()
# Operators take only tensors, so they find a micro-batch by its number.
_microbatches: "WeakValueDictionary[int, TrunkAttention]" = WeakValueDictionary()


def slot(number: int) -> Tensor:
    """Returns a layer's number as a tensor, which lets the layers share a compiled graph."""
    return torch.tensor([number], device="cpu")


@dataclass(frozen=True)
class BehindTrunk:
    inner: Attend
    ticket: Tensor  # the micro-batch's number, once for each key that it attends to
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
        k, v = self.with_trunk(k, v, self.slot)
        return self.inner(q, k, v, scale, softcap, sinks)

    def with_trunk(self, k: Tensor, v: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values that `inner` takes, for the layer of this slot."""
        return _prepend_trunk(k, v, self.ticket, slot)


class TrunkAttention:
    """The attention of one micro-batch. It must live until that has run backward."""

    def __init__(
        self,
        kernel: ForestAttention,
        parent: "TrunkAttention | None",
        kept_tokens: int,
        forks: Sequence[int] = (),
    ) -> None:
        """`forks` are the positions at which branches leave its trunk, if not just at its end."""
        self.kernel = kernel
        self.parent = parent
        self.kept_tokens = kept_tokens  # how many of its first tokens are a trunk for later ones
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, by slot
        self.gradients: dict[int, tuple[Tensor, Tensor]] = {}  # of those, from the branches
        self.forks = forks or ([kernel.depth + kept_tokens] if kept_tokens else [])
        self.states: dict[Hashable, Tensor] = {}  # of each scan at those forks: see recurrence.py
        number = next(_numbers)
        self.ticket = mark_dynamic(torch.full((len(kernel.end),), number, device="cpu"), 0)
        _microbatches[number] = self

    def attend(self, layer: int, window: int | None, two_way: bool = False) -> Attend:
        return BehindTrunk(self.kernel.attend(layer, window, two_way), self.ticket, slot(layer))

    def _above(self) -> Iterator[tuple["TrunkAttention", slice]]:
        """Yields each earlier micro-batch that this one sees, and where its keys go."""
        padding = self.kernel.first_query - self.kernel.depth
        below = self
        while below.kernel.depth:
            above = below.parent
            assert above is not None and below.kernel.depth > above.kernel.depth
            yield above, slice(padding + above.kernel.depth, padding + below.kernel.depth)
            below = above

    def prepend_trunk(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the trunk's keys and values followed by these, and keeps some for branches."""
        if self.kept_tokens and layer not in self.kept:  # a recomputed block comes here again
            self.kept[layer] = k[: self.kept_tokens].clone(), v[: self.kept_tokens].clone()
        first = self.kernel.first_query
        results = []
        for which, new in enumerate((k, v)):
            full = new.new_empty(first + len(new), *new.shape[1:])
            full[: first - self.kernel.depth] = 0
            for above, rows in self._above():
                full[rows] = above.kept[layer][which][: rows.stop - rows.start]
            full[first:] = new
            results.append(full)
        return results[0], results[1]

    def split_gradients(self, layer: int, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor]:
        """Sends the trunk its gradients, and returns the rest with the branches' added."""
        from_branches = self.gradients.pop(layer, None)
        results = []
        for which, full in enumerate((grad_k, grad_v)):
            for above, rows in self._above():
                above.gradients_of(layer)[which][: rows.stop - rows.start] += full[rows]
            grad = full[self.kernel.first_query :].clone(memory_format=torch.contiguous_format)
            if from_branches is not None:
                grad[: self.kept_tokens] += from_branches[which]
            results.append(grad)
        return results[0], results[1]

    def gradients_of(self, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self.gradients:
            k, v = (torch.zeros_like(kept, dtype=torch.float32) for kept in self.kept[layer])
            self.gradients[layer] = k, v
        return self.gradients[layer]


@torch.library.custom_op("shardtune::prepend_trunk", mutates_args=())
def _prepend_trunk(k: Tensor, v: Tensor, ticket: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    return _microbatches[int(ticket[0])].prepend_trunk(int(slot), k, v)


@_prepend_trunk.register_fake
def _(k: Tensor, v: Tensor, ticket: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    keys = ticket.shape[0]
    return k.new_empty(keys, *k.shape[1:]), v.new_empty(keys, *v.shape[1:])


@torch.library.custom_op("shardtune::prepend_trunk_backward", mutates_args=())
def _split_gradients(
    grad_k: Tensor, grad_v: Tensor, ticket: Tensor, slot: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    return _microbatches[int(ticket[0])].split_gradients(int(slot), grad_k, grad_v)


@_split_gradients.register_fake
def _(k: Tensor, v: Tensor, ticket: Tensor, slot: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    return k.new_empty(tokens, *k.shape[1:]), v.new_empty(tokens, *v.shape[1:])


def _keep_ticket(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    k, _, ticket, slot = inputs
    ctx.tokens = k.shape[0]
    ctx.save_for_backward(ticket, slot)


def _backward(ctx: Any, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
    return *_split_gradients(grad_k, grad_v, *ctx.saved_tensors, ctx.tokens), None, None


_prepend_trunk.register_autograd(_backward, setup_context=_keep_ticket)
