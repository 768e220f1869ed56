"""The kernels in C++, against PyTorch's operators in float64."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from finetune.backends.cpu import CpuRuntime, start_kernels
from model.batch import forest
from model.kernels.attention import DenseAttention, repeat_heads
from model.kernels.cpu import operators
from model.kernels.cpu.operators import (
    CpuClampedGate,
    CpuCombine,
    CpuGate,
    CpuRmsNorm,
    CpuRotation,
    sum_of_matmuls,
)
from model.kernels.segments import SegmentAttention
from model.layers.frozen_matmul import frozen_grouped_matmul, frozen_matmul, lora_matmul
from model.layers.gate import activate
from model.layers.quantize import Weight, dense, empty_codes
from model.layers.rope import Rope, rotate, rotation
from tests.support.engines import random_samples
from tests.support.grouped import grouped_error


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request, monkeypatch):
    start_kernels()
    if "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("there are no kernels for this processor")
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    assert operators.loaded
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


def assert_matches(kernel, plain, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    outs = kernel(*inputs), plain(*(x.double() for x in inputs))
    grad = torch.randn(outs[0].shape)
    got, want = ([out, *torch.autograd.grad(out, inputs, grad)] for out in outs)
    for ours, exact in zip(got, want, strict=True):
        assert (ours - exact).abs().max() < 5e-6 * exact.abs().max()


@pytest.mark.parametrize("sizes", [(1, 1, 1), (17, 700, 15), (50, 33, 517), (131, 1300, 1100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", ["", "weight", "x and weight"])
def test_products_take_any_size_and_stride(sizes, dtype, transposed):
    def random(name, rows, columns, dtype=torch.float32):
        """Between numbers that would spoil the result if they were read."""
        if name in transposed:
            rows, columns = columns, rows
        padded = F.pad(torch.randn(rows, columns), (1, 1, 0, 1), value=torch.nan).to(dtype)
        return padded[:-1, 1:-1].T if name in transposed else padded[:-1, 1:-1]

    rows, depth, columns = sizes
    terms = [(random("x", rows, n), random("weight", columns, n, dtype)) for n in (depth, 5)]
    want = sum(x.double() @ weight.double().T for x, weight in terms)
    assert (sum_of_matmuls(*terms) - want).abs().max() < 2e-6 * want.abs().max()


def test_products_and_pytorchs_in_bfloat16_take_turns():
    """Where there are tiles, both set their shapes."""
    x, weight = torch.randn(40, 72), torch.randn(24, 72).bfloat16()
    before = x.bfloat16() @ weight.T
    ours = sum_of_matmuls((x, weight))
    assert torch.equal(x.bfloat16() @ weight.T, before)
    assert torch.equal(sum_of_matmuls((x, weight)), ours)


FORMATS = [torch.float32, torch.bfloat16, "int8", "fp8", "nf4"]


def random_weight(stored, rows, columns):
    """Every code occurs, also FP8's subnormal ones."""
    if not isinstance(stored, str):
        return Weight(torch.randn(rows, columns).to(stored))
    codes, scales = empty_codes(stored, rows, columns, torch.float32)
    codes.view(torch.uint8).random_()
    return Weight(codes, scales.uniform_(0.5, 2), stored)


@pytest.mark.parametrize("stored", FORMATS)
@torch.no_grad()
def test_few_rows_match_float64_whatever_the_other_rows(stored, monkeypatch):
    monkeypatch.setattr(operators.loaded, "has_tiles", lambda: False)
    for rows, depth, columns, rank in (1, 64, 1, 1), (14, 2112, 135, 20), (101, 64, 1590, 70):
        weight = random_weight(stored, columns, depth)
        matrix = dense(weight, torch.float64)
        x = torch.randn(rows, depth + 1)[:, 1:]
        a = torch.randn(depth, rank).T * matrix.std().item()
        b = torch.randn(rank, columns).T / rank**0.5
        plain, adapted = frozen_matmul(x, weight), lora_matmul(x, weight, a, b)
        for got, merged in (plain, matrix), (adapted, matrix + b.double() @ a.double()):
            scale = x.norm(dim=1).max() * merged.norm(dim=1).max()
            assert (got - x.double() @ merged.T).abs().max() < 2e-7 * scale
        assert torch.equal(lora_matmul(x[-1:], weight, a, b), adapted[-1:])
        assert torch.equal(lora_matmul(x, weight, a, b * 0), plain)


@pytest.mark.parametrize("stored", FORMATS)
@torch.no_grad()
def test_few_rows_read_each_value_exactly_and_expand_no_weight(stored):
    weight = random_weight(stored, 300, 128)
    with torch.profiler.profile(profile_memory=True) as profile:
        parts = [frozen_matmul(rows, weight) for rows in torch.eye(128).split(15)]
    assert torch.equal(torch.cat(parts).T, dense(weight, torch.float32))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 4 * 300 * 128


