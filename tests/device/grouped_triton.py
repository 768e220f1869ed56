"""Stands in for model/kernels/grouped_triton.py. Each kernel is a loop that counts as a launch."""

from collections import defaultdict

import torch

from model.layers.quantize import Weight, dense
from tests.device.counts import one_launch


def _rows_of_each(ends):
    stops = ends.tolist()
    for expert, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if start < stop:
            yield expert, slice(start, stop)


def _matmul(x, ends, matrices, scales, levels, low, factors, bias, out, *_, **options):
    def times(rows, matrix):
        return rows.float() @ (matrix if options["TRANSPOSED"] else matrix.T).float()

    for expert, rows in _rows_of_each(ends):
        own = Weight(matrices[expert], None if scales is None else scales[expert], options["KIND"])
        total = out[rows].float() if options["ADDS"] else times(x[rows], dense(own, x.dtype))
        if low is not None:
            total += times(low[rows], factors[expert])
        out[rows] = total if bias is None else total + bias[expert]


def _outer(left, right, ends, out, *_, **options):
    out.zero_()
    for expert, rows in _rows_of_each(ends):
        out[expert] = left[rows].float().T @ right[rows].float()


def _few_rows(x, codes, scales, levels, low, factors, out, *_, **options):
    total = x.float() @ dense(Weight(codes, scales, options["KIND"]), x.dtype).float().T
    out.zero_()  # the first part of the sum has all of it
    out[: len(x)] = total if low is None else total + low.float() @ factors.float().T


def _dequantize(codes, scales, levels, out, *_, **options):
    out.copy_(dense(Weight(codes, scales, options["KIND"]), out.dtype))


# A Triton kernel is indexed by its grid, and knows nothing of autograd.
matmul = defaultdict(lambda: torch.no_grad()(one_launch(_matmul)))
outer = defaultdict(lambda: torch.no_grad()(one_launch(_outer)))
few_rows = defaultdict(lambda: torch.no_grad()(one_launch(_few_rows)))
dequantize = defaultdict(lambda: torch.no_grad()(one_launch(_dequantize)))
