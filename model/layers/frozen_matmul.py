"""Matmuls with a frozen, perhaps quantised weight, alone or with a LoRA update."""

from typing import Any

import torch
from torch import Tensor

from model.kernels.compiling import unaliased
from model.kernels.cpu import operators as cpu_ops
from model.kernels.grouped_matmul import gpu_kernels, grouped_matmul, grouped_outer, multiply
from model.kernels.grouped_product import Decoding, Product
from model.kernels.matmul import (
    Blocks,
    matmul,
    matmul_with_blocks,
    matmul_with_update,
    opaque_linear,
)
from model.layers.quantize import E4M3_LARGEST, Weight, dense, nf4_levels

_ALIGNMENT = 16  # of the weight's two widths


def _suits_fp8(x: Tensor, weight: Weight) -> bool:
    """Returns whether `_scaled_mm` takes these. With row-wise scales it gives only bfloat16."""
    rows, columns = weight.values.shape
    is_aligned = rows % _ALIGNMENT == 0 and columns % _ALIGNMENT == 0
    return weight.kind == "fp8" and x.dtype == torch.bfloat16 and is_aligned


def _fp8_matmul(x: Tensor, codes: Tensor, code_scales: Tensor, fast_sums: bool) -> Tensor:
    """Returns x @ (codes * code_scales).T in bfloat16, for a float32 `x`.

    `x` is rounded to e4m3 with a scale for each token, so no token's result depends on another's.
    """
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


class _Fp8Matmul(torch.autograd.Function):
    """As in Transformer Engine and torchao, only the forward pass sums in reduced precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scales)
        return unaliased(_fp8_matmul(x.float(), codes, scales, fast_sums=True))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        # The weight's scales now lie along the sum, so the gradient takes them first.
        ones = scales.new_ones(codes.shape[1])
        return _fp8_matmul(grad.float() * scales.T, codes.T, ones, fast_sums=False), None, None


def _matrix(weight: Weight, x: Tensor) -> Tensor:
    """Returns the weight in a form to multiply `x` by. The CPU's kernel casts as it reads."""
    if weight.kind is None and cpu_ops.can_multiply(x, weight.values):
        return weight.values
    return dense(weight, x.dtype)


class _FrozenMatmul(torch.autograd.Function):
    """Computes x W^T. It saves W only in its packed form, and x not at all."""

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


class _LoraMatmul(torch.autograd.Function):
    """Computes x W^T + x A^T B^T. It saves W only in its packed form."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        values: Tensor,
        scales: Tensor | None,
        kind: str | None,
        blocks: Blocks | None,
    ) -> Tensor:
        ctx.blocks = blocks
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
        if blocks:
            return matmul_with_blocks(x, matrix, low, b, blocks)
        return unaliased(matmul_with_update(x, matrix, low, b))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, scales, x, low, a, b = ctx.saved_tensors
        if ctx.blocks is None:
            grad_low = matmul(grad, b.T)
            grad_b = matmul(grad.T, low.T)
        else:
            grad_low = torch.empty_like(low)
            grad_b = torch.zeros_like(b)
            for rows, ranks in ctx.blocks:
                grad_low[:, ranks] = matmul(grad[:, rows], b[rows, ranks].T)
                grad_b[rows, ranks] = matmul(grad[:, rows].T, low[:, ranks].T)
        grad_x = None
        if ctx.needs_input_grad[0]:
            matrix = _matrix(Weight(values, scales, ctx.kind), grad)
            if ctx.merges:
                grad_x = matmul(grad, matrix.addmm_(b, a).T)
            else:
                grad_x = matmul_with_update(grad, matrix.T, grad_low, a.T)
        return grad_x, matmul(grad_low.T, x.T), grad_b, None, None, None, None


def _decoding(kind: str, scales: Tensor) -> Decoding:
    def decode(codes: Tensor, own_scales: Tensor, dtype: torch.dtype) -> Tensor:
        return dense(Weight(codes, own_scales, kind), dtype)

    return Decoding(kind, scales, nf4_levels(scales.device), decode)


@torch.library.custom_op("shardtune::quantized_matmul", mutates_args=())
def _quantized_matmul(
    x: Tensor, codes: Tensor, scales: Tensor, kind: str, low: Tensor | None, b: Tensor | None
) -> Tensor:
    """Returns x W^T + low B^T on a GPU, with no gradient.

    The kernel is chosen inside the operator, so one compiled graph serves every number of rows.
    """
    return gpu_kernels[x.device].quantized_matmul(x, codes, _decoding(kind, scales), low, b)


@_quantized_matmul.register_fake
def _(x: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


def _without_gradient(
    x: Tensor, weight: Weight, a: Tensor | None = None, b: Tensor | None = None
) -> Tensor | None:
    """Returns x W^T + x A^T B^T from one of generation's kernels, or None if none applies."""
    if torch.is_grad_enabled():
        return None
    if weight.kind is not None and x.device in gpu_kernels:
        return _quantized_matmul(x, *weight, None if a is None else matmul(x, a), b)
    if cpu_ops.takes_few_rows(x, *weight):
        return cpu_ops.few_rows_matmul(x, *weight, nf4_levels(x.device), a, b)
    return None


