"""Each GPU's kernels, compiled to its binaries."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gpu.fallbacks import graph_breaks
from finetune.engine.self_checks import choose_attention, kernel_error
from model.batch import forest
from model.blueprint import Blueprint
from model.kernels.attention import TiledAttention
from model.kernels.cuda_attention import EfficientAttention, FlexAttention
from model.kernels.fused_gate import LARGEST_RANK
from model.native.backbone import NativeBackbone
from tests.emulated import binaries, steps
from tests.emulated.gpus import GPUS, EmulatedRuntime
from tests.emulated.kernels import journal
from tests.support.steps import packed, step

pytestmark = pytest.mark.emulated
FLEX_GPUS = [name for name in GPUS if name != "T4"]


def cases(every, quick):
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in every]


def assert_fit(gpu, kernels):
    assert kernels
    for kernel in kernels:
        assert kernel["shared"] <= GPUS[gpu].shared_memory_per_block_optin, kernel


@pytest.mark.parametrize(
    "gpu, head_dim, two_way",
    cases(
        [(gpu, head_dim, False) for gpu in FLEX_GPUS for head_dim in (64, 128, 256, 512)]
        # These are the heads of Gemma 3, and of Gemma 4's layers with a window.
        + [(gpu, head_dim, True) for gpu in FLEX_GPUS for head_dim in (128, 256)],
        quick=[("RTX 3090", 256, True), ("H100", 64, False)],
    ),
)
def test_attention_fits_the_shared_memory(emulation, gpu, head_dim, two_way):
    emulation.use(gpu, runs_kernels=False)
    batch = forest([]).padded(4096)
    attend = FlexAttention(batch, EmulatedRuntime(gpu).device).attend(0, 1024, two_way)
    qkv = [
        torch.empty(4096, heads, head_dim, dtype=torch.bfloat16, requires_grad=True)
        for heads in (8, 2, 2)
    ]
    out = attend(*qkv, 0.1, 50.0)
    torch.autograd.grad(out, qkv, torch.empty_like(out))
    templates = {source for source in journal.sources if "triton_heuristics.template" in source}
    assert {"flex_attention_backward" in source for source in templates} == {False, True}
    kernels = binaries.compiled(gpu, templates)
    assert_fit(gpu, kernels)
    assert all(kernel["tensor_cores"] for kernel in kernels)


@pytest.mark.parametrize("gpu", FLEX_GPUS)
def test_the_fused_gate_fits_the_shared_memory(gpu):
    kernels = binaries.compiled(gpu, gate_ranks=[LARGEST_RANK])
    assert_fit(gpu, kernels)
    assert all(kernel["tensor_cores"] for kernel in kernels)


@pytest.mark.parametrize("gpu", cases([(gpu,) for gpu in GPUS], quick=[("T4",)]))
def test_the_fused_softmax_compiles(gpu):
    half = "fp16" if gpu == "T4" else "bf16"
    assert_fit(gpu, binaries.compiled(gpu, softmax_dtypes=[half, "fp32"]))


@pytest.mark.parametrize(
    "gpu, quantize",
    cases(
        [(gpu, quantize) for gpu in GPUS for quantize in ("nf4", "fp8")],
        quick=[("T4", "nf4")],
    ),
)
def test_a_quantised_block_compiles(emulation, gpu, quantize):
    """A GPU without bfloat16 or FP8 refuses a kernel that so much as reads one."""
    emulation.use(gpu, runs_kernels=False)
    runtime = EmulatedRuntime(gpu)
    # On the host, PyTorch would trace the T4's attention as the CPU's.
    runtime.backend = replace(runtime.backend, attention=FlexAttention)
    backbone = NativeBackbone(replace(steps.LLAMA, n_layers=1))
    blueprint = Blueprint(backbone, runtime.dtype("auto"), steps.LORA, quantize=quantize)
    step(steps.engine_on(runtime, blueprint), packed(share=False))
    assert not graph_breaks()
    others = [source for source in journal.sources if "triton_heuristics.template" not in source]
    assert len(others) > 10
    assert_fit(gpu, binaries.compiled(gpu, others))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_t4_asks_for_the_memory_efficient_kernel(monkeypatch, head_dim):
    """That kernel is CUTLASS's, on the tensor cores. These are PyTorch's conditions for it."""
    runtime = EmulatedRuntime("T4")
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
    runtime = EmulatedRuntime("T4")
    assert choose_attention(runtime, backbone, torch.float16, tokens) is TiledAttention
