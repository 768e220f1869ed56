"""A quantised checkpoint, presented as the unquantised model's."""

from pathlib import Path
from typing import Any

import torch

from finetune.errors import UserError
from finetune.weights.quantized import bnb, declared, fp8, mxfp4
from finetune.weights.quantized.faults import Fault, check_nothing_left
from finetune.weights.quantized.original import advice
from finetune.weights.tensors import Tensors

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_KEYS = (*declared.KEYS, "expert_dtype", "_pre_quantization_dtype")


def is_quantized(config: dict[str, Any]) -> bool:
    return declared.statement(config) is not None


def refuse_other_schemes(config: dict[str, Any], path: Path) -> None:
    """From the config alone, so that `plan` needs no weights."""
    _scheme(config, path, path.parent)


def unquantized_config(config: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if key in _KEYS:
            continue
        kept[key] = unquantized_config(value) if declared.is_sub_config(key, value) else value
    return kept


def dequantized(found: Tensors, config: dict[str, Any], name: str) -> Tensors:
    """Under the names and shapes that the unquantised model's files have."""
    scheme = _scheme(config, name, Path(name))
    if scheme is None:
        refuse_quantized_tensors(found, name)
        return found
    dtype = _dtype(config)
    try:
        if isinstance(scheme, declared.Fp8):
            tensors = fp8.dequantized(found, scheme, dtype)
        elif isinstance(scheme, declared.Mxfp4):
            tensors = mxfp4.dequantized(found, dtype)
        else:
            tensors = bnb.dequantized(found, scheme, dtype)
        check_nothing_left(tensors)
    except Fault as fault:
        raise UserError(
            f"{name} is quantised as {scheme.title}, but {fault}. Check that every file is there, "
            "and from the same model, or use the unquantised model."
        ) from fault
    return tensors


def refuse_quantized_tensors(found: Tensors, name: str) -> None:
    """For files that no config calls quantised. Integer buffers, such as masks, pass."""
    try:
        check_nothing_left(found)
    except Fault as fault:
        raise UserError(
            f"{name} is quantised, and no config says how: {fault}. "
            "Put its own config beside it, or use the unquantised model."
        ) from fault


def _scheme(config: dict[str, Any], source: Path | str, folder: Path) -> declared.Scheme | None:
    try:
        return declared.scheme(config)
    except declared.OtherScheme as other:
        raise UserError(
            f"{source}: the checkpoint is quantised ({other}), and only FP8, FP4 experts and "
            f"bitsandbytes 4-bit can be read. {advice(config, folder)}"
        ) from other


def _dtype(config: dict[str, Any]) -> torch.dtype:
    for part in declared.parts(config):
        stated = str(part.get("dtype") or part.get("torch_dtype"))
        if stated in _DTYPES:
            return _DTYPES[stated]
    return torch.bfloat16  # gpt-oss and params.json state none
