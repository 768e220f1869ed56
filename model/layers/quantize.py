"""Frozen weights as codes and scales.

Both are plain tensors with the weight's own rows, so that every kind of sharding splits them
like any other weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from model.kernels.grouped_product import NF4_BLOCK

E4M3_LARGEST = 448.0
# The sixteen levels of NormalFloat-4 (Dettmers et al., 2023).
_NF4_LEVELS = (-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0,
               0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0)  # fmt: skip
_NF4_PAIRS = torch.cartesian_prod(*torch.tensor([_NF4_LEVELS, _NF4_LEVELS], device="cpu"))
_pairs_by_device: dict[torch.device, Tensor] = {}
_levels_by_device = {_NF4_PAIRS.device: torch.tensor(_NF4_LEVELS, device="cpu")}


class Weight(NamedTuple):
    """A matrix in its packed form: plain values, or quantised codes with their scales."""

    values: Tensor  # its codes, if it is quantised
    scales: Tensor | None = None
    kind: str | None = None  # of quantisation

    def rows(self, index: slice | Tensor) -> "Weight":
        scales = None if self.scales is None else self.scales[index]
        return Weight(self.values[index], scales, self.kind)


def prepare_device(device: torch.device) -> None:
    """Copies the NF4 levels to the device once, so that no step has to."""
    pairs = _NF4_PAIRS.to(device)
    _pairs_by_device[pairs.device] = pairs  # which has an index, where `device` may not
    _levels_by_device[pairs.device] = torch.tensor(_NF4_LEVELS, device="cpu").to(device)


def nf4_levels(device: torch.device) -> Tensor:
    return _levels_by_device[device]


def empty_codes(kind: str, rows: int, columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns empty codes and scales for a (rows, columns) weight. `dtype` is the compute dtype."""
    # A GPU that needs float16 can't compile a kernel that reads bfloat16.
    scales_dtype = torch.float32 if dtype == torch.float16 else torch.bfloat16
    if kind == "nf4":
        scales = torch.empty(rows, columns // NF4_BLOCK, dtype=scales_dtype)
        return torch.empty(rows, columns // 2, dtype=torch.uint8), scales
    # FP8's bits are held as integers, which every GPU and every collective takes.
    return torch.empty(rows, columns, dtype=torch.int8), torch.empty(rows, 1, dtype=scales_dtype)


def _row_scales(matrix: Tensor, largest_code: float) -> Tensor:
    # A multiplication rounds alike on every device, which merging on the CPU relies on.
    return (matrix.abs().amax(1, keepdim=True) * (1 / largest_code)).bfloat16().clamp_min(1e-30)


def quantize(kind: str, matrix: Tensor) -> Weight:
    """Returns the codes and scales. Rows are independent, so any slice gives the same codes."""
    matrix = matrix.float()
    if kind == "int8":
        scales = _row_scales(matrix, 127)
        return Weight((matrix / scales).round().clamp(-127, 127).to(torch.int8), scales, kind)
    if kind == "fp8":
        scales = _row_scales(matrix, E4M3_LARGEST)
        codes = (matrix / scales).clamp(-E4M3_LARGEST, E4M3_LARGEST).to(torch.float8_e4m3fn)
        return Weight(codes.view(torch.int8), scales, kind)
    from torchao.quantization import to_nf4

    rows = matrix.shape[0]
    codes = to_nf4(matrix, NF4_BLOCK, 1).quantized_data
    scales = matrix.view(rows, -1, NF4_BLOCK).abs().amax(-1).bfloat16()
    return Weight(codes.view(rows, -1), scales, kind)


def _e4m3_over_256(codes: Tensor) -> Tensor:
    """Returns the values over 256, exactly and without the FP8 type, which older GPUs lack.

    The sign, exponent and mantissa move to their places in a float16, whose bias is 8 more.
    """
    sign_and_magnitude = 0b1011_1111_1000_0000 - 2**16
    return ((codes.to(torch.int16) << 7) & sign_and_magnitude).view(torch.float16)


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Returns the weight as a plain matrix of `dtype`, dequantised if need be."""
    values, scales, kind = weight
    if scales is None:
        return values.to(dtype)
    if kind == "int8":
        return values.to(dtype) * scales.to(dtype)
    if kind == "fp8":
        return _e4m3_over_256(values).to(dtype) * (scales * 256).to(dtype)
    pairs = _pairs_by_device.get(values.device, _NF4_PAIRS).to(dtype)
    levels = torch.nn.functional.embedding(values.int(), pairs).view(*scales.shape, NF4_BLOCK)
    return (levels * scales.to(dtype)[..., None]).flatten(1)
