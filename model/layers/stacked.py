"""One projection of every expert, with its adapters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.kernels.compiling import unaliased
from model.kernels.experts import Routing, grouped_matmul
from model.layers.adapter import Adapter
from model.layers.linear import Joiner, Linear, Projection
from model.layers.product import frozen_product
from model.layers.quantize import Weight, dense


class _FrozenGrouped(torch.autograd.Function):
    """It keeps the weights only as they are held, and x not at all."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ends: Tensor, values: Tensor, scales: Tensor | None, kind: str | None
    ) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(ends, values, scales)
        matrices = dense(Weight(values, scales, kind), x.dtype).unflatten(0, (len(ends), -1))
        return unaliased(grouped_matmul(x, matrices, ends))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, values, scales = ctx.saved_tensors
        matrices = dense(Weight(values, scales, ctx.kind), grad.dtype).unflatten(0, (len(ends), -1))
        return grouped_matmul(grad, matrices.mT, ends), None, None, None, None


class StackedLinear(Linear):
    """The experts' matrices lie one below the other, so they shard and quantise as one does."""

    def __init__(self, in_features: int, out_features: int, projection: Projection) -> None:
        super().__init__(in_features, projection.experts * out_features, projection=projection)
        self.experts = projection.experts

    def _each(self, stacked: Tensor) -> Tensor:
        return stacked.unflatten(0, (self.experts, -1))

    def grouped(self, x: Tensor, routing: Routing) -> Tensor:
        """`x` has the routing's rows."""
        out = self._base_product(x, routing)
        if self.lora is not None:
            a, b = self.lora.factors(x.dtype)
            low = grouped_matmul(x, self._each(a), routing.ends)
            out = out + grouped_matmul(low, self._each(b), routing.ends)
            if self.lora.magnitude is not None:
                gains = self._each(self.lora.dora_gain(self.held))
                out = out * gains.index_select(0, routing.experts).to(out.dtype)
        if self.bias is None:
            return out
        return out + self._each(self.bias).index_select(0, routing.experts).to(out.dtype)

    def _base_product(self, x: Tensor, routing: Routing) -> Tensor:
        if self.weight.requires_grad:
            return grouped_matmul(x, self._each(self.weight.to(x.dtype)), routing.ends)
        weight = self.held
        ends = routing.ends
        needs_widening = weight.values.dtype != x.dtype
        if needs_widening and not torch.compiler.is_compiling() and len(x) < self.experts:
            # As in generation. Each row gets its own matrix, and the others are left as they are.
            rows = self._each(torch.arange(len(weight.values), device=x.device))
            weight = weight.rows(rows[routing.experts].flatten())
            ends = torch.arange(1, len(x) + 1, device=x.device, dtype=ends.dtype)
        return _FrozenGrouped.apply(x, ends, weight.values, weight.scales, weight.kind)

    def by_expert(self, x: Tensor, counts: list[int]) -> Tensor:
        """The plain route. Each expert has its count of the rows of `x`, in order."""
        if self.weight.requires_grad:
            matrices = self._each(self.weight.to(x.dtype)).unbind()
        if self.lora is not None:
            a, b = (self._each(factor).unbind() for factor in self.lora.factors(x.dtype))
        height = len(self.weight) // self.experts
        outputs = []
        for expert, rows in enumerate(x.split(counts)):
            if not len(rows):
                continue
            weight = self.held.rows(slice(expert * height, (expert + 1) * height))
            if self.lora is not None:
                out = self.lora.with_factors(rows, weight, a[expert], b[expert])
            elif self.weight.requires_grad:
                out = F.linear(rows, matrices[expert])
            else:
                out = frozen_product(rows, weight)
            outputs.append(out)
        return torch.cat(outputs)

    def merged(self, dtype: torch.dtype) -> Tensor:
        """(experts, out, in), with the adapter added."""
        matrices = self._each(dense(self.held, dtype))
        if self.lora is None:
            return matrices
        a, b = self.lora.factors(dtype)
        return torch.baddbmm(matrices, self._each(b), self._each(a))


def can_stack(parts: Sequence[Linear], joiner: Joiner) -> bool:
    adapters = {part.lora.args if part.lora else None for part in parts}
    return joiner.takes(parts) and len(adapters) == 1


def stack(parts: Sequence[Linear], joiner: Joiner) -> StackedLinear:
    first = parts[0]
    assert first.projection
    projection = replace(first.projection, experts=len(parts))
    stacked = StackedLinear(first.in_features, first.out_features, projection)
    stacked.take_weights(parts, joiner)
    if first.lora is None:
        return stacked
    stacked.lora = Adapter(
        first.in_features, stacked.out_features, first.lora.args, first.lora.input_ranks, len(parts)
    )
    for name, _ in first.lora.named_parameters():
        setattr(stacked.lora, name, joiner.concatenated([part.lora for part in parts], name))
    return stacked
