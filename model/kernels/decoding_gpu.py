"""Launches a GPU's kernels for generation, which are described in cached_step.py.

A CUDA graph replays the same grids for every step of a size, so these depend only on the tensors'
shapes. How attention's work is divided depends on the tables, and is decided on the device.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.device import KernelTraits
from model.kernels.cache import LEVELS, TILE
from model.kernels.cached_step import FusedKernels

_NO_WINDOW = 2**30
_SMALLEST_DOT = 16  # the rows of a tensor core's matmul, and the least depth that Triton takes
_FOR_LARGE_TILES = 99 * 1024  # bytes of shared memory
WANTED_PROGRAMS = 1024  # a few for each multiprocessor of a large GPU
SHORTEST_SPLIT = 256  # keys
_MOST_SPLITS = 32
_PARTIAL_TOKENS = 2048  # splits may give a step as many partial results as one of this size has
_TILE_VALUES = 8192  # of one program's output, and of the keys that it scores at once
_BLOCK_VALUES = 4096  # for one program of a kernel that multiplies no matrices


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _tiles(traits: KernelTraits, dtype: torch.dtype, group: int, lanes: int) -> dict[str, Any]:
    """Returns attention's tile, within the GPU's registers and shared memory."""
    if dtype.itemsize > 2 or (traits.shared_memory or 0) < _FOR_LARGE_TILES:
        # Without tensor cores, as on a T4, every row costs, and a longer step overflows registers.
        return {
            "FEW_ROWS": 4,
            "ROWS": 8 if lanes > 256 else 16,
            "STEP": _SMALLEST_DOT,
            "FEW_STAGES": 1,
            "STAGES": 1,
            "num_warps": 8 if lanes > 128 else 4,
        }
    largest = min(max(_TILE_VALUES // lanes, _SMALLEST_DOT), 64)
    rows = min(_power_of_two(TILE * group), largest)
    return {
        "FEW_ROWS": _SMALLEST_DOT,
        "ROWS": rows,
        "STEP": largest,
        # Few rows wait on memory, so they fetch two steps ahead. A fetch takes two stages: one for
        # the pages' numbers, and one for their keys.
        "FEW_STAGES": 5,
        "STAGES": 5 if rows == _SMALLEST_DOT else 3,
        "num_warps": 4,
    }


def _attend(
    traits: KernelTraits,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tiles: Tensor,
    pages: Tensor,
    positions: Tensor,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    from model.kernels import decoding_triton

    assert keys.shape == values.shape and keys.is_contiguous() and values.is_contiguous()
    tokens, heads, width = q.shape
    key_heads = keys.shape[1]
    group = heads // key_heads
    lanes = max(_power_of_two(width), _SMALLEST_DOT)
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    wanted_items = math.ceil(WANTED_PROGRAMS / key_heads)
    # Splits take no more memory than these keys, for whose second copy the sampler leaves room.
    affordable = len(keys) // (tokens * LEVELS * group)
    useful = min(len(keys), window) // SHORTEST_SPLIT
    most_splits = max(min(affordable, useful, _PARTIAL_TOKENS // tokens, _MOST_SPLITS), 1)

    work = q.new_empty(1 + len(tiles) + wanted_items, 3, dtype=torch.int32)
    counts = q.new_empty(tokens, LEVELS, dtype=torch.int32)
    decoding_triton.divide_work[(1,)](
        *(tiles, work, counts, len(tiles), tokens, window, most_splits),
        WANTED_ITEMS=wanted_items,
        SHORTEST_SPLIT=SHORTEST_SPLIT,
        BLOCK=1024,
        num_warps=8,
    )

    partials = q.new_empty(tokens, LEVELS, most_splits, heads, width)
    log_sums = q.new_empty(partials.shape[:-1], dtype=torch.float32)
    # Most of a fixed table's tiles are padding. A program takes several items if it must.
    programs = min(len(tiles), tokens) + wanted_items * (most_splits > 1)
    decoding_triton.attend_splits[key_heads, programs](
        *(q.contiguous(), keys, values, tiles, pages, positions, work, counts, partials, log_sums),
        *(window, most_splits, float(scale), float(softcap or 0)),
        KEY_HEADS=key_heads,
        GROUP=group,
        WIDTH=width,
        LANES=lanes,
        IS_CAPPED=bool(softcap),
        **_tiles(traits, q.dtype, group, lanes),
    )

    out = q.new_empty(q.shape)
    rows = min(_power_of_two(heads), max(_BLOCK_VALUES // lanes, 1))
    decoding_triton.merge_splits[tokens, math.ceil(heads / rows)](
        *(counts, partials, log_sums, None if sinks is None else sinks.contiguous(), out),
        most_splits,
        HEADS=heads,
        WIDTH=width,
        LANES=lanes,
        ROWS=rows,
    )
    return out


def _delta_step(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    normalizes: bool,
) -> Tensor:
    from model.kernels import decoding_triton

    rows, heads, width = v.shape
    _, key_heads, key_width = k.shape
    assert states.dtype == torch.float32 and states.shape[1:] == (heads, key_width, width)
    lanes = _power_of_two(key_width)
    columns = min(_power_of_two(width), max(_BLOCK_VALUES // lanes, 1))
    out = v.new_empty(v.shape)
    decoding_triton.delta_step[math.ceil(width / columns), heads, rows](
        *(states, sources, targets, *(x.contiguous() for x in (q, k, v, g, beta)), out),
        HEADS=heads,
        KEY_HEADS=key_heads,
        KEY_WIDTH=key_width,
        WIDTH=width,
        DECAYS_BY_LANE=g.numel() > beta.numel(),
        NORMALIZES=normalizes,
        LANES=lanes,
        COLUMNS=columns,
    )
    return out


def gpu_kernels(traits: KernelTraits) -> FusedKernels:
    return FusedKernels(partial(_attend, traits), _delta_step)
