"""Calls decoding.cpp. Both kernels take float32, and are described in cached_step.py."""

import ctypes

import torch
from torch import Tensor

from model.kernels.cache import LEVELS
from model.kernels.cached_step import FusedKernels
from model.kernels.cpu.operators import NO_WINDOW, call


def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tiles: Tensor,
    pages: Tensor,
    positions: Tensor,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    assert q.dtype == keys.dtype == values.dtype == torch.float32 and keys.shape == values.shape
    tokens, heads, width = q.shape
    window = min(window or NO_WINDOW, NO_WINDOW)
    sizes = tokens, heads, keys.shape[1], width, window, LEVELS, len(tiles)
    by_level = q.new_empty(LEVELS, *q.shape), q.new_empty(LEVELS, tokens, heads)
    tensors = tiles, pages, positions, q.contiguous(), keys, values, *by_level
    fields = [*sizes, *(tensor.data_ptr() for tensor in tensors)]
    problem = (ctypes.c_int64 * len(fields))(*fields)
    sinks = None if sinks is None else sinks.float().contiguous()
    out = q.new_empty(q.shape)
    call("cached_attention", problem, float(scale), float(softcap or 0), sinks, out)
    return out


def _delta_step(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    normalizes: bool,
) -> Tensor:
    rows, heads, width = v.shape
    _, key_heads, key_width = k.shape
    assert states.dtype == torch.float32 and states.shape[1:] == (heads, key_width, width)
    sizes = rows, heads, key_heads, key_width, width, g.numel() // beta.numel(), normalizes
    inputs = [x.float().contiguous() for x in (q, k, v, g.float().exp(), beta)]
    out = states.new_empty(v.shape)
    call("delta_step", *sizes, states, sources, targets, *inputs, out)
    return out.to(v.dtype)


KERNELS = FusedKernels(_attend, _delta_step)
