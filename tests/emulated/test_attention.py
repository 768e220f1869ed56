"""FlexAttention's generated kernels, forward and backward, against the dense kernel."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from finetune.engine.self_checks import kernel_error
from model.backbone import AttentionShape
from model.kernels import cuda_attention
from model.kernels.cuda_attention import FlexAttention
from tests.emulated.gpus import EmulatedRuntime

pytestmark = pytest.mark.emulated
TREE = AttentionShape(n_heads=2, n_kv_heads=1, head_dim=16)
TOLERANCE = {torch.bfloat16: 0.02, torch.float16: 0.003}


def error_of(emulation, shape, dtype=torch.float16, gpu="H100"):
    emulation.use(gpu)
    backbone = SimpleNamespace(n_layers=1, attention_shape=lambda layer: shape)
    return kernel_error(FlexAttention, backbone, EmulatedRuntime(gpu).device, dtype)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "features, dtype",
    [
        ({}, torch.bfloat16),
        ({"window": 100, "softcap": 2.0, "has_sinks": True}, torch.float16),
        slow({}, torch.float16),
        slow({"window": 100}, torch.bfloat16),
        slow({"softcap": 2.0}, torch.bfloat16),
        slow({"has_sinks": True}, torch.bfloat16),
    ],
)
def test_the_kernels_match_the_dense_one(emulation, features, dtype):
    assert error_of(emulation, replace(TREE, **features), dtype) < TOLERANCE[dtype]


@pytest.mark.slow
def test_the_small_tiles_of_a_wide_head_match_too(emulation):
    shape = replace(TREE, head_dim=256, window=100)
    assert error_of(emulation, shape, gpu="RTX 3090") < TOLERANCE[torch.float16]


@pytest.mark.slow
def test_the_kernels_match_behind_a_trunk(emulation):
    emulation.use("H100")
    backbone = SimpleNamespace(n_layers=1, attention_shape=lambda _: replace(TREE, window=100))
    device = EmulatedRuntime("H100").device
    error = kernel_error(FlexAttention, backbone, device, torch.float16, behind_a_trunk=True)
    assert error < TOLERANCE[torch.float16]


def test_a_broken_mask_rule_is_seen(emulation, monkeypatch):
    monkeypatch.setattr(cuda_attention, "sees", lambda query, key, *_: key <= query)
    assert error_of(emulation, TREE) > 10 * TOLERANCE[torch.float16]
