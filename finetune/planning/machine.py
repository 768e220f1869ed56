"""The devices that `plan` and `init` are asked about."""

import math
from dataclasses import dataclass

from finetune.backends import detection, gpus
from finetune.backends.runtime import GIB, Backend
from finetune.config.schema import Config
from finetune.errors import UserError


@dataclass(frozen=True)
class Machine:
    """The devices that a plan is made for."""

    backend: Backend
    devices: int
    capacity: float  # the bytes of each
    gpu: gpus.Gpu | None = None  # if it is a known one

    @staticmethod
    def of(config: Config, devices: int, memory: float | None, gpu: str | None = None) -> "Machine":
        """Describes the named GPU, devices of `memory` GiB each, or else this machine's."""
        if memory is not None and not 0 < memory < math.inf:
            raise UserError(f"memory should be a device's GiB, above 0, not {memory}.")
        if gpu is not None:
            known = gpus.named(gpu)
            backend = detection.backend_of_named_gpu(config.device, known)
            return Machine(backend, devices, (memory or known.gib) * GIB, known)
        backend = detection.backend_to_plan_for(config.device, memory_is_given=bool(memory))
        if memory:
            return Machine(backend, devices, memory * GIB)
        capacity = detection.typical_capacity(backend, devices)
        return Machine(backend, devices, capacity, detection.local_gpu(backend))

    def __str__(self) -> str:
        return f"{self.devices} x {self.backend.name} of {self.capacity / GIB:.3g} GiB"
