"""Each card's kernels, compiled to its binaries."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gpu.fallbacks import graph_breaks
from benchmarks.gpu.steps import packed, step
from finetune.engine.self_checks import choose_attention, kernel_error
from model.batch import forest
from model.blueprint import Blueprint
from model.kernels.attention import TiledAttention
from model.kernels.cuda_attention import EfficientAttention, FlexAttention
from model.kernels.fused_gate import LARGEST_RANK
from model.native.backbone import NativeBackbone
from tests.emulated import binaries, steps
from tests.emulated.cards import CARDS, CardRuntime
from tests.emulated.kernels import journal

pytestmark = pytest.mark.emulated
FLEX_CARDS = [name for name in CARDS if name != "T4"]


def cases(every, quick):
    return [
        case if case in quick else pytest.param(*case, marks=pytest.mark.slow) for case in every
    ]


def assert_fit(card, kernels):
    assert kernels
    for kernel in kernels:
        assert kernel["shared"] <= CARDS[card].shared_memory_per_block_optin, kernel


@pytest.mark.parametrize(
    "card, head_dim",
    cases(
        [(card, head_dim) for card in FLEX_CARDS for head_dim in (64, 128, 256, 512)],
        quick=[("RTX 3090", 256), ("H100", 64)],
    ),
)
def test_attention_fits_the_shared_memory(emulation, card, head_dim):
    emulation.use(card, runs_kernels=False)
    batch = forest([]).padded(4096)
    attend = FlexAttention(batch, CardRuntime(card).device).attend(0, 1024)
    qkv = [
        torch.empty(4096, heads, head_dim, dtype=torch.bfloat16, requires_grad=True)
        for heads in (8, 2, 2)
    ]
    out = attend(*qkv, 0.1, 50.0)
    torch.autograd.grad(out, qkv, torch.empty_like(out))
    templates = {source for source in journal.sources if "triton_heuristics.template" in source}
    assert {"flex_attention_backward" in source for source in templates} == {False, True}
    kernels = binaries.compiled(card, templates)
    assert_fit(card, kernels)
    assert all(kernel["tensor_cores"] for kernel in kernels)


@pytest.mark.parametrize("card", FLEX_CARDS)
def test_the_fused_gate_fits_the_shared_memory(card):
    kernels = binaries.compiled(card, gate_ranks=[LARGEST_RANK])
    assert_fit(card, kernels)
    assert all(kernel["tensor_cores"] for kernel in kernels)


@pytest.mark.parametrize(
    "card, quantize",
    cases(
        [(card, quantize) for card in CARDS for quantize in ("nf4", "fp8")],
        quick=[("T4", "nf4")],
    ),
)
def test_a_quantised_block_compiles(emulation, card, quantize):
    """A card without bfloat16 or FP8 refuses a kernel that so much as reads one."""
    emulation.use(card, runs_kernels=False)
    runtime = CardRuntime(card)
    # On the host, PyTorch would trace the T4's attention as the CPU's.
    runtime.backend = replace(runtime.backend, attention=FlexAttention)
    backbone = NativeBackbone(replace(steps.LLAMA, n_layers=1))
    blueprint = Blueprint(backbone, runtime.dtype("auto"), steps.LORA, quantize=quantize)
    step(steps.engine_on(runtime, blueprint), packed(share=False))
    assert not graph_breaks()
    others = [source for source in journal.sources if "triton_heuristics.template" not in source]
    assert len(others) > 10
    assert_fit(card, binaries.compiled(card, others))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_t4_asks_for_the_memory_efficient_kernel(monkeypatch, head_dim):
    """That kernel is CUTLASS's, on the tensor cores. These are PyTorch's conditions for it."""
    runtime = CardRuntime("T4")
    backbone = NativeBackbone(replace(steps.LLAMA, head_dim=head_dim, windows=(100, None)))
    dtype = runtime.dtype("auto")
    assert dtype == torch.float16
    assert choose_attention(runtime, backbone, dtype, 4096) is EfficientAttention
    stock = F.scaled_dot_product_attention
    masks = []

    def checked(q, k, v, mask, scale, enable_gqa):
        if q.dtype == dtype:  # and not the reference
            assert not enable_gqa and q.shape == k.shape == v.shape and q.ndim == 4
            assert q.stride(3) == k.stride(3) == v.stride(3) == mask.stride(1) == 1
            assert mask.dtype == dtype and mask.stride(0) % 16 == 0
            masks.append(mask)
        return stock(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)

    monkeypatch.setattr(F, "scaled_dot_product_attention", checked)
    assert kernel_error(EfficientAttention, backbone, runtime.device, dtype) < 0.003
    assert len(masks) == 2


@pytest.mark.parametrize("model, tokens", [("gemma", 1024), ("llama", 16384)])
def test_a_t4_tiles_what_that_kernel_cannot_take(model, tokens):
    backbone = NativeBackbone(steps.MODELS[model])
    assert choose_attention(CardRuntime("T4"), backbone, torch.float16, tokens) is TiledAttention
