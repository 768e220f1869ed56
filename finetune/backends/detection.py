"""Chooses the runtime for the config's `device`."""

import torch
import torch.distributed as dist

from finetune.backends import neuron
from finetune.backends.runtime import CudaRuntime, Runtime, host_memory
from finetune.errors import UserError

RUNTIMES: dict[str, type[Runtime]] = {
    "cpu": Runtime,
    "cuda": CudaRuntime,
    "neuron": neuron.NeuronRuntime,
    "xla": neuron.XlaRuntime,
}


def detect(wanted: str) -> str:
    if wanted != "auto":
        return wanted
    return "cuda" if torch.cuda.is_available() else neuron.detect() or "cpu"


def typical_capacity(device: str, ranks: int) -> int:
    """A rank's memory on this machine, without starting the device."""
    if device == "cpu":
        return host_memory() // ranks
    if device == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    raise UserError(f"The memory of device: {device} is not known here. Give --memory in GiB.")


def start_runtime(wanted: str, store: dist.Store | None = None) -> Runtime:
    return RUNTIMES[detect(wanted)](store)
