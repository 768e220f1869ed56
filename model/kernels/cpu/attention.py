"""Calls attention.cpp."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from model.kernels.attention import add_sinks, sinks_gradient
from model.kernels.cpu import library

_NO_WINDOW = 2**30
_MOST_PARTS = 16  # each has a copy of the keys' gradients
_SIZES = "queries", "keys", "heads", "key_heads", "width", "window"
_TENSORS = "end", "positions", "q", "k", "v", "out", "log_sums"


class _Problem(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in _SIZES),
        *((name, ctypes.c_void_p) for name in _TENSORS),
        ("scale", ctypes.c_double),
        ("softcap", ctypes.c_double),
    ]


def _problem(tensors: list[Tensor], window: int | None, scale: float, softcap: float | None) -> Any:
    end, _, q, k, v, *_ = tensors
    assert k.shape == v.shape == (len(end), k.shape[1], q.shape[2])
    sizes = (
        len(q),
        len(k),
        q.shape[1],
        k.shape[1],
        q.shape[2],
        min(window or _NO_WINDOW, _NO_WINDOW),
    )
    pointers = [tensor.data_ptr() for tensor in tensors]
    return ctypes.pointer(_Problem(*sizes, *pointers, scale, softcap or 0))


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [tensor.float().contiguous() for tensor in tensors]


class NativeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        end: Tensor,
        positions: Tensor,
        settings: tuple[int | None, float, float | None],  # the window, the scale, the soft cap
    ) -> Tensor:
        ctx.forest = [end.contiguous(), positions.contiguous()]
        ctx.settings = settings
        out = torch.empty(q.shape)
        log_sums = torch.empty(q.shape[:2])
        tensors = [*ctx.forest, *_wide(q, k, v), out, log_sums]
        library.call("attention_forward", _problem(tensors, *settings))
        if sinks is not None:
            log_sums = add_sinks(out, log_sums, sinks)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, log_sums, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, sinks = ctx.saved_tensors
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, k.shape[1]), _MOST_PARTS)
        grad_q = torch.empty(q.shape)
        grad_k, grad_v = torch.zeros(2, parts, *k.shape)
        tensors = [*ctx.forest, *_wide(q, k, v, out, log_sums)]
        problem = _problem(tensors, *ctx.settings)
        library.call("attention_backward", problem, parts, *_wide(grad), grad_q, grad_k, grad_v)
        grad_sinks = sinks_gradient(grad, out, log_sums, sinks)
        grads = grad_q.to(q.dtype), grad_k.sum(0).to(k.dtype), grad_v.sum(0).to(v.dtype)
        return *grads, grad_sinks, None, None, None
