"""The adapters' settings. The config imports this, so it must not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoraArgs:
    rank: int
    scaling: float
    dropout: float = 0.0
    dora: bool = False
    targets: tuple[str, ...] | None = None  # kinds of projection; None is all of them

    def adapts(self, kind: str) -> bool:
        return self.targets is None or kind in self.targets
