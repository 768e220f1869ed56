"""The grouped matmul, which multiplies each expert's rows by its matrix.

`ends` is on the device, and has the index at which each expert's rows end. These are operators of
our own, because the compiler takes PyTorch's only in bfloat16.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.kernels.compiling import save_inputs

_ALIGNMENT = 16  # bytes, of every row that PyTorch's kernels take


def _aligned(x: Tensor, axes: int) -> Tensor:
    """Pads each of the last `axes` axes with zeros, where the alignment needs it."""
    multiple = _ALIGNMENT // x.itemsize
    padding = []
    for size in reversed(x.shape[-axes:]):
        padding += [0, -size % multiple]
    if not any(padding):
        return x
    return F.pad(x, padding)


@torch.library.custom_op("shardtune::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies (rows, in) by (experts, out, in), and returns (rows, out)."""
    out = torch._grouped_mm(_aligned(x.contiguous(), 1), _aligned(matrices, 2).mT, ends)
    return out[:, : matrices.shape[1]].contiguous()


@grouped_matmul.register_fake
def _(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], matrices.shape[1])


@torch.library.custom_op("shardtune::grouped_outer", mutates_args=())
def _grouped_outer(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Returns the matrices' gradient (experts, out, in), from (rows, out) and (rows, in)."""
    # In this layout, an expert may have any number of rows.
    out = torch._grouped_mm(_aligned(grad.contiguous(), 1).T, _aligned(x.contiguous(), 1), ends)
    out = out[:, : grad.shape[1], : x.shape[1]].contiguous()
    is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # a kernel need not write its matrix
    return out.masked_fill_(is_idle[:, None, None], 0)


@_grouped_outer.register_fake
def _(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, matrices, ends = ctx.saved_tensors
    return grouped_matmul(grad, matrices.mT, ends), _grouped_outer(grad, x, ends), None


grouped_matmul.register_autograd(_backward, setup_context=save_inputs)
