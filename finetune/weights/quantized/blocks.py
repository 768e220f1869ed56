"""Decodes matrices of codes with a scale for each block, a few rows at a time, on any device.

Codes travel as bytes and are looked up in tables that the host makes. The only arithmetic is a
subtraction and a product in float32, so every device gives the same bits, with or without FP8.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from finetune.errors import brief
from finetune.weights.quantized.declared import Block
from finetune.weights.tensors import HOST, Lazy, Tensors

# Models keep integer buffers too, so integers are codes only under these names.
_CODES = re.compile(r"(weight|weight_packed|_proj|_blocks|_scales|\.W_q|\.codes|\._?q?data)$")
_SCALES = re.compile(
    r"(_scale_inv|\.weight_scale(_2)?|\.qscale_weight|\.weight_g_idx|\.SCB"
    r"|\.weight_global_scale|[._]pre_quant_scale|svdquant_lora_[ab]"
    r"|\.weight\.(nested_)?(absmax|quant_map)|\.quant_state\.bitsandbytes__\w+)$"
)
# How many numbers are held in float32 at a time: few enough for the processor's cache, and on
# another device enough to repay a launch.
HOST_CHUNK = 2**18
DEVICE_CHUNK = 2**24
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# What a byte holds. FP8 is of the codes' own dtype, and an offset integer counts from its least.
Numbers = Literal["fp8", "fp4", "int8", "offset int8", "offset int4"]


class DecodeError(Exception):
    """A quantised tensor can't be decoded. The message is a clause that names it."""


def described(lazy: Lazy) -> str:
    return f"{str(lazy.dtype).removeprefix('torch.')} {list(lazy.shape)}"


def take(tensors: Tensors, name: str) -> Lazy:
    if name not in tensors:
        raise DecodeError(f"{brief(name)} is missing")
    return tensors.pop(name)


def check_nothing_left(tensors: Tensors) -> None:
    for name, lazy in tensors.items():
        if _holds_codes(name, lazy.dtype):
            raise DecodeError(f"{brief(name)} holds codes ({described(lazy)}) that nothing decodes")
    for name in tensors:
        if _SCALES.search(name):
            raise DecodeError(f"{brief(name)} belongs to no weight that was decoded")


def _holds_codes(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype == torch.int8 or bool(_CODES.search(name))


def fitting_block(
    name: str, shape: tuple[int, ...], scales: Lazy, blocks: tuple[Block, ...]
) -> tuple[int, int]:
    """Returns the declared block that fits the scales, whose shape alone can't tell its size."""
    sized = [(rows or shape[-2], columns or shape[-1]) for rows, columns in blocks]
    for block in sized:
        grid = grid_of(shape, block)
        if scales.shape == grid or (*scales.shape, 1) == grid:
            return block
    raise misfit(name, shape, scales, grid_of(shape, sized[0]))


def grid_of(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    *experts, rows, columns = shape
    return (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1]))


def misfit(name: str, shape: tuple[int, ...], scales: Lazy, grid: tuple[int, ...]) -> DecodeError:
    return DecodeError(
        f"{brief(name)} is {list(shape)}, and its scale is {list(scales.shape)}, not {list(grid)}"
    )


def chunk_on(device: torch.device) -> int:
    return HOST_CHUNK if device == HOST else DEVICE_CHUNK


def looked_up(codebook: Tensor, codes: Tensor) -> Tensor:
    """Returns the flat float32 values of byte codes, on the device of `codebook`.

    `codebook` is (256,) or (256, 2).
    """
    if codebook.ndim == 2:  # a pair is fetched several times faster as one element
        codebook = codebook.view(torch.int64).flatten()
    indices = codes.view(torch.uint8).flatten().to(codebook.device).int()
    return codebook.index_select(0, indices).view(torch.float32)


