"""Linear layers and their adapters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.args import LoraArgs
from model.kernels.compiling import unaliased
from model.kernels.matmul import matmul
from model.layers.quantize import dense, empty_codes


class _Project(torch.autograd.Function):
    """x W^T + scaling * x A^T B^T for a frozen W.

    W is kept only as it is stored, and no gradient is formed for it. Without A and B, x isn't kept either.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        scaling: float,
    ) -> Tensor:
        matrix = dense(weight, scales, x.dtype)
        if a is None or b is None:
            ctx.save_for_backward(weight, scales, None, None, None, None)
            return unaliased(matmul(x, matrix))
        low = matmul(x, a.to(x.dtype)) * scaling
        # An fp32 copy of W can take the update without losing it, which costs less than adding it to many rows.
        ctx.scaling, ctx.merges = (
            scaling,
            x.dtype == torch.float32 != weight.dtype and x.shape[0] > x.shape[1],
        )
        ctx.save_for_backward(weight, scales, x, low, a, b)
        if ctx.merges:
            return unaliased(matmul(x, matrix.addmm_(b, a, alpha=scaling)))
        return unaliased(matmul(x, matrix).addmm_(low, b.to(x.dtype).T))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales, x, low, a, b = ctx.saved_tensors
        if a is None:
            return matmul(grad, dense(weight, scales, grad.dtype).T), None, None, None, None, None
        grad_low, grad_x = matmul(grad, b.to(grad.dtype).T) * ctx.scaling, None
        if ctx.needs_input_grad[0] and ctx.merges:
            grad_x = matmul(
                grad, dense(weight, scales, grad.dtype).addmm_(b, a, alpha=ctx.scaling).T
            )
        elif ctx.needs_input_grad[0]:
            grad_x = matmul(grad, dense(weight, scales, grad.dtype).T).addmm_(
                grad_low, a.to(grad.dtype)
            )
        return (
            grad_x,
            None,
            None,
            matmul(grad_low.T, x.T).to(a.dtype),
            (grad.T @ low).to(b.dtype),
            None,
        )


def frozen_product(x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    return _Project.apply(x, weight, scales, None, None, 0.0)


class Adapter(nn.Module):
    def __init__(self, in_features: int, out_features: int, args: LoraArgs) -> None:
        super().__init__()
        self.scaling, self.dropout = args.scaling, args.dropout
        self.A = nn.Parameter(torch.empty(args.rank, in_features))
        self.B = nn.Parameter(torch.empty(out_features, args.rank))
        self.magnitude = nn.Parameter(torch.empty(out_features)) if args.dora else None

    def forward(self, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        if not (self.training and self.dropout):
            y = _Project.apply(x, weight, scales, self.A, self.B, self.scaling)
            return y if self.magnitude is None else y * self.dora_gain(weight, scales).to(y.dtype)
        dropped = F.dropout(x, self.dropout)
        y, update = frozen_product(x, weight, scales), self.update(dropped)
        if self.magnitude is None:
            return y + update
        gain = self.dora_gain(weight, scales)
        return y + ((gain - 1) * frozen_product(dropped, weight, scales) + gain * update).to(
            y.dtype
        )

    def update(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.A.to(x.dtype)) * self.scaling, self.B.to(x.dtype))

    def dora_gain(self, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert self.magnitude is not None
        with torch.no_grad():  # DoRA treats the norm as a constant
            merged = torch.addmm(
                dense(weight, scales, torch.float32), self.B, self.A, alpha=self.scaling
            )
            norm = self.sum_over_columns(merged.square().sum(1)).sqrt()
        return self.magnitude / norm

    def sum_over_columns(self, row_sums: Tensor) -> Tensor:
        """Replaced from outside where this layer holds only some of the columns."""
        return row_sums


class Linear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.scales: nn.Parameter | None = None
        self.lora: Adapter | None = None

    def store_quantized(self, kind: str) -> None:
        codes = empty_codes(kind, self.out_features, self.in_features)
        self.weight, self.scales = (nn.Parameter(tensor, requires_grad=False) for tensor in codes)

    def forward(self, x: Tensor) -> Tensor:
        if self.lora is not None:
            y = self.lora(x, self.weight, self.scales)
        elif self.weight.requires_grad:
            y = F.linear(x, self.weight.to(x.dtype))
        else:
            y = frozen_product(x, self.weight, self.scales)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def projections(model: nn.Module, kinds: tuple[str, ...]) -> dict[str, Linear]:
    named = model.named_modules()
    return {
        name: m for name, m in named if isinstance(m, Linear) and name.rpartition(".")[2] in kinds
    }


def add_adapters(model: nn.Module, args: LoraArgs) -> None:
    model.requires_grad_(False)
    for linear in projections(model, args.targets).values():
        linear.lora = Adapter(linear.in_features, linear.out_features, args)
