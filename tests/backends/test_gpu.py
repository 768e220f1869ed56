"""The CUDA path against the CPU, offline. `make gpu-check` runs these."""

from dataclasses import replace

import pytest
import torch

from finetune.backends.cuda import CudaRuntime
from finetune.parallel.self_checks import kernel_error
from model.kernels.flex import FlexAttention
from model.native.backbone import NativeBackbone
from tests.support.engines import VARIANTS
from tests.support.launch import metric, run_cases

pytestmark = pytest.mark.gpu
CASES = {
    "plain": ("llama", {}),
    "eager": ("llama", {"compile": False, "checkpoint": False}),
    "moe": ("mixtral", {}),
    "softcap": ("gemma2", {}),
    "nf4": ("llama", {"quantize": "nf4"}),
    "dora": ("llama", {"lora__dora": True}),
    "full": ("llama", {"lora__enable": False, "optim__lr": 3e-4}),
}


@pytest.mark.parametrize("variant", ["dense", "window", "softcap"])
def test_flex_attention_matches_the_dense_kernel(variant):
    backbone = NativeBackbone(replace(VARIANTS[variant], head_dim=128))
    assert kernel_error(FlexAttention, backbone, CudaRuntime().device, torch.float16) < 1e-2


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("auto", 3e-2), ("float16", 1e-2)])
@pytest.mark.parametrize("name", CASES)
def test_training_matches_the_cpu(zoo, tmp_path, name, dtype, tolerance):
    (family, keys), ranks = CASES[name], min(torch.cuda.device_count(), 2)
    common = dict(model=zoo.hf(family), sample_prompts=["green"], sample_max_tokens=3, quiet=True)
    run_cases(1, [zoo.config(tmp_path / "cpu", **common, **keys, num_microbatches=2)])
    run_cases(
        ranks,
        [
            zoo.config(
                tmp_path / "cuda",
                **common,
                **keys,
                num_microbatches=2 // ranks,
                device="cuda",
                dtype=dtype,
            )
        ],
        env={},
    )
    for key, kind in (("loss", "train"), ("grad_norm", "train"), ("eval_loss", "eval")):
        assert metric(tmp_path / "cuda", key, kind) == pytest.approx(
            metric(tmp_path / "cpu", key, kind), rel=tolerance
        )
