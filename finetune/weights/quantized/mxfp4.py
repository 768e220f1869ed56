"""gpt-oss's experts: FP4 numbers in blocks of 32, each block with a power of two for its scale."""

from functools import partial

import torch
from torch import Tensor

from finetune.errors import brief
from finetune.weights.quantized.blocks import decode_into
from finetune.weights.quantized.faults import Fault, described, take
from finetune.weights.tensors import Lazy, Tensors

_BLOCK = 32


def dequantized(found: Tensors, dtype: torch.dtype) -> Tensors:
    tensors = dict(found)
    for blocks_name in found:
        if not blocks_name.endswith("_blocks"):
            continue
        name = blocks_name.removesuffix("_blocks")
        if name in tensors:
            raise Fault(f"{brief(name)} is there both quantised and not")
        blocks = tensors.pop(blocks_name)
        scales = take(tensors, f"{name}_scales")
        _check(name, blocks, scales)
        experts, outputs, groups = scales.shape
        shape = (experts, groups * _BLOCK, outputs)
        tensors[name] = Lazy(shape, dtype, partial(_load, blocks, scales, shape, dtype))
    return tensors


def _check(name: str, blocks: Lazy, scales: Lazy) -> None:
    are_bytes = blocks.dtype == torch.uint8 and scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    fit = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _BLOCK // 2)
    if not are_bytes or not fit or 0 in blocks.shape:
        raise Fault(
            f"the blocks of {brief(name)}, {described(blocks)}, "
            f"don't fit its scales, {described(scales)}"
        )


def _load(blocks: Lazy, scales: Lazy, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    out = torch.empty(shape, dtype=dtype)
    # The codes have a row for each output, and the unquantised model a row for each input.
    decode_into(out.transpose(1, 2), blocks.load().flatten(2), scales.load(), (1, _BLOCK))
    return out
