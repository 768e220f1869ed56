"""The adapters' settings and names. The config imports this, so it must not import torch."""

from dataclasses import dataclass

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class LoraArgs:
    rank: int
    scaling: float
    dropout: float = 0.0
    dora: bool = False
    targets: tuple[str, ...] | None = None  # as lora.targets names them; None is the default
    vision: bool = False  # every linear layer of the vision tower and its projector has one too


ADAPTER_PARTS = ("A", "B", "magnitude")
_ADAPTER = ".lora."
_ROWS = ".rows.weight"


def weight_name(module: str) -> str:
    return f"{module}.weight"


def module_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def adapter_name(module: str, part: str) -> str:
    return f"{module}{_ADAPTER}{part}"


def parse_adapter_name(name: str) -> tuple[str, str] | None:
    """Returns the module and the part, or None if this is not an adapter's parameter."""
    module, found, part = name.partition(_ADAPTER)
    return (module, part) if found else None


def embedding_of_rows(name: str) -> str | None:
    """Returns the name of the embedding or head weight whose trained rows these are, or None."""
    if not name.endswith(_ROWS):
        return None
    return weight_name(name.removesuffix(_ROWS))
