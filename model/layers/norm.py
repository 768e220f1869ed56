"""RMSNorm and LayerNorm, computed in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels.compiling import unaliased
from model.native.args import ModelArgs


class _RmsNorm(torch.autograd.Function):
    """Keeps the input and one number a row, where autograd would keep two more copies."""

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
        grad_gain = (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad_unit = grad * gain
        along = (grad_unit * unit).mean(-1, keepdim=True)
        return grad_unit.sub_(unit.mul_(along)).mul_(inverse_rms).to(x.dtype), grad_gain, None


class Norm(nn.Module):
    def __init__(self, width: int, args: ModelArgs) -> None:
        super().__init__()
        self.eps, self.plus_one = args.norm_eps, args.norm == "rms_plus_one"
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if args.norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float()
        if self.bias is not None:
            return F.layer_norm(x.float(), gain.shape, gain, self.bias.float(), self.eps).to(
                x.dtype
            )
        return _RmsNorm.apply(x, gain + 1 if self.plus_one else gain, self.eps)
