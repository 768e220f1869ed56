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
CHUNK = 2**18  # numbers that are held in float32 at a time
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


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


def looked_up(codebook: Tensor, codes: Tensor) -> Tensor:
    """Returns the flat float32 values of byte codes. `codebook` is (256,) or (256, 2)."""
    if codebook.ndim == 2:  # a pair is fetched several times faster as one element
        codebook = codebook.view(torch.int64).flatten()
    return codebook.index_select(0, codes.view(torch.uint8).flatten().int()).view(torch.float32)


def decode_into(out: Tensor, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> None:
    """Writes codes times scales into `out`, (rows, columns) or (experts, rows, columns).

    The last blocks may be cut short. Integer codes hold two FP4 numbers each.
    """
    codebook = _codebook(codes.dtype)
    if out.ndim == 2:
        _decode_matrix(out, codes, scales, block, codebook)
        return
    for expert in range(len(out)):
        _decode_matrix(out[expert], codes[expert], scales[expert], block, codebook)


def _codebook(dtype: torch.dtype) -> Tensor:
    every_byte = torch.arange(256)
    if dtype.is_floating_point:  # a CPU looks FP8 up faster than it converts it
        return every_byte.to(torch.uint8).view(dtype).float()
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32)
    numbers = torch.cat([magnitudes, -magnitudes])
    return torch.stack([numbers[every_byte % 16], numbers[every_byte // 16]], dim=1)


def _decode_matrix(
    out: Tensor, codes: Tensor, scales: Tensor, block: tuple[int, int], codebook: Tensor
) -> None:
    rows, columns = out.shape
    block_rows, block_columns = block
    full_blocks = columns // block_columns
    covered = full_blocks * block_columns
    if scales.dtype == torch.uint8:  # the exponents of powers of two
        scales = scales.view(torch.float8_e8m0fnu)
    step = max(CHUNK // columns, 1)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        numbers = looked_up(codebook, codes[start:stop]).view(stop - start, columns)
        factors = scales[torch.arange(start, stop) // block_rows].float()
        in_blocks = numbers[:, :covered].view(stop - start, full_blocks, block_columns)
        in_blocks *= factors[:, :full_blocks, None]
        numbers[:, covered:] *= factors[:, -1:]
        out[start:stop] = numbers
