"""What our kernels must do to be compiled correctly, and once."""

from typing import Any

import torch
from torch import Tensor


def unaliased(output: Tensor) -> Tensor:
    """Returns `output`, as a copy when compiling. Every compiled autograd function ends in this.

    torch 2.11 silently drops the gradient of an output that is also one of the function's
    intermediates, as after an in-place operation or a cast that changes nothing. The compiler
    removes the copy again.
    """
    if torch.compiler.is_compiling():
        return output.clone()
    return output


def mark_dynamic(tensor: Tensor, *axes: int) -> Tensor:
    """Asks for a graph that takes this tensor with any size along these axes."""
    torch._dynamo.maybe_mark_dynamic(tensor, axes)
    return tensor


def save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Serves as `setup_context` for a custom operator whose backward needs all of its inputs."""
    ctx.save_for_backward(*inputs)
