"""Device, process group and dtype: the only place that asks which hardware this is."""

import ctypes
import os
import resource
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.errors import UserError
from model.kernels.attention import ForestAttention
from model.kernels.flex import FlexAttention
from model.kernels.segments import SegmentAttention
from model.layers import quantize

T = TypeVar("T")

# Long enough for rank 0 to download, tokenize or save while the others wait. Failures don't wait for it.
TIMEOUT = timedelta(hours=6)
# Dense 16-bit TFLOP/s from NVIDIA's data sheets, by the first name that matches.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "B200": 2250, "A100": 312,
    "L40S": 362, "RTX 4090": 165,
}  # fmt: skip


class Runtime:
    """The CPU, and the behaviour that other devices start from."""

    name = "cpu"
    backend = "gloo"
    timeout = TIMEOUT
    mask: type[ForestAttention] = SegmentAttention
    static_shapes = False
    compiles = False
    fused_optimizer = True
    results_are_real = True

    def __init__(self, store: dist.Store | None = None) -> None:
        self.rank = int(os.environ["RANK"]) if store else 0
        self.world = int(os.environ["WORLD_SIZE"]) if store else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if store else 0
        self.local_world = int(os.environ.get("LOCAL_WORLD_SIZE", self.world)) if store else 1
        self.host_group: dist.ProcessGroup | None = None
        # A pool of compile workers would die of the signal that asks for a last checkpoint.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        self.device = self.start(store)
        quantize.prepare_device(self.device)

    def start(self, store: dist.Store | None) -> torch.device:
        _keep_freed_memory()
        self.join(store)
        return torch.device("cpu")

    def join(self, store: dist.Store | None) -> None:
        if store is not None:
            dist.init_process_group(
                self.backend,
                store=store,
                rank=self.rank,
                world_size=self.world,
                timeout=self.timeout,
            )
            # Objects and flags travel on the host, so that they never make a device wait.
            self.host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)

    def dtype(self, wanted: str) -> torch.dtype:
        return self.fast_dtype() if wanted == "auto" else getattr(torch, wanted)

    def fast_dtype(self) -> torch.dtype:
        return torch.float32

    def from_rank0(self, produce: Callable[[], T]) -> T:
        """Runs `produce` on rank 0 alone, and gives every rank its result."""
        box: list[Any] = [produce() if self.rank == 0 else None]
        if self.world > 1:
            dist.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def barrier(self) -> None:
        self.max_over_ranks(0)

    def max_over_ranks(self, value: int) -> int:
        """The largest value over the ranks. Also a barrier."""
        shared = torch.tensor(int(value))
        if self.world > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX, self.host_group)
        return int(shared)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(
        self, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """Rank 0's host tensor, on every rank, wherever it travels fastest."""
        if self.world == 1:
            assert tensor is not None
            return tensor
        place = self.device if self.backend == "nccl" else torch.device("cpu")
        tensor = (
            torch.empty(shape, dtype=dtype, device=place)
            if tensor is None
            else tensor.to(place).contiguous()
        )
        dist.broadcast(tensor, 0, None if self.backend == "nccl" else self.host_group)
        return tensor

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def recomputed(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return partial(checkpoint, forward, use_reentrant=False)

    def end_graph(self) -> None:
        """Where a lazy device runs what it has traced."""

    def memory(self) -> tuple[int, int]:
        """Bytes in use now, and at most so far."""
        now = psutil.Process().memory_info().rss
        status = Path("/proc/self/status")
        if status.exists():  # unlike getrusage, this does not inherit the parent's peak
            return now, int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
        return now, max(now, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    def capacity(self) -> int:
        return host_memory() // self.local_world

    def peak_flops(self) -> float | None:
        return None

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()


class CudaRuntime(Runtime):
    name = "cuda"
    backend = "nccl"
    timeout = timedelta(
        minutes=30
    )  # a hung collective costs GPU hours, and the long waits are all on the host
    mask = FlexAttention
    compiles = True

    def start(self, store: dist.Store | None) -> torch.device:
        count = torch.cuda.device_count()
        if self.local_world > count:
            raise UserError(
                f"device: cuda needs a GPU for each of {self.local_world} ranks, and PyTorch sees {count}. "
                "Lower --nproc-per-node, or set device: cpu."
            )
        torch.cuda.set_device(self.local_rank)
        self.join(store)
        return torch.device("cuda", self.local_rank)

    def fast_dtype(self) -> torch.dtype:
        return (
            torch.bfloat16
            if torch.cuda.is_bf16_supported(including_emulation=False)
            else torch.float16
        )

    def memory(self) -> tuple[int, int]:
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()

    def capacity(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def peak_flops(self) -> float | None:
        card = torch.cuda.get_device_name(self.device) + " "
        known = (
            tflops
            for name, tflops in _PEAK_TFLOPS.items()
            if f"{name} " in card or f"{name}-" in card
        )
        return next((tflops * 1e12 for tflops in known if "Laptop" not in card), None)


def host_memory() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdigit() else sys.maxsize)


def _keep_freed_memory() -> None:
    """Stops glibc from returning a step's buffers to the kernel, only to fault them in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)
