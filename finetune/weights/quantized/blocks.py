"""Decodes matrices of FP8 or FP4 codes with a scale for each block, a few rows at a time."""

import re

import torch
from torch import Tensor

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


CHUNK = 2**18  # numbers that are held in float32 at a time
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def looked_up(table: Tensor, codes: Tensor) -> Tensor:
    """`table` has a float32, or a pair of them, for each value of a byte. The result is flat."""
    if table.ndim == 2:  # a pair is fetched several times faster as one element
        table = table.view(torch.int64).flatten()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(torch.float32)


def decode_into(out: Tensor, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> None:
    """The last blocks may be cut short. Integer codes hold two FP4 numbers each."""
    table = _numbers_by_byte(codes.dtype)
    if out.ndim == 2:
        _decode_matrix(out, codes, scales, block, table)
        return
    for expert in range(len(out)):
        _decode_matrix(out[expert], codes[expert], scales[expert], block, table)


def _numbers_by_byte(dtype: torch.dtype) -> Tensor:
    every_byte = torch.arange(256)
    if dtype.is_floating_point:  # a CPU looks FP8 up faster than it converts it
        return every_byte.to(torch.uint8).view(dtype).float()
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32)
    numbers = torch.cat([magnitudes, -magnitudes])
    return torch.stack([numbers[every_byte % 16], numbers[every_byte // 16]], dim=1)


def _decode_matrix(
    out: Tensor, codes: Tensor, scales: Tensor, block: tuple[int, int], table: Tensor
) -> None:
    rows, columns = out.shape
    block_rows, block_columns = block
    whole_blocks = columns // block_columns
    covered = whole_blocks * block_columns
    if scales.dtype == torch.uint8:  # the exponents of powers of two
        scales = scales.view(torch.float8_e8m0fnu)
    step = max(CHUNK // columns, 1)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        numbers = looked_up(table, codes[start:stop]).view(stop - start, columns)
        factors = scales[torch.arange(start, stop) // block_rows].float()
        in_blocks = numbers[:, :covered].view(stop - start, whole_blocks, block_columns)
        in_blocks *= factors[:, :whole_blocks, None]
        numbers[:, covered:] *= factors[:, -1:]
        out[start:stop] = numbers
