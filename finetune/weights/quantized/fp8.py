"""FP8 weights with a scale by tensor, row or block, and the FP4 experts found among them."""

import math
import re
from functools import partial

import torch
from torch import Tensor

from finetune.errors import brief
from finetune.weights.quantized.blocks import decode_into
from finetune.weights.quantized.declared import MICROSCALED, Block, Fp8
from finetune.weights.quantized.faults import Fault, described
from finetune.weights.tensors import Lazy, Tensors

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
# What serves to quantise activations or the KV cache, and zero points, which are zero in FP8.
_UNUSED = re.compile(
    r"([._]activation_scale|\.qscale_act|\.input_scale_ub"
    r"|\.(input|output|q|k|v|kv|prob)_scale|\.(weight|input|output|q|k|v)_zero_point)$"
)


def dequantized(found: Tensors, scheme: Fp8, dtype: torch.dtype) -> Tensors:
    tensors = {name: lazy for name, lazy in found.items() if not _UNUSED.search(name)}
    for name, codes in list(tensors.items()):
        is_fp4 = scheme.fp4_experts and codes.dtype == torch.int8
        if codes.dtype not in _FP8 and not is_fp4:
            continue
        if len(codes.shape) not in (2, 3) or 0 in codes.shape:
            raise Fault(f"{brief(name)} is {described(codes)}, which is not a matrix")
        scales = _take_scales(tensors, name)
        shape = codes.shape
        if is_fp4:
            shape = (*shape[:-1], 2 * shape[-1])
            block = _fitting_block(name, shape, scales, (MICROSCALED,))
        else:
            block = _fp8_block(name, shape, scales, scheme)
        tensors[name] = Lazy(shape, dtype, partial(_load, codes, scales, shape, block, dtype))
    return tensors


def _take_scales(tensors: Tensors, name: str) -> Lazy:
    """Under every name, `scale_inv` too, they are what the codes are multiplied by."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        module = name.removesuffix(".weight")
        names += [f"{module}.scale", f"{module}.qscale_weight"]  # DeepSeek's and Mistral's
    present = [candidate for candidate in names if candidate in tensors]
    if not present:
        raise Fault(f"the scale of {brief(name)} is missing")
    if len(present) > 1:
        raise Fault(f"{brief(name)} has more than one scale")
    scales = tensors.pop(present[0])
    is_number = scales.dtype.is_floating_point and scales.dtype not in _FP8
    if not is_number and scales.dtype != torch.uint8:
        raise Fault(f"{brief(present[0])} is {described(scales)}, which is not a scale")
    return scales


def _fp8_block(name: str, shape: tuple[int, ...], scales: Lazy, scheme: Fp8) -> tuple[int, int]:
    *experts, rows, columns = shape
    # Whatever the config says, one number can mean only one thing.
    if math.prod(scales.shape) == 1 or scales.shape == tuple(experts):
        return rows, columns
    if experts and scheme.experts_by_column:
        if scales.shape not in ((*experts, 1, columns), (*experts, columns, 1)):
            raise _misfit(name, shape, scales, (*experts, 1, columns))
        return rows, 1
    blocks = scheme.blocks
    if name.endswith("gate_up_proj") and rows % 2 == 0:
        # The gate and the up projection keep a scale each, where one block would span both.
        spanning = [width for height, width in blocks if height is None or height >= rows]
        blocks += tuple((rows // 2, width) for width in spanning)
    return _fitting_block(name, shape, scales, blocks)


def _fitting_block(
    name: str, shape: tuple[int, ...], scales: Lazy, blocks: tuple[Block, ...]
) -> tuple[int, int]:
    """The size comes from the config: the scales' shape can't tell it, if blocks are cut short."""
    sized = [(rows or shape[-2], columns or shape[-1]) for rows, columns in blocks]
    for block in sized:
        grid = _grid(shape, block)
        if scales.shape == grid or (*scales.shape, 1) == grid:
            return block
    raise _misfit(name, shape, scales, _grid(shape, sized[0]))


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    *experts, rows, columns = shape
    return (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1]))


def _misfit(name: str, shape: tuple[int, ...], scales: Lazy, grid: tuple[int, ...]) -> Fault:
    return Fault(
        f"{brief(name)} is {list(shape)}, and its scale is {list(scales.shape)}, not {list(grid)}"
    )


def _load(
    codes: Lazy, scales: Lazy, shape: tuple[int, ...], block: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    grid = _grid(shape, block)
    factors = scales.load()
    if factors.numel() == 1:
        factors = factors.reshape(()).expand(grid)
    out = torch.empty(shape, dtype=dtype)
    decode_into(out, codes.load(), factors.reshape(grid), block)
    return out
