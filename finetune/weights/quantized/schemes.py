"""Which scheme a config names, and its checkpoint as the unquantised model's."""

from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.weights.tensors import Tensors


def is_quantized(config: dict[str, Any]) -> bool:
    return bool(config.get("quantization_config"))


def refuse_other_schemes(config: dict[str, Any], path: Path) -> None:
    """From the config alone, so that `plan` needs no weights."""
    if is_quantized(config):
        raise UserError(f"{path}: the checkpoint is quantised. Use the 16-bit model.")


def unquantized_config(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "quantization_config"}


def dequantized(found: Tensors, config: dict[str, Any], name: str) -> Tensors:
    """Under the names and shapes that the unquantised model's files have."""
    return found
