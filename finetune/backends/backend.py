"""The backend seam: what a kind of device is like. It is data, so `plan` needs no device."""

from dataclasses import dataclass

import torch

from model.device import KernelTraits
from model.kernels.attention import ForestAttention

GIB = 2**30


@dataclass(frozen=True)
class MemoryTraits:
    libraries: float = 1.0 * GIB  # what an idle process holds
    heap_has_gaps: bool = False  # freed buffers leave holes that still count
    keeps_scores: bool = True  # dense attention keeps every head's scores, beside the mask


@dataclass(frozen=True)
class FullSpeed:
    """What a pass needs to run at full speed: enough rows, and enough work for each block."""

    tokens: int = 2048
    multiply_adds: float = 4e11
    # A step of decoding, however few its rows, takes about this share of such a training pass.
    decode_share: float = 0.2


@dataclass(frozen=True)
class Backend:
    name: str
    attention: type[ForestAttention]
    kernels: KernelTraits = KernelTraits()
    memory: MemoryTraits = MemoryTraits()
    full_speed: FullSpeed = FullSpeed()
    auto_dtype: torch.dtype = torch.bfloat16  # for `dtype: auto`, unless the device itself objects

    static_shapes: bool = False  # it compiles every step as a graph, by itself
    compiles: bool = False  # its attention is made by torch.compile, and blocks gain from that too
    fused_optimizer: bool = True
    has_tuned_scans: bool = False  # packages have kernels for recurrent layers on it

    # What it can run. A config that asks for anything else is refused at start-up.
    axes: tuple[str, ...] = ("tensor", "pipeline", "context")
    quantizes: bool = True
    has_float16: bool = True
    offloads: bool = False  # it has memory of its own, and copies to the host while it computes
    # Without FSDP and DTensor, parallel/xla.py shards the frozen weights, and only those.
    has_fsdp: bool = True

    def dtype(self, wanted: str) -> torch.dtype:
        if wanted == "auto":
            return self.auto_dtype
        return getattr(torch, wanted)
