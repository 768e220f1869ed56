"""The matmul that every large projection goes through."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model.kernels.compiling import save_inputs
from model.kernels.cpu import operators as cpu_ops

# Below this many rows, setting a oneDNN kernel up costs more than it saves.
_MIN_ROWS = 16

# Where a block-diagonal B is not zero: the rows and the columns of each block, in order.
Blocks = tuple[tuple[slice, slice], ...]


def _onednn_is_faster() -> bool:
    """Returns whether this is an AMD processor with AVX-512, which PyTorch's MKL leaves unused."""
    if not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


USE_ONEDNN = _onednn_is_faster()


def _suits_onednn(x: Tensor) -> bool:
    """Returns whether oneDNN takes `x`: a plain fp32 host tensor with a sum that isn't empty."""
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32
    return is_plain and x.shape[0] >= _MIN_ROWS and x.shape[1] > 0


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Returns x @ weight.T, outside autograd."""
    if cpu_ops.can_multiply(x, weight):
        return cpu_ops.sum_of_matmuls((x, weight))
    weight = weight.to(x.dtype)
    if USE_ONEDNN and not torch.compiler.is_compiling() and _suits_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T


@torch.library.custom_op("shardtune::matmul_with_update", mutates_args=())
def _matmul_onto_update(x: Tensor, weight: Tensor, low: Tensor, b: Tensor) -> Tensor:
    """Adds in place, inside a custom operator, since the compiler would add to a copy.

    The update comes first, so that reading it back hides behind the large matmul's arithmetic.
    """
    return torch.mm(low, b.T).addmm_(x, weight.T)


@_matmul_onto_update.register_fake
def _(x: Tensor, weight: Tensor, low: Tensor, b: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def matmul_with_update(x: Tensor, weight: Tensor, low: Tensor, b: Tensor) -> Tensor:
    """Returns x @ weight.T + low @ b.T, added in place, outside autograd."""
    if torch.compiler.is_compiling():
        return _matmul_onto_update(x, weight, low, b)
    if cpu_ops.can_multiply(x, weight) and cpu_ops.can_multiply(low, b):
        return cpu_ops.sum_of_matmuls((x, weight), (low, b))
    return matmul(x, weight).addmm_(low, b.T)


def matmul_with_blocks(x: Tensor, weight: Tensor, low: Tensor, b: Tensor, blocks: Blocks) -> Tensor:
    """Returns the same sum on the CPU's kernels, and skips the zeros of a block-diagonal `b`."""
    if sum(rows.stop - rows.start for rows, _ in blocks) < len(b):
        return matmul_with_update(x, weight, low, b)
    out = x.new_empty(len(x), len(b))
    for rows, ranks in blocks:
        terms = (x, weight[rows]), (low[:, ranks], b[rows, ranks])
        cpu_ops.sum_of_matmuls(*terms, out=out[:, rows])
    return out


@torch.library.custom_op("shardtune::opaque_linear", mutates_args=())
def opaque_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Returns x @ weight.T, with gradients, as an operator that the compiler can't see into.

    Folding a later sum into the matmul would copy the other term. The kernel that reads both adds
    them instead.
    """
    return torch.mm(x, weight.T)


@opaque_linear.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    return opaque_linear(grad, weight.T), grad.T @ x


opaque_linear.register_autograd(_backward, setup_context=save_inputs)
