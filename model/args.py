"""The adapters' settings. The config imports this, so it must not import torch."""

from dataclasses import dataclass

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class LoraArgs:
    rank: int
    scaling: float
    dropout: float = 0.0
    dora: bool = False
    targets: tuple[str, ...] | None = None  # as lora.targets names them; None is the default
