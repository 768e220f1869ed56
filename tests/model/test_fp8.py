"""FP8 weights and matmuls, against PyTorch's own e4m3 type."""

import pytest
import torch

from model.layers.frozen_matmul import frozen_matmul
from model.layers.quantize import Weight, dense, quantize


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_code_has_pytorchs_value(dtype):
    codes = torch.arange(-128, 128).to(torch.int8)[None]
    values = codes.view(torch.float8_e4m3fn).float()
    got = dense(Weight(codes, torch.tensor([[0.25]]), "fp8"), dtype)
    is_number = ~values.isnan()
    assert torch.equal(got[is_number].float(), values[is_number] / 4)


def test_rows_of_any_size_keep_three_bits():
    matrix = torch.randn(4, 256) * torch.tensor([[1e-6], [1.0], [1e4], [0.0]])
    errors = (dense(quantize("fp8", matrix), torch.float32) - matrix).norm(dim=1)
    assert (errors <= 0.04 * matrix.norm(dim=1)).all()


def test_an_fp8_matmul_is_near_the_dequantised_one_for_every_token():
    weight = quantize("fp8", torch.randn(48, 64) * torch.rand(48, 1))
    sizes = torch.logspace(-6, 3, 10)[:, None]
    x = (torch.randn(10, 64) * sizes).bfloat16().requires_grad_()
    grad = (torch.randn(10, 48) * sizes).bfloat16()
    outs = frozen_matmul(x, weight, in_fp8=True), x.float() @ dense(weight, torch.float32).T
    got, want = ([out, *torch.autograd.grad(out, x, grad)] for out in outs)
    for ours, plain in zip(got, want, strict=True):
        errors = (ours - plain).float().norm(dim=1) / plain.float().norm(dim=1)
        assert errors.min() > 0.01, "it was not rounded to FP8"
        assert errors.max() < 0.06
