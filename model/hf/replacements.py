"""Our norms, gates and RoPE in place of transformers' own. They launch less, and save less.

transformers has a copy of each for every model. One is taken for a copy only if it has the very
same code as the original, and the start-up proof then checks the result.
"""

import inspect
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from model.hf.layers import add_base_class, set_class
from model.hf.stock import has_same_code, plain_form
from model.kernels.compiling import unaliased
from model.layers.fused import FusedLinear
from model.layers.gate import Activation, gated
from model.layers.norm import rms_norm

_ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: "silu",
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
}


class _Norm:
    def forward(self: Any, x: Tensor) -> Tensor:
        out = rms_norm(x, self.weight.float(), self.variance_epsilon)
        return out.to(torch.promote_types(x.dtype, self.weight.dtype))


class _NormInInputsDtype:
    def forward(self: Any, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.float(), self.variance_epsilon)


class _NormPlusOne:
    def forward(self: Any, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.float() + 1, self.eps)


class _GatedNorm:
    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        normed = rms_norm(hidden_states, self.weight.float(), self.variance_epsilon)
        return gated(gate.to(normed.dtype), normed, "silu")


class FeedForward:
    gate_activation: Activation
    gate_up: FusedLinear | None  # or else it has these two:
    gate_proj: nn.Module
    up_proj: nn.Module

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.gate_up is None:
            hidden = gated(self.gate_proj(x), self.up_proj(x), self.gate_activation)
        else:
            rows = self.gate_up.gated(x.reshape(-1, x.shape[-1]), self.gate_activation)
            hidden = rows.view(*x.shape[:-1], -1)
        return self.down_proj(hidden)


def _turned(x: Tensor, cos: Tensor, sines: tuple[Tensor, ...], direction: int) -> Tensor:
    """Returns x cos, with each half of `x` times a sine added to the other, or taken from it."""
    half = x.shape[-1] // 2
    out = x * cos
    out[..., :half].addcmul_(x[..., half:], sines[0], value=-direction)
    out[..., half:].addcmul_(x[..., :half], sines[1], value=direction)
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return unaliased(_turned(x, cos, sin.chunk(2, -1), 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin.chunk(2, -1)[::-1], -1), None, None


def _apply_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    cos = cos.unsqueeze(unsqueeze_dim)
    sin = sin.unsqueeze(unsqueeze_dim)
    if torch.compiler.is_compiling() or cos.requires_grad:
        return q * cos + llama.rotate_half(q) * sin, k * cos + llama.rotate_half(k) * sin
    return _Rotation.apply(q, cos, sin), _Rotation.apply(k, cos, sin)


@cache
def _is_copy(kind: type, original: type) -> bool:
    return all(
        has_same_code(getattr(kind, method, None), getattr(original, method, None))
        for method in ("forward", "_norm")
    )


def _has_llamas_rope(names: dict[str, Any]) -> bool:
    return all(
        has_same_code(plain_form(names.get(name)), plain_form(getattr(llama, name)))
        for name in ("apply_rotary_pos_emb", "rotate_half")
    )


@cache
def _with_plain_forward(stock: Any) -> type:
    """Returns the class with our RoPE, and without the wrapper that the `kernels` package adds.

    We load no hub kernel, and that wrapper sets a global, which a recomputed graph may not do.
    """
    forward = stock.forward
    if "_kernel_funcs" in getattr(getattr(forward, "__code__", None), "co_names", ()):
        forward = forward.__wrapped__
    inner = inspect.unwrap(forward)
    uses_rope = "apply_rotary_pos_emb" in getattr(getattr(inner, "__code__", None), "co_names", ())
    if uses_rope and _has_llamas_rope(inner.__globals__):
        # A copy of the function sees a copy of its module, so the stock model stays as it is.
        names = inner.__globals__ | {"apply_rotary_pos_emb": _apply_rope}
        del names["__name__"]  # or the compiler would look names up in the module itself
        forward = FunctionType(inner.__code__, names, None, inner.__defaults__, inner.__closure__)
        forward.__kwdefaults__ = inner.__kwdefaults__
    if forward is stock.forward:
        return stock
    return type(stock.__name__, (stock,), {"forward": forward})


def use_our_kernels(model: nn.Module) -> None:
    for module in model.modules():
        stock: type = type(module)
        if _is_copy(stock, llama.LlamaRMSNorm):
            add_base_class(module, _Norm)
        elif _is_copy(stock, GptOssRMSNorm):
            add_base_class(module, _NormInInputsDtype)
        elif _is_copy(stock, GemmaRMSNorm):
            add_base_class(module, _NormPlusOne)
        elif _is_copy(stock, Qwen3NextRMSNormGated) and module.activation == "silu":
            add_base_class(module, _GatedNorm)
        elif _is_copy(stock, llama.LlamaMLP) and type(module.act_fn) in _ACTIVATIONS:
            add_base_class(module, FeedForward)
            vars(module)["gate_activation"] = _ACTIVATIONS[type(module.act_fn)]
            module.register_module("gate_up", None)
        else:
            set_class(module, _with_plain_forward(stock))
