"""The product with a frozen FP8 weight, on a device that multiplies in FP8.

The other factor is rounded to e4m3 too, with a scale for each token, so that no token's result
depends on another's.
"""

from typing import Any

import torch
from torch import Tensor

from model.kernels.compiling import unaliased
from model.layers.quantize import E4M3_LARGEST, Weight

_ALIGNMENT = 16  # of the weight's two widths


def suits_fp8(x: Tensor, weight: Weight) -> bool:
    """The product with a scale for each row gives only bfloat16."""
    rows, columns = weight.values.shape
    is_aligned = rows % _ALIGNMENT == 0 and columns % _ALIGNMENT == 0
    return weight.kind == "fp8" and x.dtype == torch.bfloat16 and is_aligned


def _matmul(x: Tensor, codes: Tensor, code_scales: Tensor, fast_sums: bool) -> Tensor:
    """x @ (codes * code_scales).T, from float32 to bfloat16."""
    scales = (x.abs().amax(1, keepdim=True) * (1 / E4M3_LARGEST)).clamp_min(1e-30)
    rounded = (x / scales).clamp(-E4M3_LARGEST, E4M3_LARGEST).to(torch.float8_e4m3fn)
    return torch._scaled_mm(
        rounded.contiguous(),
        codes.contiguous().view(torch.float8_e4m3fn).T,
        scales,
        code_scales.float().view(1, -1),
        out_dtype=torch.bfloat16,
        use_fast_accum=fast_sums,
    )


class _Fp8Product(torch.autograd.Function):
    """As in Transformer Engine and torchao, only the forward pass sums in reduced precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scales)
        return unaliased(_matmul(x.float(), codes, scales, fast_sums=True))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        # The weight's scales now lie along the sum, so the gradient takes them first.
        ones = scales.new_ones(codes.shape[1])
        return _matmul(grad.float() * scales.T, codes.T, ones, fast_sums=False), None, None


def fp8_product(x: Tensor, weight: Weight) -> Tensor:
    return _Fp8Product.apply(x, weight.values, weight.scales)
