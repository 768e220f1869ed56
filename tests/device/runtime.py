"""A runtime that makes a named GPU's choices on the second device."""

from contextlib import contextmanager
from functools import wraps
from inspect import signature
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from finetune.backends import detection
from finetune.backends.cuda import CudaRuntime, backend_for_gpu
from tests.device import graphs, kernels
from tests.device.backend import second_device
from tests.device.counts import counter
from tests.emulated.gpus import GPUS

COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter_tensor",
    "scatter",
    "send",
)


class SecondRuntime(CudaRuntime):
    collectives = "gloo"
    _host_group = None  # a rank's commands share their process groups, since DTensor caches them

    def __init__(self, gpu="A100", store=None):
        kernels.install()
        self.gpu = kernels.current.gpu = GPUS[gpu]
        super().__init__(store)

    def start(self, store):
        self.backend = backend_for_gpu(self.gpu.capability, self.gpu.shared_memory_per_block_optin)
        if store is not None and not dist.is_initialized():
            self.join(store)
            SecondRuntime._host_group = self.host_group
            world = dist.group.WORLD
            gloo = world._get_backend(torch.device("cpu"))
            world._register_backend(second_device(), dist.ProcessGroup.BackendType.GLOO, gloo)
            for name in COLLECTIVES:
                setattr(dist, name, _refusing_host_tensors(getattr(dist, name), self.host_group))
        if store is not None:
            self.host_group = SecondRuntime._host_group
        return second_device()

    def close(self):
        pass

    def capture(self, run, is_warm=False):
        return graphs.capture(run, is_warm)

    def free_cache(self):
        pass

    def memory(self):
        return counter("live_bytes").value, counter("peak_bytes").value

    def capacity(self):
        return self.gpu.total_memory

    def peak_flops(self):
        return None


def _refusing_host_tensors(collective, host_group):
    """Every group but the host's would be NCCL's. backend.cpp has NCCL's other rules."""

    @wraps(collective)
    def strict(*args, **kwargs):
        given = signature(collective).bind(*args, **kwargs).arguments
        has_host_tensor = any(torch.is_tensor(x) and x.is_cpu for x in given.values())
        if has_host_tensor and given.get("group") is not host_group:
            raise RuntimeError("No backend type associated with device type cpu")
        return collective(*args, **kwargs)

    return strict


@contextmanager
def machine_with(gpu, count=1):
    """Has every command find `count` of this GPU, and start the second device in its place."""

    class Runtime(SecondRuntime):
        def __init__(self, store=None):
            super().__init__(gpu, store)

    def usable_device(name):
        return torch.device("cpu") if name == "cpu" else second_device()

    def start_on_device(place, store=None):
        return detection.start_runtime("cpu" if place.type == "cpu" else "cuda", store)

    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: count,
        get_device_name=lambda index=0: gpu,
        get_device_properties=lambda index=0: GPUS[gpu],
    )
    with (
        mock.patch.dict(detection.RUNTIMES, cuda=Runtime),
        mock.patch.multiple(
            detection,
            torch=SimpleNamespace(**vars(torch) | {"cuda": cuda}),
            usable_device=usable_device,
            start_on_device=start_on_device,
        ),
    ):
        yield
