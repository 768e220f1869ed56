"""The product with a frozen weight, alone or with its adapter, and a backward pass to match."""

from typing import Any

import torch
from torch import Tensor

from model.kernels.compiling import unaliased
from model.kernels.cpu import product as native
from model.kernels.matmul import lone_linear, matmul, matmul_with_update
from model.layers.fp8 import fp8_product, suits_fp8
from model.layers.quantize import Weight, dense


def _matrix(weight: Weight, x: Tensor) -> Tensor:
    """To multiply x by. The CPU's own kernel widens a weight as it reads it."""
    if weight.kind is None and native.takes(x, weight.values):
        return weight.values
    return dense(weight, x.dtype)


class _FrozenProduct(torch.autograd.Function):
    """x W^T. It keeps W only as it is held, and x not at all."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, scales: Tensor | None, kind: str | None
    ) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(values, scales)
        return unaliased(matmul(x, _matrix(Weight(values, scales, kind), x)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, scales = ctx.saved_tensors
        matrix = _matrix(Weight(values, scales, ctx.kind), grad)
        return matmul(grad, matrix.T), None, None, None


class _AdaptedProduct(torch.autograd.Function):
    """x W^T + x A^T B^T. It keeps W only as it is held."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        values: Tensor,
        scales: Tensor | None,
        kind: str | None,
    ) -> Tensor:
        matrix = _matrix(Weight(values, scales, kind), x)
        low = matmul(x, a)
        # An fp32 copy of W can take the update without losing it. With more rows of x than
        # columns, that costs less than adding the update to every row of the output.
        has_wide_copy = matrix.dtype == torch.float32 and values.dtype != torch.float32
        # A compiled graph serves every number of rows.
        ctx.merges = has_wide_copy and not torch.compiler.is_compiling() and len(x) > x.shape[1]
        ctx.kind = kind
        ctx.save_for_backward(values, scales, x, low, a, b)
        if ctx.merges:
            return matmul(x, matrix.addmm_(b, a))
        return unaliased(matmul_with_update(x, matrix, low, b))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, scales, x, low, a, b = ctx.saved_tensors
        grad_low = matmul(grad, b.T)
        grad_x = None
        if ctx.needs_input_grad[0]:
            matrix = _matrix(Weight(values, scales, ctx.kind), grad)
            if ctx.merges:
                grad_x = matmul(grad, matrix.addmm_(b, a).T)
            else:
                grad_x = matmul_with_update(grad, matrix.T, grad_low, a.T)
        return grad_x, matmul(grad_low.T, x.T), matmul(grad.T, low.T), None, None, None


def frozen_product(x: Tensor, weight: Weight, in_fp8: bool = False) -> Tensor:
    """With `in_fp8`, the device has FP8 products."""
    if in_fp8 and suits_fp8(x, weight):
        return fp8_product(x, weight)
    return _FrozenProduct.apply(x, weight.values, weight.scales, weight.kind)


def adapted_product(
    x: Tensor, weight: Weight, a: Tensor, b: Tensor, in_fp8: bool = False
) -> Tensor:
    """`a` and `b` have the dtype of `x`, and `b` has the adapter's scaling in it."""
    if in_fp8 and suits_fp8(x, weight):
        return fp8_product(x, weight) + lone_linear(lone_linear(x, a), b)
    return _AdaptedProduct.apply(x, a, b, weight.values, weight.scales, weight.kind)
