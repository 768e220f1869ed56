"""Generation's matmul with a quantised weight expands nothing, and a graph could capture it."""

import pytest
import torch

from model.kernels.grouped_matmul import gpu_kernels
from model.layers.frozen_matmul import lora_matmul
from model.layers.quantize import Weight, prepare_device
from tests.device.backend import second_device
from tests.device.counts import counting
from tests.device.runtime import SecondRuntime
from tests.support.grouped import quantized_problem

WIDTH, DEPTH = 256, 2048


@pytest.mark.parametrize(
    "gpu, kind, rows, expands",
    [
        ("H100", "int8", 8, False),
        ("H100", "nf4", 64, False),
        ("A100", "fp8", 256, False),
        ("T4", "nf4", 32, False),
        ("T4", "int8", 33, True),
    ],
)
@torch.no_grad()
def test_few_rows_need_no_room_for_the_weight_and_never_wait(gpu, kind, rows, expands):
    dtype = SecondRuntime(gpu).backend.auto_dtype
    device = second_device()
    prepare_device(device)
    x, weight, a, b, want = quantized_problem(kind, rows, WIDTH, DEPTH, 4, dtype)
    x, codes, scales, a, b = (each.to(device) for each in (x, *weight[:2], a, b))
    for _ in range(2):
        with counting() as counts:
            got = lora_matmul(x, Weight(codes, scales, kind), a, b)
    assert not gpu_kernels[device].has_failed
    assert (got.cpu() - want).abs().max() < 0.015 * want.abs().max()
    assert counts.waits == [] and counts.launches <= 4
    share = counts.peak_bytes / (WIDTH * DEPTH * dtype.itemsize)
    assert 1 <= share < 1.1 if expands else share < 0.25
