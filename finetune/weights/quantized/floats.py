"""Decodes FP8 weights with a scale by tensor, row or block, and FP4 experts such as gpt-oss's."""

import math
import re

import torch

from finetune.errors import brief
from finetune.weights.quantized.blocks import (
    DecodeError,
    Encoded,
    described,
    fitting_block,
    misfit,
    take,
)
from finetune.weights.quantized.declared import MICROSCALED, Fp8
from finetune.weights.tensors import Lazy, Tensors

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
# What serves only to quantise activations or the KV cache.
_FOR_ACTIVATIONS = re.compile(
    r"([._]activation_scale|\.qscale_act|\.input_scale_ub|\.k_proj\.k_bias|\.v_proj\.v_bias"
    r"|\.(input|output|q|k|v|kv|prob)_(global_)?scale|\.(input|output|q|k|v)_zero_point)$"
)
_MXFP4_BLOCK = 32


def without_activation_scales(found: Tensors) -> Tensors:
    return {name: lazy for name, lazy in found.items() if not _FOR_ACTIVATIONS.search(name)}


def dequantized_fp8(found: Tensors, scheme: Fp8, dtype: torch.dtype) -> Tensors:
    # FP8's zero points are zero.
    tensors = {key: lazy for key, lazy in found.items() if not key.endswith(".weight_zero_point")}
    for name, codes in list(tensors.items()):
        is_fp4 = scheme.fp4_experts and codes.dtype == torch.int8
        if codes.dtype not in _FP8 and not is_fp4:
            continue
        if len(codes.shape) not in (2, 3) or 0 in codes.shape:
            raise DecodeError(f"{brief(name)} is {described(codes)}, which is not a matrix")
        scales = _take_scales(tensors, name)
        shape = codes.shape
        if is_fp4:
            shape = (*shape[:-1], 2 * shape[-1])
            block = fitting_block(name, shape, scales, (MICROSCALED,))
        else:
            block = _fp8_block(name, shape, scales, scheme)
        tensors[name] = Encoded(shape, codes, "fp4" if is_fp4 else "fp8", scales, block).lazy(dtype)
    return tensors


def _take_scales(tensors: Tensors, name: str) -> Lazy:
    """Removes and returns a weight's scales. They multiply the codes, even as `scale_inv`."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        module = name.removesuffix(".weight")
        names += [f"{module}.scale", f"{module}.qscale_weight"]  # DeepSeek's and Mistral's
    present = [candidate for candidate in names if candidate in tensors]
    if not present:
        raise DecodeError(f"the scale of {brief(name)} is missing")
    if len(present) > 1:
        raise DecodeError(f"{brief(name)} has more than one scale")
    scales = tensors.pop(present[0])
    is_number = scales.dtype.is_floating_point and scales.dtype not in _FP8
    if not is_number and scales.dtype != torch.uint8:
        raise DecodeError(f"{brief(present[0])} is {described(scales)}, which is not a scale")
    return scales


def _fp8_block(name: str, shape: tuple[int, ...], scales: Lazy, scheme: Fp8) -> tuple[int, int]:
    *experts, rows, columns = shape
    # Whatever the config says, one number can mean only one thing.
    if math.prod(scales.shape) == 1 or scales.shape == tuple(experts):
        return rows, columns
    if experts and scheme.experts_by_column:
        if scales.shape not in ((*experts, 1, columns), (*experts, columns, 1)):
            raise misfit(name, shape, scales, (*experts, 1, columns))
        return rows, 1
    blocks = scheme.blocks
    if name.endswith("gate_up_proj") and rows % 2 == 0:
        # The gate and the up projection keep a scale each, where one block would span both.
        spanning = [width for height, width in blocks if height is None or height >= rows]
        blocks += tuple((rows // 2, width) for width in spanning)
    return fitting_block(name, shape, scales, blocks)


def dequantized_mxfp4(found: Tensors, dtype: torch.dtype) -> Tensors:
    tensors = dict(found)
    for blocks_name in found:
        if not blocks_name.endswith("_blocks"):
            continue
        name = blocks_name.removesuffix("_blocks")
        if name in tensors:
            raise DecodeError(f"{brief(name)} is there both quantised and not")
        blocks = tensors.pop(blocks_name)
        scales = take(tensors, f"{name}_scales")
        _check_mxfp4(name, blocks, scales)
        experts, outputs, groups = scales.shape
        inputs = groups * _MXFP4_BLOCK
        encoded = Encoded((experts, outputs, inputs), blocks, "fp4", scales, (1, _MXFP4_BLOCK))
        # The codes have a row for each output, and the unquantised model a row for each input.
        # This is only a view, since training transposes it back, and a copy is slow.
        shape = (experts, inputs, outputs)
        tensors[name] = encoded.lazy(dtype).map_rows(lambda stack: stack.mT, shape)
    return tensors


def _check_mxfp4(name: str, blocks: Lazy, scales: Lazy) -> None:
    are_bytes = blocks.dtype == torch.uint8 and scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    fit = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _MXFP4_BLOCK // 2)
    if not are_bytes or not fit or 0 in blocks.shape:
        raise DecodeError(
            f"the blocks of {brief(name)}, {described(blocks)}, "
            f"don't fit its scales, {described(scales)}"
        )