@pytest.mark.parametrize("stored", FORMATS)
@torch.no_grad()
def test_few_rows_of_experts(stored):
    counts = [0, 100, 1, 0, 7, 0, 0, 0]
    weight = random_weight(stored, 8 * 70, 128)
    matrices = dense(weight, torch.float64).unflatten(0, (8, 70))
    x, a, b, bias = map(torch.randn, [(108, 128), (8, 3, 128), (8, 70, 3), (8, 70)])
    got = frozen_grouped_matmul(x, weight, torch.tensor(counts).cumsum(0).int(), a, b, bias)
    parts = zip(x.double().split(counts), matrices + b.double() @ a.double(), bias, strict=True)
    want = torch.cat([rows @ own.T + own_bias for rows, own, own_bias in parts])
    assert (got - want).abs().max() < 2e-6 * want.abs().max()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("spread", [0.01, 2, 200])
def test_the_gate(activation, spread):
    def plain(halves):
        gate, up = halves.chunk(2, 1)
        return activate(gate, activation) * up

    assert_matches(lambda x: CpuGate.apply(x, activation), plain, torch.randn(9, 96) * spread)


def test_the_norm_and_the_rotation():
    gain = torch.randn(22)
    assert_matches(
        lambda x: CpuRmsNorm.apply(x[:, 1:], gain, 1e-2),
        lambda x: F.rms_norm(x[:, 1:], (22,), gain.double(), 1e-2),
        torch.randn(7, 4, 22),
    )
    angles = rotation(Rope(1e2), 22, torch.arange(7) * 9, torch.float32)
    assert_matches(
        lambda x: CpuRotation.apply(x[:, 1:], *angles),
        lambda x: rotate(x[:, 1:], angles),
        torch.randn(7, 4, 22),
    )


@pytest.mark.parametrize("heads, key_heads, width", [(9, 3, 64), (2, 2, 24), (130, 1, 8)])
@pytest.mark.parametrize("window, softcap", [(None, None), (1, 50.0), (130, 2.0)])
def test_attention(heads, key_heads, width, window, softcap):
    batch = forest(random_samples(heads, 9, 300 if heads < 100 else 60), share=True)
    device = CpuRuntime().device
    visible = DenseAttention(batch, device).visible(window, None)
    attend = SegmentAttention(batch, device).attend(0, window)

    def plain(q, k, v, sinks):
        k, v = (repeat_heads(x, heads // key_heads) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * 0.2
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        weights = scores.exp() * visible
        weights = weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
        return torch.einsum("hqk,khd->qhd", weights, v)

    inputs = [torch.randn(len(batch), count, width) for count in (heads, key_heads, key_heads)]
    assert_matches(
        lambda *x: attend(*x[:3], 0.2, softcap, x[3]), plain, *inputs, torch.randn(heads)
    )


def test_what_is_not_a_number_stays_so():
    batch = forest(random_samples(0))
    q, k, v = torch.randn(3, len(batch), 2, 16)
    k[0] = torch.nan
    attend = SegmentAttention(batch, CpuRuntime().device).attend(0, None)
    assert attend(q, k, v, 1.0, None)[0].isnan().all()
    assert CpuGate.apply(k.flatten(1), "silu")[0].isnan().all()
    assert CpuClampedGate.apply(k.flatten(1), 1.7, 7.0)[0].isnan().all()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "sizes", [([0, 700, 1, 0, 13, 0], 150, 37, 3), ([9, 20], 32, 700, 16), ([0, 2, 0, 1], 5, 1, 1)]
)
def test_grouped_matmuls(sizes, stored):
    assert grouped_error(*sizes, torch.float32, stored) < 2e-6


@pytest.mark.parametrize("spread", [0.01, 5, 200])
def test_the_clamped_gate(spread):
    def plain(pairs):
        return GptOssExperts._apply_gate(SimpleNamespace(alpha=1.702, limit=7.0), pairs)

    pairs = torch.randn(9, 96) * spread
    assert_matches(lambda x: CpuClampedGate.apply(x, 1.702, 7.0), plain, pairs)


def test_combining_the_experts_rows():
    rows = torch.randperm(21).view(7, 3)
    assert_matches(
        lambda x, weights: CpuCombine.apply(x[:, 1:], rows, weights),
        lambda x, weights: (x[rows, 1:] * weights[:, :, None]).sum(1),
        torch.randn(21, 38),
        torch.randn(7, 3),
    )
