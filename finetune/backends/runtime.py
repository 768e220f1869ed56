"""The backend seam: what a kind of device is like, as data, and a started device with its ranks."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.backends import host
from model.device import Device, KernelTraits
from model.kernels.attention import ForestAttention
from model.layers import quantize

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


T = TypeVar("T")

# Long enough for rank 0 to download, tokenize or save while the others wait. A failure doesn't
# wait for it.
TIMEOUT = timedelta(hours=6)


class Runtime(ABC):
    backend: Backend
    collectives = "gloo"
    timeout = TIMEOUT
    traces_only = False  # the device records graphs, and every value that it gives is a dummy

    def __init__(self, store: dist.Store | None = None) -> None:
        """`store` is where the ranks meet. Without one, this process works alone."""
        self.rank = 0
        self.world = 1
        self.local_rank = 0
        self.local_world = 1
        if store is not None:
            self.rank = int(os.environ["RANK"])
            self.world = int(os.environ["WORLD_SIZE"])
            self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
            self.local_world = int(os.environ.get("LOCAL_WORLD_SIZE", self.world))
        self.host_group: dist.ProcessGroup | None = None
        # A pool of compile workers would die of the signal that asks for a last checkpoint.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        self.device = Device(self.start(store), self.backend.kernels)
        quantize.prepare_device(self.device.place)

    @abstractmethod
    def start(self, store: dist.Store | None) -> torch.device:
        """Prepares the device, and calls `join` when the device's library wants it called."""

    def join(self, store: dist.Store | None) -> None:
        if store is None:
            return
        dist.init_process_group(
            self.collectives,
            store=store,
            rank=self.rank,
            world_size=self.world,
            timeout=self.timeout,
        )
        # Objects and flags travel on the host, so that they never make a device wait.
        self.host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)

    def close(self) -> None:
        if self.host_group is not None:
            dist.destroy_process_group()

    # Between ranks

    def from_rank0(self, produce: Callable[[], T]) -> T:
        """Runs `produce` on rank 0 alone, and gives every rank its result."""
        box: list[Any] = [None]
        if self.rank == 0:
            box[0] = produce()
        if self.world > 1:
            dist.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def from_all_ranks(self, own: T) -> list[T]:
        """Gives every rank each one's."""
        gathered = [own] * self.world
        if self.world > 1:
            dist.all_gather_object(gathered, own, self.host_group)
        return gathered

    def max_over_ranks(self, value: int) -> int:
        shared = torch.tensor(int(value))
        if self.world > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX, self.host_group)
        return int(shared)

    def barrier(self) -> None:
        self.max_over_ranks(0)

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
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
        place, group = self.fastest_route()
        if tensor is None:
            tensor = torch.empty(shape, dtype=dtype, device=place)
        else:
            tensor = tensor.to(place).contiguous()
        dist.broadcast(tensor, 0, group)
        return tensor

    def fastest_route(self) -> tuple[torch.device, dist.ProcessGroup | None]:
        return torch.device("cpu"), self.host_group

    # On the device

    def dtype(self, wanted: str) -> torch.dtype:
        return self.backend.dtype(wanted)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def checkpointed(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`forward` with activation checkpointing."""
        return partial(checkpoint, forward, use_reentrant=False)

    def end_graph(self) -> None:  # noqa: B027
        """Where a lazy device runs what it has traced."""

    def free_cache(self) -> None:  # noqa: B027
        """Gives back the memory that the device's allocator keeps for later."""

    def memory(self) -> tuple[int, int]:
        """Bytes in use now, and at most so far."""
        return host.process_memory()

    def capacity(self) -> int:
        return host.total_memory() // self.local_world

    def peak_flops(self) -> float | None:
        return None
