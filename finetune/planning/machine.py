"""The devices that a run is planned for, which need not be this machine's."""

from dataclasses import dataclass

from finetune.backends import detection
from finetune.backends.backend import GIB, Backend
from finetune.config.schema import Config


@dataclass(frozen=True)
class Machine:
    backend: Backend
    devices: int
    capacity: float  # of each

    @staticmethod
    def of(config: Config, devices: int, memory: float | None) -> "Machine":
        """`memory` is a device's, in GiB. Without it, the devices are like this machine's."""
        backend = detection.backend_to_plan_for(config.device, memory_is_given=bool(memory))
        capacity = memory * GIB if memory else detection.typical_capacity(backend, devices)
        return Machine(backend, devices, capacity)

    def __str__(self) -> str:
        return f"{self.devices} x {self.backend.name} of {self.capacity / GIB:.3g} GiB"
