"""NVIDIA GPUs."""

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from weakref import WeakSet

import torch
import torch.distributed as dist

from finetune.backends import gpus
from finetune.backends.runtime import Backend, Runtime, T
from finetune.errors import UserError, brief
from model.device import KernelTraits
from model.kernels import decoding_gpu
from model.kernels.cached_step import FusedKernels
from model.kernels.cuda_attention import EfficientAttention, FlexAttention
from model.kernels.grouped_matmul import use_gpu_kernels

DEVICE_FILES = Path("/dev")
_OR_THE_CPU = "To run on the CPU, set the device to cpu."
_AMPERE = (8, 0)
_ADA = (8, 9)
_PYTORCH_GROUPS = (9, 10)  # the major capabilities that CUTLASS's grouped matmul is built for

CUDA = Backend(
    name="cuda",
    attention=FlexAttention,
    kernels=KernelTraits(pins_uploads=True, chunk_logits=2**26),
    compiles=True,
    captures_graphs=True,
    steps_per_read=8,
    has_tuned_scans=True,
    offloads=True,
)


def require_usable_gpus() -> None:
    """Refuses a machine with an NVIDIA GPU that torch can't use. One without a GPU passes."""
    # The driver makes a file for each GPU. A container has only those that it was given.
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    if torch.version.cuda is None:
        cause = "is built without CUDA. Install a CUDA build from pytorch.org"
    else:
        reason = brief(caught[0].message, 200) if caught else "it finds no device"
        cause = (
            f"can't use it ({reason}). It is built for CUDA {torch.version.cuda}: update the "
            "driver, or install a build for the CUDA version that nvidia-smi shows"
        )
    raise UserError(
        f"This machine has an NVIDIA GPU, and torch {torch.__version__} {cause}. {_OR_THE_CPU}"
    )


def require_kernels(index: int) -> None:
    """Refuses a GPU that is too old or too new for this torch build, which still lists it."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} can't run on {torch.cuda.get_device_name(index)} "
            f"({brief(error, 100)}). Check that the GPU is free, and that this build has it: "
            f"it has {' '.join(torch.cuda.get_arch_list())}. {_OR_THE_CPU}"
        ) from error


def backend_for_gpu(capability: tuple[int, int], shared_memory: int | None) -> Backend:
    """Returns the backend for a GPU that allows a thread block `shared_memory` bytes."""
    # Our FP8 codes are e4m3fn, and an MI300 multiplies only e4m3fnuz.
    multiplies_fp8 = capability >= _ADA and not torch.version.hip
    kernels = replace(CUDA.kernels, multiplies_fp8=multiplies_fp8, shared_memory=shared_memory)
    if capability[0] in _PYTORCH_GROUPS and not torch.version.hip:
        kernels = replace(kernels, pytorch_groups=True)
    if capability >= _AMPERE:
        return replace(CUDA, kernels=replace(kernels, fuses_gate=True))
    return replace(CUDA, kernels=kernels, attention=EfficientAttention, auto_dtype=torch.float16)


def _use_expandable_segments() -> None:
    """Keeps micro-batches of many lengths from fragmenting memory. The user's settings win."""
    if torch.version.hip or {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        return
    # It is too late for the variables, and the call's newer name is not in torch 2.9.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")


@contextmanager
def _refusing_waits() -> Iterator[None]:
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


class CudaRuntime(Runtime):
    backend = CUDA
    collectives = "nccl"
    # A hung collective costs GPU hours, and the long waits are all on the host.
    timeout = timedelta(minutes=30)

    def __init__(self, store: dist.Store | None = None, index: int | None = None) -> None:
        """Starts the GPU of this `index`, or else that of the local rank."""
        self.index = index
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        super().__init__(store)
        use_gpu_kernels(self.device)

    def start(self, store: dist.Store | None) -> torch.device:
        require_usable_gpus()
        count = torch.cuda.device_count()
        if self.local_world > count:
            raise UserError(
                f"device: cuda needs a GPU for each of {self.local_world} ranks, and PyTorch sees "
                f"{count}. Lower --nproc-per-node, or set device: cpu."
            )
        index = self.local_rank if self.index is None else self.index
        _use_expandable_segments()
        # cuDNN's attention plans again for each key length, and has given wrong results.
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.cuda.set_device(index)
        gpu = torch.cuda.get_device_properties(index)
        # ROCm has no larger amount to opt in to.
        shared_memory = getattr(gpu, "shared_memory_per_block_optin", gpu.shared_memory_per_block)
        self.backend = backend_for_gpu((gpu.major, gpu.minor), shared_memory)
        require_kernels(index)
        self.join(store)
        self._capacity = min(self.from_all_ranks(self._available(index)))
        return torch.device("cuda", index)

    def _available(self, index: int) -> int:
        """Returns the GPU's memory, less what other programs hold."""
        gc.collect()  # an earlier run in this process may have left its engine
        self.free_cache()
        free, total = torch.cuda.mem_get_info(index)
        # A plan counts this process's own CUDA context among its libraries.
        return min(total, free + int(self.backend.memory.libraries))

    def broadcast_route(self) -> tuple[torch.device, dist.ProcessGroup | None]:
        return self.device.torch_device, None

    def decode_kernels(self, dtype: torch.dtype) -> FusedKernels:
        return decoding_gpu.gpu_kernels(self.device.traits)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def capture(self, run: Callable[[], T], is_warm: bool = False) -> Callable[[], T]:
        if not is_warm:
            run()  # compiles, tunes and checks its kernels, which may wait for the device
            # A failed capture can leave CUDA unusable, so a wait must raise before one begins.
            with _refusing_waits():
                run()
        # Graphs never run at once, so they share their temporaries. Holding the others keeps the
        # garbage collector from destroying one, and perhaps their pool, during the capture.
        others = list(self._graphs)
        graph = torch.cuda.CUDAGraph()
        # Destroying a graph frees its stream's cuBLAS workspace, even if other graphs use it. So
        # each capture makes its own, among its temporaries.
        torch._C._cuda_clearCublasWorkspaces()
        self.free_cache()  # the allocator can't do so during a capture
        stream = self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        # `torch.cuda.graph` would free pinned memory too, and stay on this stream after a failure.
        with torch.cuda.stream(stream):
            # NCCL's watchdog calls CUDA from another thread meanwhile.
            graph.capture_begin(others[0].pool() if others else None, "thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.current_stream().wait_stream(stream)
        self._graphs.add(graph)

        def replay() -> T:
            graph.replay()
            return result

        return replay

    def free_cache(self) -> None:
        torch.cuda.empty_cache()

    def memory(self) -> tuple[int, int]:
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()

    def capacity(self) -> int:
        return self._capacity

    def peak_flops(self) -> float | None:
        gpu = gpus.recognised(torch.cuda.get_device_name(self.device.torch_device))
        return gpu.peak_16_bit * 1e12 if gpu else None
