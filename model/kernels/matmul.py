"""The matrix product that every large projection goes through."""

from pathlib import Path

import torch
from torch import Tensor

# Below this many rows, setting a oneDNN kernel up costs more than it saves.
_MIN_ROWS = 16


def _onednn_is_faster() -> bool:
    """PyTorch gives fp32 products to MKL, which is best on Intel processors, and leaves AVX-512 unused on AMD's."""
    info = Path("/proc/cpuinfo")
    has_avx512 = (
        torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )
    return has_avx512 and info.exists() and "AuthenticAMD" in info.read_text()


USE_ONEDNN = _onednn_is_faster()


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, outside autograd."""
    on_cpu = (
        USE_ONEDNN and x.device.type == "cpu" and x.dtype == torch.float32 and type(x) is Tensor
    )
    if (
        on_cpu and not torch.compiler.is_compiling() and x.shape[0] >= _MIN_ROWS and x.shape[1]
    ):  # it refuses empty sums
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T
