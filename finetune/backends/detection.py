"""From a device's name to its backend, or to a started runtime."""

import torch
import torch.distributed as dist

from finetune.backends import host, neuron
from finetune.backends.cpu import CPU, CpuRuntime
from finetune.backends.cuda import CUDA, CudaRuntime, require_usable_cards
from finetune.backends.runtime import Backend, Runtime
from finetune.backends.xla import XlaRuntime
from finetune.errors import UserError, brief
from model.kernels.attention import TiledAttention


class PlainRuntime(Runtime):
    def __init__(self, place: torch.device) -> None:
        self.backend = Backend(name=place.type, attention=TiledAttention)
        self.place = place
        super().__init__()

    def start(self, store: dist.Store | None) -> torch.device:
        return self.place


RUNTIMES: dict[str, type[Runtime]] = {
    "cpu": CpuRuntime,
    "cuda": CudaRuntime,
    "neuron": neuron.NeuronRuntime,
    "xla": XlaRuntime,
}


def detect(wanted: str) -> str:
    if wanted != "auto":
        return wanted
    if torch.cuda.is_available():
        return "cuda"
    return neuron.detect() or "cpu"


def start_runtime(wanted: str, store: dist.Store | None = None) -> Runtime:
    """For the config's `device`."""
    if wanted == "auto":
        require_usable_cards()
    return RUNTIMES[detect(wanted)](store)


def usable_device(name: str) -> torch.device:
    """For a `--device` flag, which takes any of PyTorch's names."""
    if name == "auto":
        require_usable_cards()
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(
            f"Device {brief(name)} can't be used ({brief(error, 100)}). Try cpu or cuda:0."
        ) from error
    return torch.device(name)


def exact_device(name: str) -> torch.device:
    """With the index that it has before a runtime changes the current device."""
    return torch.empty(0, device=usable_device(name)).device


def start_on_device(place: torch.device, store: dist.Store | None = None) -> Runtime:
    if place.type == "cpu":
        return CpuRuntime(store)
    if place.type == "cuda" and place.index is None:
        return CudaRuntime(store)
    if store is not None:
        raise UserError(f"Several ranks can't share device {place}. Use --device cuda or cpu.")
    if place.type == "cuda":
        return CudaRuntime(index=place.index)
    return PlainRuntime(place)


def backend_to_plan_for(wanted: str, memory_is_given: bool) -> Backend:
    backend = RUNTIMES[detect(wanted)].backend
    if wanted == "auto" and memory_is_given and backend is CPU:
        return CUDA  # someone who names a memory size asks about a GPU, even from a laptop
    return backend


def gpu_count() -> int:
    return torch.cuda.device_count()


def is_on_the_host(wanted: str) -> bool:
    return RUNTIMES[detect(wanted)].backend is CPU


def device_count(wanted: str) -> int | None:
    """None where it is not known, or where any number of ranks may share the device."""
    return gpu_count() if RUNTIMES[detect(wanted)].backend is CUDA else None


def typical_capacity(backend: Backend, ranks: int) -> int:
    """A rank's memory on this machine, without starting the device."""
    if backend is CPU:
        return host.total_memory() // ranks
    if backend is CUDA and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    raise UserError(
        f"The memory of device: {backend.name} is not known here. Give --memory in GiB."
    )
