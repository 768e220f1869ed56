"""Rotary positions. Channel j pairs with channel j + head_dim / 2, as in Hugging Face's files."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from model.kernels.cpu import operators
from model.kernels.cpu.operators import CpuRotation

Rotation = tuple[Tensor, Tensor]  # cosines, and sines with their signs


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_length: int = 0
    # Turns over the original length: slower channels are stretched fully, faster ones not at all.
    slow_turns: float = 1.0  # Llama 3's low_freq_factor, and YaRN's beta_slow
    fast_turns: float = 4.0  # Llama 3's high_freq_factor, and YaRN's beta_fast
    truncate: bool = True
    amplitude: float = 1.0  # YaRN's attention_factor


def _pair_that_turns(rope: Rope, head_dim: int, turns: float) -> float:
    """Returns the index of the pair of channels that turns this often over the original length."""
    positions_per_radian = rope.original_length / (turns * 2 * math.pi)
    return head_dim * math.log(positions_per_radian) / (2 * math.log(rope.theta))


def _yarn_ramp(rope: Rope, head_dim: int, pairs: Tensor) -> Tensor:
    first = _pair_that_turns(rope, head_dim, rope.fast_turns)
    last = _pair_that_turns(rope, head_dim, rope.slow_turns)
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    width = last - first or 1e-3
    return ((pairs - first) / width).clamp(0, 1)


def frequencies(rope: Rope, head_dim: int, device: torch.device | None = None) -> Tensor:
    pairs = torch.arange(head_dim // 2, device=device, dtype=torch.float32)
    plain = 1.0 / rope.theta ** (2 * pairs / head_dim)
    stretched = plain / rope.factor
    if rope.kind == "llama3":
        turns = plain * rope.original_length / (2 * math.pi)
        ramp = 1 - ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
    elif rope.kind == "yarn":
        ramp = _yarn_ramp(rope, head_dim, pairs)
    else:
        return stretched
    return stretched * ramp + plain * (1 - ramp)


def rotation(rope: Rope, head_dim: int, positions: Tensor, dtype: torch.dtype) -> Rotation:
    angles = positions[:, None, None].float() * frequencies(rope, head_dim, positions.device)
    cos = angles.cos() * rope.amplitude
    sin = angles.sin() * rope.amplitude
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Applies RoPE to (tokens, heads, head_dim)."""
    cos, signed_sin = by
    if operators.can_take(x, cos):
        return CpuRotation.apply(x, cos, signed_sin)
    partners = x.roll(x.shape[-1] // 2, -1)
    return torch.addcmul(x * cos, partners, signed_sin)
