"""Leaner forms of modules that many models share. They keep less for backward, or compile whole.

A module is taken for a copy of Llama's only if its forward has the very same code.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from model.layers.gate import gated
from model.layers.norm import rms_norm


def _has_forward_of(module: nn.Module, original: Any) -> bool:
    def essence(kind: Any) -> tuple[Any, ...]:
        code = kind.forward.__code__
        return code.co_code, code.co_names, code.co_consts

    return hasattr(type(module).forward, "__code__") and essence(type(module)) == essence(original)


class _Norm:
    def forward(self: Any, x: Tensor) -> Tensor:
        out = rms_norm(x, self.weight.float(), self.variance_epsilon)
        return out.to(torch.promote_types(x.dtype, self.weight.dtype))


class _FeedForward:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), "silu"))


@cache
def _subclass(leaner: type, stock: type) -> type:
    """One for each, so that blocks share their compiled code."""
    return type(stock.__name__, (leaner, stock), {})


def _switches_hub_kernels(stock: Any) -> bool:
    """The `kernels` package wraps such a forward, where it is installed."""
    code = getattr(stock.forward, "__code__", None)
    return code is not None and "_kernel_funcs" in code.co_names


@cache
def _without_the_switch(stock: Any) -> type:
    """It sets a global, which a recomputed graph may not do. We load no kernel from the hub."""
    return type(stock.__name__, (stock,), {"forward": stock.forward.__wrapped__})


def make_leaner(model: nn.Module) -> None:
    silu = (nn.SiLU, type(ACT2FN["silu"]))
    for module in model.modules():
        stock: type = type(module)
        if _has_forward_of(module, LlamaRMSNorm):
            module.__class__ = _subclass(_Norm, stock)
        elif _has_forward_of(module, LlamaMLP) and type(module.act_fn) in silu:
            module.__class__ = _subclass(_FeedForward, stock)
        elif _switches_hub_kernels(stock):
            module.__class__ = _without_the_switch(stock)
