"""RMSNorm and LayerNorm, computed in fp32."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels.compiling import unaliased
from model.kernels.cpu.operators import CpuRmsNorm, takes_norm

NormKind = Literal["rms", "rms_plus_one", "layer"]


class _RmsNorm(torch.autograd.Function):
    """Saves the input and one number for each row, where autograd would save two more copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        wide = x.float()
        inverse_rms = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, gain, inverse_rms)
        return unaliased((wide * inverse_rms).mul_(gain).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inverse_rms = ctx.saved_tensors
        unit = x * inverse_rms
        grad_gain = None
        if ctx.needs_input_grad[1]:
            grad_gain = (grad * unit).flatten(0, -2).sum(0)
        grad_unit = grad * gain
        # A change along the input's own direction is normalised away.
        along = (grad_unit * unit).mean(-1, keepdim=True)
        grad_x = grad_unit.sub_(unit.mul_(along)).mul_(inverse_rms)
        return grad_x.to(x.dtype), grad_gain, None


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if takes_norm(x, gain):
        return CpuRmsNorm.apply(x, gain, eps)
    return _RmsNorm.apply(x, gain, eps)


class Norm(nn.Module):
    def __init__(self, width: int, kind: NormKind, eps: float) -> None:
        super().__init__()
        self.kind = kind
        self.eps = eps
        self.neutral = 0.0 if kind == "rms_plus_one" else 1.0  # the weight that gives a gain of one
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if kind == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float()
        if self.bias is not None:
            out = F.layer_norm(x.float(), gain.shape, gain, self.bias.float(), self.eps)
            return out.to(x.dtype)
        if self.kind == "rms_plus_one":
            gain = gain + 1
        return rms_norm(x, gain, self.eps)
