"""Routed experts whose matrices transformers fuses into one parameter."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from model.hf.findings import FOREST
from model.layers.linear import Linear, Projection
from model.layers.product import frozen_product
from model.layers.quantize import dense


class StackedLinear(Linear):
    """The experts' matrices lie one below the other, so they shard and quantise as one does."""

    def __init__(
        self, in_features: int, out_features: int, projection: Projection, static_shapes: bool
    ) -> None:
        super().__init__(in_features, projection.experts * out_features, projection=projection)
        self.experts = projection.experts
        self.static_shapes = static_shapes

    def _each(self, stacked: Tensor) -> tuple[Tensor, ...]:
        return stacked.unflatten(0, (self.experts, -1)).unbind()

    def by_expert(self, x: Tensor, counts: list[int]) -> Tensor:
        """The rows of `x` are sorted by expert, and each expert has its count of them."""
        weights = self._each(self.weight)
        scales = [None] * self.experts if self.scales is None else self._each(self.scales)
        if self.lora is not None:
            a = self._each(self.lora.A)
            b = self._each(self.lora.B)
        outputs = []
        for expert, rows in enumerate(x.split(counts)):
            if not len(rows):
                continue
            if self.lora is not None:
                out = self.lora.with_factors(
                    rows, weights[expert], scales[expert], a[expert], b[expert]
                )
            elif self.weight.requires_grad:
                out = F.linear(rows, weights[expert].to(x.dtype))
            else:
                out = frozen_product(rows, weights[expert], scales[expert])
            outputs.append(out)
        return torch.cat(outputs)

    def merged(self, dtype: torch.dtype) -> Tensor:
        """(experts, out, in), with the adapter added."""
        matrices = dense(self.weight, self.scales, dtype).unflatten(0, (self.experts, -1))
        if self.lora is None:
            return matrices
        a = self.lora.A.unflatten(0, (self.experts, -1)).to(dtype)
        b = self.lora.B.unflatten(0, (self.experts, -1)).to(dtype)
        return torch.baddbmm(matrices, b, a, alpha=self.lora.scaling)


def fused_matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    """Of a module of experts, and otherwise none."""
    if "Experts" not in type(module).__name__ and not takes_our_routing(module):
        return {}
    return {name: own for name, own in module.named_parameters(recurse=False) if own.ndim == 3}


def takes_our_routing(module: nn.Module) -> bool:
    """Whether it looks its forward up in transformers' registry."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def show_merged_matrices(module: nn.Module, dtype: torch.dtype) -> None:
    """Any other module computes with its parameters itself, so it is shown what they stand for."""
    stacks = {name: own for name, own in module.named_children() if isinstance(own, StackedLinear)}

    def show(*_: Any) -> None:
        # Python looks in __dict__ before nn.Module looks among its children.
        vars(module).update({name: stack.merged(dtype) for name, stack in stacks.items()})

    def hide(*_: Any) -> None:
        for name in stacks:
            vars(module).pop(name, None)

    module.register_forward_pre_hook(show)
    module.register_forward_hook(hide, always_call=True)


def _project(module: Any, name: str, x: Tensor, experts: Tensor, counts: list[int]) -> Tensor:
    out = getattr(module, name).by_expert(x, counts)
    if not module.has_bias:
        return out
    return out + getattr(module, f"{name}_bias").index_select(0, experts)


def _route(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` are (tokens, experts for each)."""
    up, down = [name for name, own in module.named_children() if isinstance(own, StackedLinear)]
    count = getattr(module, up).experts
    if getattr(module, up).static_shapes:
        # Every expert takes every token: the one fixed-shape routing that drops none.
        every = torch.arange(count, device=x.device)
        weights = (weights[:, :, None] * (chosen[:, :, None] == every)).sum(1).T.flatten()
        slots = torch.arange(count * len(x), device=x.device)
        rows = slots % len(x)
        experts = slots // len(x)
        counts = [len(x)] * count
    else:
        experts, slots = chosen.flatten().sort(stable=True)
        rows = slots // chosen.shape[1]
        weights = weights.flatten()[slots]
        counts = experts.bincount(minlength=count).tolist()

    hidden = _project(module, up, x.index_select(0, rows), experts, counts)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    out = _project(module, down, hidden, experts, counts)
    if module.has_post_expert_norm:
        out = module._apply_post_expert_norm(out, experts)
    return torch.zeros_like(x).index_add(0, rows, (out * weights[:, None]).to(x.dtype))


ExpertsInterface.register(FOREST, _route)
