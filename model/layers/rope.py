"""Rotary positions. Channel j pairs with channel j + head_dim / 2, as in Hugging Face's files."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_length: int = 0
    # Turns over the original length: slower channels are stretched fully, faster ones not at all.
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    truncate: bool = True
    amplitude: float = 1.0


def frequencies(rope: Rope, head_dim: int, device: torch.device | None = None) -> Tensor:
    pairs = torch.arange(head_dim // 2, device=device, dtype=torch.float32)
    plain = 1.0 / rope.theta ** (2 * pairs / head_dim)
    if rope.kind == "llama3":
        turns = plain * rope.original_length / (2 * math.pi)
        stretched = 1 - ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(
            0, 1
        )
    elif rope.kind == "yarn":
        first, last = (
            head_dim
            * math.log(rope.original_length / (turns * 2 * math.pi))
            / (2 * math.log(rope.theta))
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        stretched = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    else:
        return plain / rope.factor
    return plain / rope.factor * stretched + plain * (1 - stretched)


def rotation(rope: Rope, head_dim: int, positions: Tensor, dtype: torch.dtype) -> Rotation:
    angles = positions[:, None, None].float() * frequencies(rope, head_dim, positions.device)
    cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    cos, signed_sin = by
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)
