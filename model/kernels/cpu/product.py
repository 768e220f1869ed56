"""Calls product.cpp."""

import ctypes

import torch
from torch import Tensor

from model.kernels.cpu import library

_MIN_ROWS = 16  # with fewer, packing the weight costs more than the product


def takes(x: Tensor, weight: Tensor) -> bool:
    if not library.takes(x) or not library.can_read(weight):
        return False
    return weight.dtype in (torch.float32, torch.bfloat16) and len(x) >= _MIN_ROWS


def products(*terms: tuple[Tensor, Tensor]) -> Tensor:
    """The sum of each x @ weight.T."""
    rows, columns = len(terms[0][0]), len(terms[0][1])
    operands = []
    depths = []
    for x, weight in terms:
        assert x.shape == (rows, weight.shape[1]) and len(weight) == columns
        depths.append(x.shape[1])
        for matrix in (x, weight):
            operands += [matrix.data_ptr(), *matrix.stride(), matrix.dtype == torch.bfloat16]
    out = terms[0][0].new_empty(rows, columns)
    arrays = [(ctypes.c_int64 * len(numbers))(*numbers) for numbers in (operands, depths)]
    library.call("products", out, rows, columns, len(terms), *arrays)
    return out
