"""Routed experts whose matrices transformers fuses into one parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from model.hf.findings import FOREST
from model.kernels.experts import route
from model.layers.stacked import StackedLinear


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
    stacks = _stacks(module)

    def show(*_: Any) -> None:
        # Python looks in __dict__ before nn.Module looks among its children.
        vars(module).update({name: stack.merged(dtype) for name, stack in stacks.items()})

    def hide(*_: Any) -> None:
        for name in stacks:
            vars(module).pop(name, None)

    module.register_forward_pre_hook(show)
    module.register_forward_hook(hide, always_call=True)


def _stacks(module: nn.Module) -> dict[str, StackedLinear]:
    return {name: own for name, own in module.named_children() if isinstance(own, StackedLinear)}


def is_grouped(module: Any) -> bool:
    """Whether a module of experts takes grouped products, and so has fixed shapes."""
    if not takes_our_routing(module) or module.static_shapes:
        return False
    return not any(stack.lora and stack.lora.args.dropout for stack in _stacks(module).values())


def _answers(
    module: Any, x: Tensor, experts: Tensor, product: Callable[[StackedLinear, Tensor], Tensor]
) -> Tensor:
    """Of each row of `x`, by its own one of `experts`."""

    def project(name: str, rows: Tensor) -> Tensor:
        out = product(getattr(module, name), rows)
        if not module.has_bias:
            return out
        return out + getattr(module, f"{name}_bias").index_select(0, experts)

    up, down = _stacks(module)
    hidden = project(up, x)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    out = project(down, hidden)
    if module.has_post_expert_norm:
        out = module._apply_post_expert_norm(out, experts)
    return out


def _route(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` are (tokens, experts for each)."""
    count = next(iter(_stacks(module).values())).experts
    if not is_grouped(module):
        return _route_plainly(module, x, chosen, weights, count)
    routing = route(chosen, count)
    out = _answers(
        module, routing.spread(x), routing.experts, lambda stack, rows: stack.grouped(rows, routing)
    )
    return routing.combine(out, weights).to(x.dtype)


def _route_plainly(module: Any, x: Tensor, chosen: Tensor, weights: Tensor, count: int) -> Tensor:
    if module.static_shapes:
        # Every expert takes every token: the one fixed-shape routing that drops none.
        every = torch.arange(count, device=x.device)
        weights = (weights[:, :, None] * (chosen[:, :, None] == every)).sum(1).T.flatten()
        slots = torch.arange(count * len(x), device=x.device)
        tokens = slots % len(x)
        experts = slots // len(x)
        counts = [len(x)] * count
    else:
        experts, slots = chosen.flatten().sort(stable=True)
        tokens = slots // chosen.shape[1]
        weights = weights.flatten()[slots]
        counts = experts.bincount(minlength=count).tolist()
    out = _answers(
        module,
        x.index_select(0, tokens),
        experts,
        lambda stack, rows: stack.by_expert(rows, counts),
    )
    return torch.zeros_like(x).index_add(0, tokens, (out * weights[:, None]).to(x.dtype))


ExpertsInterface.register(FOREST, _route)
