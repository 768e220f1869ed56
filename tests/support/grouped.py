"""Grouped matmuls with an adapter and a bias, against a loop over the experts in float64."""

import torch

from model.layers.frozen_matmul import frozen_grouped_matmul
from model.layers.quantize import Weight, dense, quantize


def grouped_error(counts, width, depth, rank, dtype, stored=None, kind=None):
    """Returns the worst error of the output and the gradients, as a share of the largest value."""
    generator = torch.Generator().manual_seed(0)
    experts = len(counts)

    def random(*shape, spread=1.0):
        return (spread * torch.randn(shape, generator=generator)).to(dtype)

    matrix = random(experts * width, depth, spread=depth**-0.5)
    weight = quantize(kind, matrix) if kind else Weight(matrix.to(stored or dtype))
    x = random(sum(counts), depth).requires_grad_()
    a = random(experts, rank, depth, spread=depth**-0.5).requires_grad_()
    b = random(experts, width, rank, spread=rank**-0.5).requires_grad_()
    bias = random(experts, width)
    grad = random(sum(counts), width)

    ends = torch.tensor(counts).cumsum(0).int()
    ours = frozen_grouped_matmul(x, weight, ends, a, b, bias)
    merged = dense(weight, torch.float64).unflatten(0, (experts, -1)) + b.double() @ a.double()
    parts = zip(x.double().split(counts), merged, bias, strict=True)
    plain = torch.cat([rows @ own.T + own_bias for rows, own, own_bias in parts])
    got, want = ([out, *torch.autograd.grad(out, (x, a, b), grad)] for out in (ours, plain))
    errors = [
        (left.double() - right).abs().max() / right.abs().max()
        for left, right in zip(got, want, strict=True)
    ]
    return torch.stack(errors).max().item()


def quantized_problem(kind, rows, width, depth, rank, dtype):
    """Returns x, a quantised weight, A and B, and their product in float64."""
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, depth), (width, depth), (rank, depth), (width, rank)
    x, matrix, a, b = (
        (torch.randn(shape, generator=generator) / max(shape[1], 1) ** 0.5).to(dtype)
        for shape in shapes
    )
    weight = quantize(kind, matrix)
    if dtype == torch.float16:
        weight = weight._replace(scales=weight.scales.float())
    merged = dense(weight, torch.float64) + b.double() @ a.double()
    return x, weight, a, b, x.double() @ merged.T
