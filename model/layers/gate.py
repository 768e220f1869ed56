"""The activations of feed-forward layers, plain and gated."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from model.kernels.compiling import unaliased
from model.kernels.cpu.operators import CpuGate, takes_gate

Activation = Literal["silu", "gelu", "gelu_tanh"]
_GELU_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return F.silu(x)
    return F.gelu(x, approximate=_GELU_APPROXIMATIONS[activation])


class _Gate(torch.autograd.Function):
    """Recomputes the activation instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return unaliased(activate(gate, activation).mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if ctx.activation == "silu":
            grad_gate = torch.ops.aten.silu_backward(grad, gate)
        else:
            approximate = _GELU_APPROXIMATIONS[ctx.activation]
            grad_gate = torch.ops.aten.gelu_backward(grad, gate, approximate=approximate)
        return grad_gate.mul_(up), activate(gate, ctx.activation).mul_(grad), None


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Returns activation(gate) * up."""
    return _Gate.apply(gate, up, activation)


def gated_halves(halves: Tensor, activation: Activation) -> Tensor:
    """Returns activation(gate) * up, where `halves` is (tokens, 2 x width) and holds both."""
    if takes_gate(halves, activation):
        return CpuGate.apply(halves, activation)
    gate, up = halves.chunk(2, 1)
    return gated(gate, up, activation)
