"""The compiled kernels, once a runtime has loaded them."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor, nn

SOURCES = Path(__file__).parent
loaded: ctypes.CDLL | None = None


def use(path: Path | None) -> None:
    global loaded
    loaded = None if path is None else ctypes.CDLL(str(path))


def can_read(tensor: Tensor) -> bool:
    """A tensor of any other type may have no memory of its own."""
    if torch.compiler.is_compiling() or loaded is None:
        return False
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.numel() > 0


def takes(*tensors: Tensor) -> bool:
    return all(can_read(tensor) and tensor.dtype == torch.float32 for tensor in tensors)


def call(name: str, *arguments: object) -> None:
    """Tensors go as pointers to their first element, and numbers in 64 bits."""
    converted: list[object] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            converted.append(ctypes.c_void_p(argument.data_ptr()))
        elif isinstance(argument, int):
            converted.append(ctypes.c_int64(argument))
        elif isinstance(argument, float):
            converted.append(ctypes.c_double(argument))
        else:
            converted.append(argument)
    getattr(loaded, name)(torch.get_num_threads(), *converted)
