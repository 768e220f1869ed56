"""Decodes bitsandbytes' NF4 and FP4, with the codebooks that the files hold."""

import json
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finetune.errors import brief
from finetune.weights.quantized.blocks import DecodeError, chunk_on, described, looked_up, take
from finetune.weights.quantized.declared import Bnb4Bit
from finetune.weights.tensors import Lazy, Tensors

_STATE = ".quant_state.bitsandbytes__"
_LONGEST_STATE = 2**16  # bytes


@dataclass(frozen=True)
class _Nested:
    """Double quantisation: the scales are 8-bit codes, with a second codebook and scales."""

    codebook: Lazy
    scales: Lazy
    block: int
    offset: float


@dataclass(frozen=True)
class _Weight:
    """A 4-bit weight, whose blocks run over the flattened matrix, across the ends of rows."""

    shape: tuple[int, ...]
    codes: Lazy  # bytes, whatever dtype bnb_4bit_quant_storage has given them
    codebook: Lazy
    scales: Lazy
    block: int
    nested: _Nested | None


def dequantized(found: Tensors, scheme: Bnb4Bit, dtype: torch.dtype) -> Tensors:
    tensors = dict(found)
    for state_name in found:
        name, _, kind = state_name.partition(_STATE)
        if kind not in ("nf4", "fp4"):
            continue
        state = _read_state(state_name, tensors.pop(state_name))
        weight = _take_weight(tensors, name, state)
        lazy = _lazy(weight, dtype)
        if scheme.transposed and not name.endswith("lm_head.weight"):
            lazy = lazy.map(lambda matrix: matrix.T.contiguous(), lazy.shape[::-1])
        tensors[name] = lazy
    return tensors


def _lazy(weight: _Weight, dtype: torch.dtype) -> Lazy:
    def rows(span: slice) -> Lazy:
        shape = (span.stop - span.start, *weight.shape[1:])
        first = span.start * math.prod(shape[1:])
        return Lazy.decoded(shape, dtype, partial(_decode, weight, first, shape, dtype))

    return replace(rows(slice(0, weight.shape[0])), part=rows)


def _read_state(name: str, lazy: Lazy) -> dict[str, Any]:
    """Returns a weight's quant_state, which is stored as the bytes of a JSON object."""
    damaged = DecodeError(f"{brief(name)} is damaged")
    if lazy.dtype != torch.uint8 or lazy.nbytes > _LONGEST_STATE:
        raise damaged
    try:
        state = json.loads(lazy.load().numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise damaged from error
    if not isinstance(state, dict) or not isinstance(state.get("shape"), list):
        raise damaged
    sizes = [*state["shape"], state.get("blocksize")]
    if "nested_blocksize" in state:
        sizes.append(state["nested_blocksize"])
        if not isinstance(state.get("nested_offset"), int | float):
            raise damaged
    if not all(isinstance(size, int) and size > 0 for size in sizes) or state["blocksize"] % 2:
        raise damaged
    if not state["shape"]:
        raise damaged
    return state


def _take_weight(tensors: Tensors, name: str, state: dict[str, Any]) -> _Weight:
    shape = tuple(state["shape"])
    count = math.prod(shape)
    codes = take(tensors, name)
    if codes.nbytes != _ceil_div(count, 2):
        raise DecodeError(
            f"{brief(name)} is {described(codes)}, which is not 4 bits for {list(shape)}"
        )
    codebook = _take_vector(tensors, f"{name}.quant_map", 16)
    blocks = _ceil_div(count, state["blocksize"])
    is_nested = "nested_blocksize" in state
    scales = _take_vector(tensors, f"{name}.absmax", blocks, as_codes=is_nested)
    nested = None
    if is_nested:
        nested_block = state["nested_blocksize"]
        nested = _Nested(
            codebook=_take_vector(tensors, f"{name}.nested_quant_map", 256),
            scales=_take_vector(tensors, f"{name}.nested_absmax", _ceil_div(blocks, nested_block)),
            block=nested_block,
            offset=state["nested_offset"],
        )
    return _Weight(shape, codes, codebook, scales, state["blocksize"], nested)


def _ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def _take_vector(tensors: Tensors, name: str, length: int, as_codes: bool = False) -> Lazy:
    lazy = take(tensors, name)
    is_right_kind = lazy.dtype == torch.uint8 if as_codes else lazy.dtype.is_floating_point
    if lazy.shape != (length,) or not is_right_kind:
        kind = "bytes" if as_codes else "floats"
        raise DecodeError(f"{brief(name)} is {described(lazy)}, not {length} {kind}")
    return lazy


def _scaled(numbers: Tensor, scales: Tensor, block: int) -> Tensor:
    """Multiplies each block of numbers by its scale, in place. The last may be cut short."""
    full_blocks = len(numbers) // block
    covered = full_blocks * block
    numbers[:covered].view(full_blocks, block).mul_(scales[:full_blocks, None])
    numbers[covered:] *= scales[-1]
    return numbers


def _blocks_of(span: slice, block: int) -> slice:
    return slice(span.start // block, _ceil_div(span.stop, block))


def _scales(weight: _Weight, blocks: slice) -> Tensor:
    nested = weight.nested
    if nested is None:
        return weight.scales.sliced(blocks).load().float()
    outer = _blocks_of(blocks, nested.block)
    first = outer.start * nested.block
    codes = weight.scales.sliced(slice(first, blocks.stop)).load()
    centred = looked_up(nested.codebook.load().float(), codes)
    scales = _scaled(centred, nested.scales.sliced(outer).load().float(), nested.block)
    return scales.add_(nested.offset)[blocks.start - first :]


def _decode(
    weight: _Weight, first: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Decodes as many numbers as `shape` has, from the flattened weight's number `first` on."""
    block = weight.block
    blocks = _blocks_of(slice(first, first + math.prod(shape)), block)
    before = first % block  # numbers that are decoded only because they share the first block
    codes = weight.codes.load().flatten().view(torch.uint8)[blocks.start * block // 2 :]
    scales = _scales(weight, blocks).to(device)
    codebook = weight.codebook.load().float()
    every_byte = torch.arange(256)
    # The high half of a byte comes first.
    pairs = torch.stack([codebook[every_byte // 16], codebook[every_byte % 16]], dim=1).to(device)
    out = torch.empty(before + math.prod(shape), dtype=dtype, device=device)
    step = max(chunk_on(device) // block, 1) * block
    for start in range(0, len(out), step):
        chunk = slice(start, min(start + step, len(out)))
        numbers = looked_up(pairs, codes[_blocks_of(chunk, 2)])[: chunk.stop - start]
        out[chunk] = _scaled(numbers, scales[_blocks_of(chunk, block)], block)
    return out[before:].view(shape)
