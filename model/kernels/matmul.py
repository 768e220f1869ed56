"""The matrix product that every large projection goes through."""

from pathlib import Path

import torch
from torch import Tensor

# Below this many rows, setting a oneDNN kernel up costs more than it saves.
_MIN_ROWS = 16


def _onednn_is_faster() -> bool:
    """PyTorch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors."""
    if not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


USE_ONEDNN = _onednn_is_faster()


def _suits_onednn(x: Tensor) -> bool:
    """Its operator takes only plain fp32 tensors in host memory, and refuses an empty sum."""
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32
    return is_plain and x.shape[0] >= _MIN_ROWS and x.shape[1] > 0


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, outside autograd."""
    if USE_ONEDNN and not torch.compiler.is_compiling() and _suits_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T
