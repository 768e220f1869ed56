"""The matrix product that every large projection goes through."""

import torch
from torch import Tensor

# Below this many rows, setting a oneDNN kernel up costs more than it saves.
_MIN_ROWS = 16
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, outside autograd.

    PyTorch gives fp32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it.
    """
    on_cpu = _HAS_ONEDNN and x.device.type == "cpu" and x.dtype == torch.float32 and type(x) is Tensor
    if on_cpu and not torch.compiler.is_compiling() and x.shape[0] >= _MIN_ROWS:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T
