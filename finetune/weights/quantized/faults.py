"""Tensors that don't fit their scheme, and those that must never be taken for weights."""

import re

import torch

from finetune.errors import brief
from finetune.weights.tensors import Lazy, Tensors

# Models keep integer buffers too, so integers are codes only under these names.
_CODES = re.compile(r"(weight|weight_packed|_proj|_blocks|_scales|\.W_q|\.codes|\._?q?data)$")
_SCALES = re.compile(
    r"(_scale_inv|\.weight_scale|\.qscale_weight|\.weight_g_idx|\.SCB"
    r"|\.weight\.(nested_)?(absmax|quant_map)|\.quant_state\.bitsandbytes__\w+)$"
)


class Fault(Exception):
    """Its text is a clause that names the tensor."""


def described(lazy: Lazy) -> str:
    return f"{str(lazy.dtype).removeprefix('torch.')} {list(lazy.shape)}"


def take(tensors: Tensors, name: str) -> Lazy:
    if name not in tensors:
        raise Fault(f"{brief(name)} is missing")
    return tensors.pop(name)


def check_nothing_left(tensors: Tensors) -> None:
    for name, lazy in tensors.items():
        if _holds_codes(name, lazy.dtype):
            raise Fault(f"{brief(name)} holds codes ({described(lazy)}) that nothing decodes")
    for name in tensors:
        if _SCALES.search(name):
            raise Fault(f"{brief(name)} belongs to no weight that was decoded")


def _holds_codes(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype == torch.int8 or bool(_CODES.search(name))
