"""Counts the tokens that each expert gets, and gives the routers a balancing loss's gradient.

The loss is that of Switch Transformer, as transformers has it: experts x sum(f x P), where f is how
often a token chooses each expert, and P its mean probability. Both are means over all the routers
and all the tokens of a step. Once f is known the loss is linear in P, so each router adds its own
part of the gradient, and no term has to leave a block.

A block reaches its micro-batch's `Routing` through this module, and inside operators that the
compiler can't see into. Nothing is counted outside `Routing.run`, so a recomputed block adds
nothing twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from model.kernels.compiling import unaliased
from model.kernels.trunk import slot

DEFAULT_COEFFICIENT = 0.001  # transformers', where a config states none


@dataclass(frozen=True)
class BalancingLoss:
    """A model's own load-balancing loss."""

    coefficient: float
    experts: int
    per_token: int
    obstacle: str | None = None  # why it can't be applied, as a clause


class Slot:
    """A layer's place in `Tally.loads`. Layers can share a compiled graph that reads the tensor."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.tensor = slot(number)


class Counted(nn.Module):
    """A module that knows which experts of one layer each token has chosen."""

    expert_count: int  # over all ranks
    load_slot: Slot | None = None  # only in a network that may train


class Balanced(nn.Module):
    """A module that computes a router's logits."""

    balances = False  # the run applies the balancing loss


@dataclass
class Tally:
    """What a step's micro-batches add to on one rank. A part that is None is not counted."""

    loads: list[Tensor] | None = None  # for each layer, the tokens that each expert got
    sums: Tensor | None = None  # (2, experts): f and P, before they are divided by the tokens
    per_token: int = 0  # how many choices f counts
    slopes: Tensor | None = None  # (experts,): of the scaled loss, by a token's probabilities


@dataclass(frozen=True)
class Routing:
    """One micro-batch's part in a tally."""

    tally: Tally
    token_weight: Tensor  # (tokens,)

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Runs a network forward, and counts what its layers route."""
        _Running.in_forward = self
        try:
            hidden = forward()
        finally:
            _Running.in_forward = None
        if hidden.requires_grad and self.tally.per_token:
            # With trunks or a pipeline, other micro-batches run between its two passes.
            hidden.register_hook(self._begin_backward)
        return hidden

    def _begin_backward(self, _: Tensor) -> None:
        _Running.in_backward = self


class _Running:
    """The micro-batches that are running. A context variable would not reach autograd's threads."""

    in_forward: Routing | None = None
    in_backward: Routing | None = None


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


# The experts' loads


def add_to_loads(chosen: Tensor, number: int) -> None:
    """Counts (tokens, top_k) choices in this layer's loads. It can't be compiled."""
    routing = _Running.in_forward
    if routing is None or routing.tally.loads is None:
        return
    weight = routing.token_weight
    if len(chosen) == len(weight):  # or the layer sees only some tokens, and we don't know which
        by_choice = weight[:, None].expand(chosen.shape)
        routing.tally.loads[number].index_add_(0, chosen.flatten(), by_choice.flatten())


@torch.library.custom_op("shardtune::add_to_loads", mutates_args=())
def _add_to_loads(chosen: Tensor, slot: Tensor) -> Tensor:
    add_to_loads(chosen, int(slot))
    return _copy(chosen)


@_add_to_loads.register_fake
def _(chosen: Tensor, slot: Tensor) -> Tensor:
    return chosen.new_empty(chosen.shape)


def counted(chosen: Tensor, slot: Slot) -> Tensor:
    """Counts the choices and returns them. Use the result, or the compiler drops the count."""
    if not torch.compiler.is_compiling():
        add_to_loads(chosen, slot.number)
        return chosen
    return _add_to_loads(chosen, slot.tensor) if torch.is_grad_enabled() else chosen


# The loss


def _add_to_sums(carrier: Tensor, logits: Tensor) -> Tensor:
    routing = _Running.in_forward
    if routing is not None and routing.tally.sums is not None:
        probabilities = logits.float().softmax(-1)
        chosen = probabilities.topk(routing.tally.per_token).indices
        is_chosen = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0)
        both = torch.stack([is_chosen, probabilities])
        routing.tally.sums += (both * routing.token_weight[:, None]).sum(1)
    return _copy(carrier)


def _logits_gradient(carrier_gradient: Tensor, logits: Tensor) -> Tensor:
    """Takes the carrier's gradient only so that the compiler leaves it in the backward pass."""
    routing = _Running.in_backward
    assert routing is not None and routing.tally.slopes is not None
    probabilities = logits.float().softmax(-1)
    slopes = routing.tally.slopes
    centred = slopes - (probabilities * slopes).sum(1, keepdim=True)
    return (routing.token_weight[:, None] * probabilities * centred).to(logits.dtype).contiguous()


_opaque_sums = torch.library.custom_op("shardtune::add_to_sums", _add_to_sums, mutates_args=())
_opaque_sums.register_fake(lambda carrier, logits: carrier.new_empty(carrier.shape))
_opaque_gradient = torch.library.custom_op(
    "shardtune::balancing_gradient", _logits_gradient, mutates_args=()
)
_opaque_gradient.register_fake(lambda carrier_gradient, logits: logits.new_empty(logits.shape))


class _Balancing(torch.autograd.Function):
    """Uses the operators only when compiling, so that a lazy device traces plain arithmetic."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        add_to_sums = _opaque_sums if torch.compiler.is_compiling() else _add_to_sums
        return unaliased(add_to_sums(carrier, logits))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gradient = _opaque_gradient if torch.compiler.is_compiling() else _logits_gradient
        return grad, gradient(grad, *ctx.saved_tensors)


def with_balancing(carrier: Tensor, logits: Tensor) -> Tensor:
    """Returns a copy of `carrier`, whose backward pass gives the logits the loss's gradient.

    The carrier is anything that the block's output depends on, such as the experts' weights.
    """
    return _Balancing.apply(carrier, logits.reshape(-1, logits.shape[-1]))
