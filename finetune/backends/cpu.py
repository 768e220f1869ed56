"""The CPU."""

import torch
import torch.distributed as dist

from finetune.backends import host
from finetune.backends.backend import GIB, Backend, FullSpeed, MemoryTraits
from finetune.backends.cpu_kernels import start_kernels
from finetune.backends.runtime import Runtime
from model.device import KernelTraits
from model.kernels.segments import SegmentAttention

CPU = Backend(
    name="cpu",
    attention=SegmentAttention,
    kernels=KernelTraits(masks_grouped_heads=True, chunk_logits=2**23, streams_head=True),
    memory=MemoryTraits(libraries=0.55 * GIB, heap_has_gaps=True, keeps_scores=False),
    full_speed=FullSpeed(tokens=640, multiply_adds=0, decode_share=0.03),
    auto_dtype=torch.float32,
)


class CpuRuntime(Runtime):
    backend = CPU

    def start(self, store: dist.Store | None) -> torch.device:
        host.keep_freed_memory()
        start_kernels()
        self.join(store)
        return torch.device("cpu")
