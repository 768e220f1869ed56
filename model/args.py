"""The adapters' settings. The config imports this, so it must not import torch."""

from dataclasses import dataclass

from model.native.projections import PROJECTIONS


@dataclass(frozen=True)
class LoraArgs:
    rank: int
    scaling: float
    dropout: float = 0.0
    dora: bool = False
    targets: tuple[str, ...] = PROJECTIONS
