"""Calls rows.cpp."""

from typing import Any

import torch
from torch import Tensor

from model.kernels.cpu import library

_WIDEST_VECTOR = 16


def takes_gate(halves: Tensor, activation: str) -> bool:
    is_known = activation in ("silu", "gelu_tanh")
    return library.takes(halves) and is_known and halves.shape[1] % (2 * _WIDEST_VECTOR) == 0


class NativeGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, halves: Tensor, activation: str) -> Tensor:
        halves = halves.contiguous()
        out = halves.new_empty(len(halves), halves.shape[1] // 2)
        ctx.settings = *out.shape, activation == "gelu_tanh"
        ctx.save_for_backward(halves)
        library.call("gate_forward", *ctx.settings, halves, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (halves,) = ctx.saved_tensors
        grad_halves = torch.empty_like(halves)
        library.call("gate_backward", *ctx.settings, halves, grad.contiguous(), grad_halves)
        return grad_halves, None


def takes_norm(x: Tensor, gain: Tensor) -> bool:
    return library.takes(x, gain) and not gain.requires_grad and gain.shape == x.shape[-1:]


class NativeRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        gain = gain.contiguous()
        out = torch.empty_like(x)
        inverse_rms = x.new_empty(x.shape[:-1].numel())
        sizes = len(inverse_rms), len(gain)
        library.call("norm_forward", *sizes, float(eps), x, gain, out, inverse_rms)
        ctx.save_for_backward(x, gain, inverse_rms)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, gain, inverse_rms = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        sizes = len(inverse_rms), len(gain)
        library.call("norm_backward", *sizes, x, gain, inverse_rms, grad.contiguous(), grad_x)
        return grad_x, None, None


def _rotated(x: Tensor, cos: Tensor, signed_sin: Tensor, direction: float) -> Tensor:
    tokens, heads, width = x.shape
    assert cos.shape == signed_sin.shape == (tokens, 1, width)
    if x.stride()[1:] != (width, 1):
        x = x.contiguous()
    out = x.new_empty(x.shape)
    angles = cos.contiguous(), signed_sin.contiguous()
    library.call("rotate", tokens, heads, width, x.stride(0), direction, x, *angles, out)
    return out


class NativeRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return _rotated(x, cos, signed_sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, signed_sin = ctx.saved_tensors
        return _rotated(grad, cos, signed_sin, -1.0), None, None
