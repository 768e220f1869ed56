"""How a GPU is started, with torch.cuda's answers made up."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from finetune.backends import cuda
from finetune.backends.cpu import CpuRuntime
from finetune.backends.runtime import GIB
from finetune.parallel import mesh
from finetune.parallel.layout import Layout


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(major=9, minor=0, shared_memory_per_block=2**16, free=79.5)
    gpu.shared_memory_per_block_optin = 232448
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (gpu.free * GIB, 80 * GIB))
    monkeypatch.setattr(cuda, "require_usable_gpus", lambda: None)
    monkeypatch.setattr(cuda, "require_kernels", lambda index: None)
    monkeypatch.setattr("model.layers.quantize.prepare_device", lambda place: None)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    yield gpu
    torch.backends.cuda.enable_cudnn_sdp(True)
    torch._C._accelerator_setAllocatorSettings("")


def test_cudnn_attention_is_turned_off(gpu):
    kernels = cuda.CudaRuntime().backend.kernels
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert kernels.multiplies_fp8 and kernels.shared_memory == 232448


def test_rocm_starts_without_fp8_matmuls(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    del gpu.shared_memory_per_block_optin
    kernels = cuda.CudaRuntime().backend.kernels
    assert not kernels.multiplies_fp8 and kernels.shared_memory == 2**16


def test_segments_expand_unless_the_user_has_set_the_allocator(gpu, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    cuda.CudaRuntime()
    assert "expandable" not in torch._C._accelerator_getAllocatorSettings()
    monkeypatch.delenv("PYTORCH_ALLOC_CONF")
    cuda.CudaRuntime()
    assert torch._C._accelerator_getAllocatorSettings() == "expandable_segments:True"


def test_memory_that_another_program_holds_is_not_planned_for(gpu):
    assert cuda.CudaRuntime().capacity() == 80 * GIB
    gpu.free = 30
    assert cuda.CudaRuntime().capacity() == 31 * GIB


def test_sub_groups_get_the_runtimes_timeout():
    runtime = CpuRuntime()
    runtime.timeout = timedelta(minutes=47)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        groups = mesh._device_mesh(runtime, Layout(1)).get_all_groups()
        groups.append(mesh._context_group(Layout(1), runtime.timeout))
        timeouts = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}
    finally:
        dist.destroy_process_group()
    assert timeouts == {runtime.timeout}
