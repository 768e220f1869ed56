"""The GPUs, from NVIDIA's programming guide, and a runtime that makes a GPU's choices."""

from dataclasses import dataclass, replace

import torch

from finetune.backends.cuda import backend_for_gpu
from finetune.backends.runtime import GIB, Runtime
from model.kernels.decoding_gpu import gpu_kernels


@dataclass(frozen=True)
class Gpu:
    """With the names of torch.cuda.get_device_properties."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    max_threads_per_multi_processor: int
    total_memory: int
    shared_memory_per_block = 48 * 1024
    regs_per_multiprocessor = 2**16
    max_threads_per_block = 1024
    warp_size = 32
    L2_cache_size = 4 * 2**20

    @property
    def capability(self):
        return self.major, self.minor

    @property
    def gcnArchName(self):
        return self.name

    @property
    def shared_memory_per_multiprocessor(self):
        return self.shared_memory_per_block_optin + 1024


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("T4", 7, 5, 40, 64 * 1024, 1024, 15 * GIB),
        Gpu("A100", 8, 0, 108, 163 * 1024, 2048, 80 * GIB),
        Gpu("RTX 3090", 8, 6, 82, 99 * 1024, 1536, 24 * GIB),
        Gpu("RTX 4090", 8, 9, 128, 99 * 1024, 1536, 24 * GIB),
        Gpu("H100", 9, 0, 132, 227 * 1024, 2048, 80 * GIB),
        Gpu("B200", 10, 0, 148, 227 * 1024, 2048, 178 * GIB),
        Gpu("RTX 5090", 12, 0, 170, 99 * 1024, 1536, 32 * GIB),
    )
}


class EmulatedRuntime(Runtime):
    """Its tensors are on the host."""

    def __init__(self, gpu, store=None):
        self.gpu = GPUS[gpu]
        backend = backend_for_gpu(self.gpu.capability, self.gpu.shared_memory_per_block_optin)
        self.backend = replace(backend, kernels=replace(backend.kernels, pins_uploads=False))
        super().__init__(store)

    def start(self, store):
        self.join(store)
        return torch.device("cpu")

    def decode_kernels(self, dtype):
        return gpu_kernels(self.device.traits)

    def capture(self, run, is_warm=False):
        """Records nothing. tests/device has the rules of graphs."""
        return run

    def capacity(self):
        return self.gpu.total_memory
