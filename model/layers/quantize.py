"""Frozen weights as integer codes and scales.

Both are plain tensors with the weight's own rows, so that every kind of sharding splits them
like any other weight.
"""

import torch
from torch import Tensor

NF4_BLOCK = 64
# The sixteen levels of NormalFloat-4 (Dettmers et al., 2023).
_NF4_LEVELS = (-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0,
               0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0)  # fmt: skip
_NF4_PAIRS = torch.cartesian_prod(
    torch.tensor(_NF4_LEVELS, device="cpu"), torch.tensor(_NF4_LEVELS, device="cpu")
)
_pairs_by_device: dict[torch.device, Tensor] = {}


def prepare_device(device: torch.device) -> None:
    """Puts the NF4 table on the device once, so that no step has to."""
    pairs = _NF4_PAIRS.to(device)
    _pairs_by_device[pairs.device] = pairs  # which has an index, where `device` may not


def empty_codes(kind: str, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    if kind == "int8":
        return torch.empty(rows, columns, dtype=torch.int8), torch.empty(
            rows, 1, dtype=torch.bfloat16
        )
    scales = torch.empty(rows, columns // NF4_BLOCK, dtype=torch.bfloat16)
    return torch.empty(rows, columns // 2, dtype=torch.uint8), scales


def quantize(kind: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes and scales. Rows are independent, so any slice of rows gives the same codes."""
    weight = weight.float()
    if kind == "int8":
        # A product rounds alike on every device, which merging on the CPU relies on.
        scales = (weight.abs().amax(1, keepdim=True) * (1 / 127)).bfloat16().clamp_min(1e-30)
        return (weight / scales).round().clamp(-127, 127).to(torch.int8), scales
    from torchao.quantization import to_nf4

    rows = weight.shape[0]
    codes = to_nf4(weight, NF4_BLOCK, 1).quantized_data
    return codes.view(rows, -1), weight.view(rows, -1, NF4_BLOCK).abs().amax(-1).bfloat16()


def dense(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The weight as `dtype`, however it is stored."""
    if scales is None:
        return weight.to(dtype)
    if weight.dtype == torch.int8:
        return weight.to(dtype) * scales.to(dtype)
    pairs = _pairs_by_device.get(weight.device, _NF4_PAIRS).to(dtype)
    levels = torch.nn.functional.embedding(weight.int(), pairs).view(*scales.shape, NF4_BLOCK)
    return (levels * scales.to(dtype)[..., None]).flatten(1)
