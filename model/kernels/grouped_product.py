"""What a grouped matmul computes, and its plain form in PyTorch, which checks the other forms.

Rows are sorted by expert. `ends` is on the device, and says where each expert's rows end.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NF4_BLOCK = 64  # values that share a scale
_ALIGNMENT = 16  # bytes, of every row that PyTorch's kernels take


class Decoding(NamedTuple):
    """How to read matrices that are quantised."""

    kind: str
    scales: Tensor  # (experts, out, scales in a row), or those of one matrix
    levels: Tensor  # NF4's, on the device
    decode: Callable[[Tensor, Tensor, torch.dtype], Tensor]  # takes a matrix's codes and scales


class Product(NamedTuple):
    """x W^T + low B^T + bias, where each row takes its own expert's W, B and bias."""

    x: Tensor  # (rows, in)
    ends: Tensor  # (experts,)
    matrices: Tensor  # W: (experts, out, in), or its codes
    decoding: Decoding | None = None
    low: Tensor | None = None  # (rows, rank)
    factors: Tensor | None = None  # B: (experts, out, rank)
    bias: Tensor | None = None  # (experts, out)
    transposed: bool = False  # W and B have their last two axes the other way round

    @property
    def width(self) -> int:
        """Returns the number of output features."""
        if not self.transposed:
            return self.matrices.shape[1]
        is_nf4 = self.decoding is not None and self.decoding.kind == "nf4"
        return self.matrices.shape[2] * (2 if is_nf4 else 1)

    def oriented(self, matrices: Tensor) -> Tensor:
        """Returns W or B with the output features first."""
        return matrices.mT if self.transposed else matrices

    def experts_of_rows(self) -> Tensor:
        rows = torch.arange(len(self.x), device=self.x.device, dtype=self.ends.dtype)
        return torch.searchsorted(self.ends, rows, right=True)

    def cast(self) -> "Product":
        """Returns the same product with plain matrices in the dtype of `x`."""
        matrices, ends, decoding = self.matrices, self.ends, self.decoding
        if decoding is None and matrices.dtype == self.x.dtype:
            return self
        scales = None if decoding is None else decoding.scales
        factors, bias = self.factors, self.bias
        if 0 < len(self.x) < len(ends):
            # With as few rows as in generation, only each row's own matrix is cast.
            own = self.experts_of_rows()
            matrices = matrices[own]
            scales, factors, bias = (t if t is None else t[own] for t in (scales, factors, bias))
            ends = torch.arange(1, len(own) + 1, device=ends.device, dtype=ends.dtype)
        if decoding is not None:
            assert scales is not None
            matrices = decoding.decode(matrices.flatten(0, 1), scales.flatten(0, 1), self.x.dtype)
            matrices = matrices.unflatten(0, (len(ends), -1))
        matrices = matrices.to(self.x.dtype)
        return Product(self.x, ends, matrices, None, self.low, factors, bias, self.transposed)


def _aligned(x: Tensor, axes: int) -> Tensor:
    """Pads each of the last `axes` axes with zeros, where the alignment needs it."""
    multiple = _ALIGNMENT // x.itemsize
    padding = []
    for size in reversed(x.shape[-axes:]):
        padding += [0, -size % multiple]
    if not any(padding):
        return x
    return F.pad(x, padding)


def _grouped_mm(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    out = torch._grouped_mm(_aligned(x.contiguous(), 1), _aligned(matrices, 2).mT, ends)
    return out[:, : matrices.shape[1]].contiguous()


def plain_matmul(product: Product) -> Tensor:
    """Returns the product as (rows, out)."""
    product = product.cast()
    out = _grouped_mm(product.x, product.oriented(product.matrices), product.ends)
    if product.low is not None and product.factors is not None:
        out += _grouped_mm(product.low, product.oriented(product.factors), product.ends)
    if product.bias is not None:
        out += product.bias.index_select(0, product.experts_of_rows())
    return out


def plain_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Returns left^T right over each expert's rows: (rows, m) and (rows, n) -> (experts, m, n)."""
    # In this layout, an expert may have any number of rows.
    out = torch._grouped_mm(_aligned(left.contiguous(), 1).T, _aligned(right.contiguous(), 1), ends)
    out = out[:, : left.shape[1], : right.shape[1]].contiguous()
    is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # a kernel need not write its matrix
    return out.masked_fill_(is_idle[:, None, None], 0)
