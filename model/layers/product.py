"""The product with a frozen weight, alone or with its adapter, and a backward pass to match."""

from typing import Any

import torch
from torch import Tensor

from model.kernels.compiling import unaliased
from model.kernels.matmul import matmul
from model.layers.quantize import dense


class _FrozenProduct(torch.autograd.Function):
    """x W^T. It keeps W only as it is stored, and x not at all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scales)
        return unaliased(matmul(x, dense(weight, scales, x.dtype)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales = ctx.saved_tensors
        return matmul(grad, dense(weight, scales, grad.dtype).T), None, None


class _AdaptedProduct(torch.autograd.Function):
    """x W^T + scaling * x A^T B^T. It keeps W only as it is stored."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        a: Tensor,
        b: Tensor,
        scaling: float,
    ) -> Tensor:
        matrix = dense(weight, scales, x.dtype)
        low = matmul(x, a.to(x.dtype)) * scaling
        # An fp32 copy of W can take the update without losing it. With more rows of x than
        # columns, that costs less than adding the update to every row of the output.
        has_wide_copy = x.dtype == torch.float32 and weight.dtype != torch.float32
        ctx.merges = has_wide_copy and x.shape[0] > x.shape[1]
        ctx.scaling = scaling
        ctx.save_for_backward(weight, scales, x, low, a, b)
        if ctx.merges:
            out = matmul(x, matrix.addmm_(b, a, alpha=scaling))
        else:
            out = matmul(x, matrix).addmm_(low, b.to(x.dtype).T)
        return unaliased(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales, x, low, a, b = ctx.saved_tensors
        grad_low = matmul(grad, b.to(grad.dtype).T) * ctx.scaling
        grad_x = None
        if ctx.needs_input_grad[0]:
            matrix = dense(weight, scales, grad.dtype)
            if ctx.merges:
                grad_x = matmul(grad, matrix.addmm_(b, a, alpha=ctx.scaling).T)
            else:
                grad_x = matmul(grad, matrix.T).addmm_(grad_low, a.to(grad.dtype))
        grad_a = matmul(grad_low.T, x.T).to(a.dtype)
        grad_b = (grad.T @ low).to(b.dtype)
        return grad_x, None, None, grad_a, grad_b, None


def frozen_product(x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    return _FrozenProduct.apply(x, weight, scales)


def adapted_product(
    x: Tensor, weight: Tensor, scales: Tensor | None, a: Tensor, b: Tensor, scaling: float
) -> Tensor:
    return _AdaptedProduct.apply(x, weight, scales, a, b, scaling)
