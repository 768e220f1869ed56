"""The backend seam: a `Backend` describes a kind of device, and a `Runtime` is a started one."""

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
from model.kernels.cached_step import FusedKernels
from model.layers import quantize

GIB = 2**30
# Long enough for rank 0 to download, tokenize or save while the others wait. A failure doesn't
# wait for it.
TIMEOUT = timedelta(hours=6)
_COMPILE_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"
COMPILE_THREADS_ARE_SET = _COMPILE_THREADS in os.environ  # by the user

T = TypeVar("T")


@dataclass(frozen=True)
class MemoryTraits:
    libraries: float = 1.0 * GIB  # bytes that an idle process holds
    heap_has_gaps: bool = False  # freed buffers leave holes that still count
    keeps_scores: bool = True  # dense attention keeps every head's scores, beside the mask


@dataclass(frozen=True)
class FullSpeed:
    """The tokens, and the work in each block, that a micro-batch needs to run at full speed."""

    tokens: int = 2048
    multiply_adds: float = 4e11
    # A step of decoding, however few its rows, takes about this share of such a micro-batch.
    decode_share: float = 0.2
    rows: int = 256  # that decode at once. More gain little.
    # Layouts are compared at these rough speeds: FLOP/s, and bytes/s from a rank on the same node.
    flops: float = 4e14
    link: float = 2e11


@dataclass(frozen=True)
class RolloutBudget:
    """How much a run that samples its own answers does on a device, unless its config says."""

    step_tokens: int = 2**18  # if every answer of a step is as long as it may be
    steps: int = 100


@dataclass(frozen=True)
class Backend:
    name: str
    attention: type[ForestAttention]
    kernels: KernelTraits = KernelTraits()
    memory: MemoryTraits = MemoryTraits()
    full_speed: FullSpeed = FullSpeed()
    rollouts: RolloutBudget = RolloutBudget()
    auto_dtype: torch.dtype = torch.bfloat16  # for `dtype: auto`, unless the device itself objects

    static_shapes: bool = False  # it compiles every step as a graph, by itself
    compiles: bool = False  # its attention is made by torch.compile, and blocks gain from that too
    captures_graphs: bool = False  # see `Runtime.capture`
    steps_per_read: int = 1  # of generation, before the host waits for their tokens
    fused_optimizer: bool = True
    has_tuned_scans: bool = False  # packages have kernels for recurrent layers on it

    # These say what it can run. A config that asks for anything else is refused at start-up.
    axes: tuple[str, ...] = ("tensor", "pipeline", "context", "expert")
    quantizes: bool = True
    has_float16: bool = True
    offloads: bool = False  # it has memory of its own, and copies to the host while it computes
    # Without FSDP and DTensor, parallel/xla.py shards the frozen weights, and only those.
    has_fsdp: bool = True

    @property
    def lacks_bfloat16(self) -> bool:
        """Says whether it can only store and cast bfloat16, and compiles nothing that reads it."""
        return self.auto_dtype == torch.float16

    def dtype(self, wanted: str) -> torch.dtype:
        """Returns the device's choice. See finetune/weights/precision.py for the model's part."""
        return self.auto_dtype if wanted == "auto" else getattr(torch, wanted)


class Runtime(ABC):
    backend: Backend
    collectives = "gloo"
    timeout = TIMEOUT
    traces_only = False  # the device records graphs, and every value that it gives is a dummy

    def __init__(self, store: dist.Store | None = None) -> None:
        """Starts the device. `store` is the ranks' rendezvous, or None for a single process."""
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
        # Only start-up has compile workers: see finetune/engine/compiling.py.
        os.environ.setdefault(_COMPILE_THREADS, "1")
        self.device = Device(self.start(store), self.backend.kernels)
        quantize.prepare_device(self.device.torch_device)

    @abstractmethod
    def start(self, store: dist.Store | None) -> torch.device:
        """Prepares the device, and calls `join` when the device's library wants it called."""

    def join(self, store: dist.Store | None) -> None:
        """Initialises the process groups, if there are several ranks. A collective."""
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

    def from_rank0(self, produce: Callable[[], T]) -> T:
        """Runs `produce` on rank 0 alone, and returns its result on every rank. A collective."""
        box: list[Any] = [None]
        if self.rank == 0:
            box[0] = produce()
        if self.world > 1:
            dist.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def from_all_ranks(self, local: T) -> list[T]:
        """Returns every rank's object, in rank order. A collective."""
        gathered = [local] * self.world
        if self.world > 1:
            dist.all_gather_object(gathered, local, self.host_group)
        return gathered

    def max_over_ranks(self, value: int) -> int:
        """Returns the largest of the ranks' values. A collective on the host."""
        shared = torch.tensor(int(value))
        if self.world > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX, self.host_group)
        return int(shared)

    def barrier(self) -> None:
        self.max_over_ranks(0)

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        """Sums a device tensor over all ranks, and returns the sum. A collective."""
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(
        self, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """Sends rank 0's host tensor to every rank, by `broadcast_route`. A collective."""
        if self.world == 1:
            assert tensor is not None
            return tensor
        place, group = self.broadcast_route()
        if tensor is None:
            tensor = torch.empty(shape, dtype=dtype, device=place)
        else:
            tensor = tensor.to(place).contiguous()
        dist.broadcast(tensor, 0, group)
        return tensor

    def broadcast_route(self) -> tuple[torch.device, dist.ProcessGroup | None]:
        return torch.device("cpu"), self.host_group

    def dtype(self, wanted: str) -> torch.dtype:
        return self.backend.dtype(wanted)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def checkpointed(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Returns `forward` with gradient (activation) checkpointing."""
        return partial(checkpoint, forward, use_reentrant=False)

    def widens_as_it_multiplies(self) -> bool:
        """Returns whether a float32 matmul reads bfloat16 weights without making a wide copy."""
        return False

    def decode_kernels(self, dtype: torch.dtype) -> FusedKernels | None:
        """Returns the device's fused kernels for generation in this dtype, if it has any."""
        return None

    def capture(self, run: Callable[[], T], is_warm: bool = False) -> Callable[[], T]:
        """Records the kernels that `run` launches, and returns a function that replays them.

        `run` is first called for real, unless the same kernels have been captured before, as
        `is_warm` says. A replay reads the same memory, and overwrites the result.
        """
        raise NotImplementedError("only a backend that captures graphs has this")

    def end_graph(self) -> None:  # noqa: B027
        """Makes a lazy device run what it has traced so far."""

    def free_cache(self) -> None:  # noqa: B027
        """Releases the memory that the device's allocator has cached."""

    def memory(self) -> tuple[int, int]:
        """Returns the bytes in use now, and their peak so far."""
        return host.process_memory()

    def capacity(self) -> int:
        """Returns the bytes that one rank may use."""
        return host.total_memory() // self.local_world

    def peak_flops(self) -> float | None:
        return None
