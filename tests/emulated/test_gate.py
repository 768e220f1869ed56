"""Our own Triton kernel, against autograd."""

import pytest
import torch

from model.kernels.fused_gate import ACTIVATIONS, fused_gate
from model.layers.gate import activate

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.01), (torch.float16, 0.002)])
@pytest.mark.parametrize("tokens, width, rank", [(70, 1100, 6), (128, 64, 128)])
def test_the_fused_gate_matches_autograd(
    emulation, activation, dtype, tolerance, tokens, width, rank
):
    emulation.use("H100")
    base = torch.randn(tokens, 2 * width).to(dtype).requires_grad_()
    low = torch.randn(tokens, rank).to(dtype).requires_grad_()
    b = (torch.randn(2 * width, rank) * rank**-0.5).to(dtype).requires_grad_()
    grad = torch.randn(tokens, width).to(dtype)
    gate, up = (base.double() + low.double() @ b.double().T).chunk(2, 1)
    outs = fused_gate(base, low, b, activation), activate(gate, activation) * up
    got, want = ([out, *torch.autograd.grad(out, (base, low, b), grad)] for out in outs)
    for ours, plain in zip(got, want, strict=True):
        assert (ours - plain).float().norm() < tolerance * plain.float().norm()
