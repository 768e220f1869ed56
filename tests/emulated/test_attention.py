"""FlexAttention's generated kernels, forward and backward, against the dense kernel."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu.fallbacks import graph_count
from finetune.engine.self_checks import kernel_error
from model.backbone import AttentionShape
from model.images import ImageRules
from model.kernels import cuda_attention
from model.kernels.cuda_attention import BLOCK, FlexAttention
from tests.emulated.gpus import EmulatedRuntime
from tests.emulated.kernels import journal
from tests.support import two_way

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


@pytest.mark.parametrize("window", [33, slow(None)])
def test_one_graph_attends_both_ways_in_images_at_every_length(emulation, window):
    emulation.use("H100")
    device = EmulatedRuntime("H100").device
    for name, blocks in (("adjacent images", 2), ("long images", 5)):
        tree = two_way.TREES[name]
        batch = tree.batch().padded(blocks * BLOCK)
        attend = FlexAttention(batch, device).attend(0, window, two_way=True)
        scaled = partial(attend, scale=two_way.SCALE, softcap=None)
        error = two_way.worst_error(tree, window, scaled, len(batch), (2, 1), torch.float16)
        assert error < TOLERANCE[torch.float16]
    assert sum("flex_attention_backward" in name for name, _ in journal.launches) >= 2
    assert graph_count() == 1


@pytest.mark.slow
def test_the_check_of_the_two_way_mask_passes_behind_a_trunk(emulation):
    emulation.use("A100")
    backbone = SimpleNamespace(n_layers=1, attention_shape=lambda _: replace(TREE, window=100))
    images = ImageRules(placeholder=0, two_way_in_window=True)
    device = EmulatedRuntime("A100").device
    error = kernel_error(FlexAttention, backbone, device, torch.bfloat16, True, images)
    assert error < TOLERANCE[torch.bfloat16]


def test_a_broken_mask_rule_is_seen(emulation, monkeypatch):
    monkeypatch.setattr(cuda_attention, "sees", lambda query, key, *_: key <= query)
    assert error_of(emulation, TREE) > 10 * TOLERANCE[torch.float16]
