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
    """The module and the part, if this is an adapter's parameter."""
    module, found, part = name.partition(_ADAPTER)
    if not found:
        return None
    return module, part


def table_of_rows(name: str) -> str | None:
    """The name of the table's weight, if these are trained rows of one."""
    if not name.endswith(_ROWS):
        return None
    return weight_name(name.removesuffix(_ROWS))