@dataclass(frozen=True)
class Encoded:
    """A matrix, or a stack of them, whose values are (code - zero point) * scale.

    The last blocks may be cut short, and a row's codes may end in padding.
    """

    shape: tuple[int, ...]
    codes: Lazy
    numbers: Numbers
    scales: Lazy  # one for each block, or one in all. uint8 holds exponents of two.
    block: tuple[int, int]
    zero_points: Lazy | None = None  # one for each block
    groups: Lazy | None = None  # each column's block, if a block's columns are not adjacent
    rescale: Callable[[Tensor], Tensor] | None = None  # changes the 256 values of 8-bit scales

    def lazy(self, dtype: torch.dtype) -> Lazy:
        whole = Lazy.decoded(self.shape, dtype, partial(self._decode, dtype))
        if len(self.shape) == 2:
            return whole
        return replace(whole, part=lambda span: self._experts(span).lazy(dtype))

    def _experts(self, span: slice) -> "Encoded":
        """Returns some of a stack's matrices. No format gives a stack zero points."""
        assert self.zero_points is None
        has_one_scale = math.prod(self.scales.shape) == 1
        return replace(
            self,
            shape=(span.stop - span.start, *self.shape[1:]),
            codes=self.codes.sliced(span),
            scales=self.scales if has_one_scale else self.scales.sliced(span),
        )

    def _decode(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        out = torch.empty(self.shape, dtype=dtype, device=device)
        rows, columns = self.shape[-2:]
        matrices = out.view(-1, rows, columns)
        codes = self.codes.load().reshape(len(matrices), rows, -1)
        codebook = _codebook(self.numbers, codes.dtype).to(device)
        scales = self._by_block(self.scales, device)
        scale_values = self._scale_values(device)
        zero_points = self._by_block(self.zero_points, device) if self.zero_points else None
        groups = self.groups.load().to(device) if self.groups else None
        block_of_row = torch.arange(rows, device=device) // self.block[0]
        step = max(chunk_on(device) // columns, 1)
        for index, matrix in enumerate(matrices):
            for start in range(0, rows, step):
                chunk = slice(start, start + step)
                blocks = block_of_row[chunk]
                numbers = looked_up(codebook, codes[index, chunk])
                numbers = numbers.view(len(blocks), -1)[:, :columns]
                if zero_points is not None:
                    offsets = zero_points[index].index_select(0, blocks).float()
                    self._apply(Tensor.sub_, numbers, offsets, groups)
                factors = scales[index].index_select(0, blocks)
                if scale_values is not None:
                    factors = looked_up(scale_values, factors).view(factors.shape)
                self._apply(Tensor.mul_, numbers, factors.float(), groups)
                matrix[chunk] = numbers
                del numbers  # before the next chunk's are made
        return out

    def _by_block(self, stored: Lazy, device: torch.device) -> Tensor:
        """Returns scales or zero points as (matrices, rows of blocks, columns of blocks)."""
        values = stored.load()
        if values.dtype.is_floating_point and values.dtype.itemsize == 1:
            values = values.view(torch.uint8)
        values = values.to(device)
        grid = grid_of(self.shape, self.block)
        if values.numel() == 1:
            values = values.reshape(()).expand(grid)
        return values.reshape(-1, *grid[-2:])

    def _scale_values(self, device: torch.device) -> Tensor | None:
        """Returns the codebook of 8-bit scales. Wider scales need none."""
        dtype = self.scales.dtype
        if dtype.itemsize > 1:
            return None
        values = _codebook("fp8", torch.float8_e8m0fnu if dtype == torch.uint8 else dtype)
        if self.rescale:
            values = self.rescale(values)
        return values.to(device)

    def _apply(
        self,
        in_place: Callable[[Tensor, Tensor], Tensor],
        numbers: Tensor,
        values: Tensor,
        groups: Tensor | None,
    ) -> None:
        """Combines (rows, columns) numbers with the (rows, blocks) values of their blocks."""
        if groups is not None:
            in_place(numbers, values.index_select(1, groups))
            return
        rows, columns = numbers.shape
        width = self.block[1]
        full_blocks = columns // width
        covered = full_blocks * width
        in_place(numbers[:, :covered].view(rows, full_blocks, width), values[:, :full_blocks, None])
        if covered < columns:
            in_place(numbers[:, covered:], values[:, -1:])


def _codebook(numbers: Numbers, dtype: torch.dtype) -> Tensor:
    """Returns the number, or the two numbers, that each byte stands for."""
    every_byte = torch.arange(256)
    if numbers in ("fp8", "int8"):  # a CPU looks FP8 up faster than it converts it
        return every_byte.to(torch.uint8).view(dtype).float()
    if numbers == "offset int8":
        return (every_byte - 128).float()
    if numbers == "offset int4":
        halves = torch.arange(-8, 8).float()
    else:
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32)
        halves = torch.cat([magnitudes, -magnitudes])
    return torch.stack([halves[every_byte % 16], halves[every_byte // 16]], dim=1)
