"""A gated activation that adds its adapter's update as it goes.

The gate's input is a block's widest tensor. With separate matmuls, the adapter alone would move it
through memory four times. This way it does so once.
"""

import math
from typing import Any

import torch
from torch import Tensor

ACTIVATIONS = ("silu", "gelu_tanh")
LARGEST_RANK = 128  # of the two adapters together, so that a tile fits every GPU's shared memory
_TILE = 64
_TILES_IN_BACKWARD = 16
_SMALLEST_DOT = 16  # that Triton takes


def launch_options(rank: int, activation: str, backward: bool) -> dict[str, Any]:
    ranks = max(1 << (rank - 1).bit_length(), _SMALLEST_DOT)
    options = {"IS_GELU": activation == "gelu_tanh", "TILE": _TILE, "RANKS": ranks, "num_warps": 8}
    if not backward:
        return options
    return options | {"TILES": _TILES_IN_BACKWARD, "num_stages": 1}


@torch.library.custom_op("shardtune::fused_gate", mutates_args=())
def fused_gate(base: Tensor, low: Tensor, b: Tensor, activation: str) -> Tensor:
    """Returns activation(gate) * up, where these are the two halves of base + low @ b.T."""
    from model.kernels import gate_triton

    tokens, rank = low.shape
    width = len(b) // 2
    out = base.new_empty(tokens, width)
    grid = math.ceil(tokens / _TILE), math.ceil(width / _TILE)
    inputs = base.contiguous(), low.contiguous(), b.contiguous()
    options = launch_options(rank, activation, backward=False)
    gate_triton.forward[grid](*inputs, out, tokens, width, rank, **options)
    return out


@fused_gate.register_fake
def _(base: Tensor, low: Tensor, b: Tensor, activation: str) -> Tensor:
    return base.new_empty(base.shape[0], b.shape[0] // 2)


@torch.library.custom_op("shardtune::fused_gate_backward", mutates_args=())
def _gradients(
    base: Tensor, low: Tensor, b: Tensor, grad: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `base` and `low`."""
    from model.kernels import gate_triton

    tokens, rank = low.shape
    width = len(b) // 2
    parts = math.ceil(width / (_TILE * _TILES_IN_BACKWARD))
    grad_base = base.new_empty(base.shape)
    # Summed afterwards, since atomic adds would give another result in every run.
    grad_low_parts = low.new_empty(parts, tokens, rank, dtype=torch.float32)
    inputs = base.contiguous(), low.contiguous(), b.contiguous(), grad.contiguous()
    options = launch_options(rank, activation, backward=True)
    launch = gate_triton.backward[math.ceil(tokens / _TILE), parts]
    launch(*inputs, grad_base, grad_low_parts, tokens, width, rank, **options)
    return grad_base, grad_low_parts.sum(0).to(low.dtype)


@_gradients.register_fake
def _(base: Tensor, low: Tensor, b: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return base.new_empty(base.shape), low.new_empty(low.shape)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    base, low, b = ctx.saved_tensors
    grad_base, grad_low = _gradients(base, low, b, grad, ctx.activation)
    return grad_base, grad_low, grad_base.T @ low, None


fused_gate.register_autograd(_backward, setup_context=_keep_inputs)