@torch.library.custom_op("shardtune::packed_grouped_matmul", mutates_args=())
def _packed_grouped_matmul(
    x: Tensor,
    ends: Tensor,
    values: Tensor,
    scales: Tensor | None,
    kind: str | None,
    low: Tensor | None,
    factors: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
) -> Tensor:
    """Computes a `Product` on a packed weight, which a GPU's kernel decodes as it reads."""
    each = (len(ends), -1)
    decoding = None
    if scales is not None and kind is not None:
        decoding = _decoding(kind, scales.unflatten(0, each))
    matrices = values.unflatten(0, each)
    return multiply(Product(x, ends, matrices, decoding, low, factors, bias, transposed))


@_packed_grouped_matmul.register_fake
def _(
    x: Tensor, ends: Tensor, values: Tensor, scales: Tensor | None, kind: str | None, *rest: Any
) -> Tensor:
    *_, transposed = rest
    if transposed:
        return x.new_empty(x.shape[0], values.shape[1] * (2 if kind == "nf4" else 1))
    return x.new_empty(x.shape[0], values.shape[0] // ends.shape[0])


class _FrozenGroupedMatmul(torch.autograd.Function):
    """Computes x W^T + x A^T B^T + bias for each expert. It saves W only in its packed form."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        bias: Tensor | None,
        ends: Tensor,
        values: Tensor,
        scales: Tensor | None,
        kind: str | None,
    ) -> Tensor:
        ctx.kind = kind
        low = None if a is None else grouped_matmul(x, a, ends)
        ctx.save_for_backward(ends, values, scales, None if a is None else x, low, a, b)
        return unaliased(_packed_grouped_matmul(x, ends, values, scales, kind, low, b, bias, False))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, values, scales, x, low, a, b = ctx.saved_tensors
        grad_x = grad_low = grad_a = grad_b = None
        if a is not None:
            grad_low = grouped_matmul(grad, b.mT, ends)
            grad_a = grouped_outer(grad_low, x, ends)
            grad_b = grouped_outer(grad, low, ends)
        if ctx.needs_input_grad[0]:
            weight = values, scales, ctx.kind
            grad_x = _packed_grouped_matmul(grad, ends, *weight, grad_low, a, None, True)
        return grad_x, grad_a, grad_b, None, None, None, None, None


def frozen_matmul(x: Tensor, weight: Weight, in_fp8: bool = False) -> Tensor:
    """Returns x W^T: (tokens, in) -> (tokens, out). `in_fp8` says the device has FP8 matmuls."""
    if in_fp8 and _suits_fp8(x, weight):
        return _Fp8Matmul.apply(x, weight.values, weight.scales)
    if (out := _without_gradient(x, weight)) is not None:
        return out
    return _FrozenMatmul.apply(x, weight.values, weight.scales, weight.kind)


def lora_matmul(
    x: Tensor,
    weight: Weight,
    a: Tensor,
    b: Tensor,
    in_fp8: bool = False,
    blocks: Blocks | None = None,
) -> Tensor:
    """Returns x W^T + x A^T B^T. `a` and `b` have the dtype of `x`, and `b` has the scaling."""
    if in_fp8 and _suits_fp8(x, weight):
        return frozen_matmul(x, weight, in_fp8) + opaque_linear(opaque_linear(x, a), b)
    if (out := _without_gradient(x, weight, a, b)) is not None:
        return out
    if not cpu_ops.can_multiply(x, b):
        blocks = None  # a GPU multiplies the zeros sooner than it launches a kernel for each block
    return _LoraMatmul.apply(x, a, b, weight.values, weight.scales, weight.kind, blocks)


def frozen_grouped_matmul(
    x: Tensor,
    weight: Weight,
    ends: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Multiplies each expert's rows of `x` by its part of a frozen (experts x out, in) weight.

    It adds the LoRA update of `a` and `b`, and a frozen bias, whose first axis is the expert.
    """
    if not torch.is_grad_enabled() and cpu_ops.takes_few_rows(x, *weight, experts=ends.shape[0]):
        return cpu_ops.few_rows_matmul(x, *weight, nf4_levels(x.device), a, b, bias, ends)
    return _FrozenGroupedMatmul.apply(
        x, a, b, bias, ends, weight.values, weight.scales, weight.kind
    )
