"""The Triton kernels for experts and quantised weights: results, checks and binaries."""

import json
import logging
import sys
from unittest import mock

import pytest
import torch

from model.kernels import grouped_matmul
from model.kernels.compiling import mark_dynamic
from model.layers.frozen_matmul import frozen_matmul, lora_matmul
from tests.emulated.gpus import GPUS, EmulatedRuntime
from tests.emulated.kernels import journal
from tests.support.grouped import grouped_error, quantized_problem
from tests.support.launch import execute

pytestmark = pytest.mark.emulated
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 0.015, FP16: 0.002, FP32: 1e-5}
# Idle experts come first, last and between. One ends where a tile does.
COUNTS = [0, 128, 1, 0, 150, 3, 0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def kernels_of(emulation):
    def use(gpu):
        emulation.use(gpu)
        grouped_matmul.use_gpu_kernels(EmulatedRuntime(gpu).device)
        return grouped_matmul.gpu_kernels[torch.device("cpu")]

    with mock.patch.dict(grouped_matmul.gpu_kernels, clear=True):
        yield use


@pytest.mark.parametrize(
    "gpu, dtype, stored, kind, sizes",
    [
        slow("A100", BF16, None, None, (COUNTS, 135, 70, 20)),
        ("A100", BF16, None, "nf4", (COUNTS, 70, 128, 16)),
        ("T4", FP16, None, "fp8", (COUNTS, 70, 40, 3)),
        ("H100", BF16, None, "int8", ([0, 2, 0, 1], 48, 70, 1)),
        ("H100", BF16, None, None, (COUNTS, 70, 40, 3)),
        slow("A100", FP32, BF16, None, (COUNTS, 20, 40, 3)),
        slow("T4", FP16, None, "nf4", (COUNTS, 70, 192, 8)),
        slow("A100", BF16, None, None, ([1, 0, 0, 2] * 35, 20, 20, 4)),
    ],
)
def test_the_kernels_match_a_loop(kernels_of, gpu, dtype, stored, kind, sizes):
    kernels = kernels_of(gpu)
    assert grouped_error(*sizes, dtype, stored, kind) < TOLERANCE[dtype]
    assert kernels.checked and not kernels.has_failed
    # Where PyTorch's grouped matmul is one kernel, ours only adds the update to its result.
    assert ("outer" in dict(journal.launches)) == (gpu != "H100")


@pytest.mark.parametrize(
    "gpu, dtype, kind, sizes, kernel",
    [
        ("H100", BF16, "nf4", (70, 70, 2240, 20), "few_rows"),  # two programs share each sum
        ("A100", BF16, "fp8", (130, 70, 100, 0), "few_rows"),
        ("T4", FP16, "nf4", (33, 70, 128, 3), "dequantize"),
        slow("T4", FP16, "nf4", (20, 70, 1088, 3), "few_rows"),
        slow("T4", FP16, "fp8", (1, 20, 70, 1), "few_rows"),
        slow("H100", BF16, "int8", (8, 135, 4100, 16), "few_rows"),
        slow("A100", FP32, "int8", (9, 20, 70, 3), "few_rows"),
        slow("A100", BF16, "fp8", (513, 70, 100, 0), "dequantize"),
    ],
)
@torch.no_grad()
def test_a_quantised_matmul_without_gradients(kernels_of, gpu, dtype, kind, sizes, kernel):
    kernels = kernels_of(gpu)
    x, weight, a, b, want = quantized_problem(kind, *sizes, dtype)
    got = lora_matmul(x, weight, a, b) if len(a) else frozen_matmul(x, weight)
    assert got.dtype == dtype
    assert (got - want).abs().max() < TOLERANCE[dtype] * want.abs().max()
    assert not kernels.has_failed and list(dict(journal.launches))[-1] == kernel


@torch.no_grad()
def test_one_graph_serves_few_rows_and_many(kernels_of):
    kernels = kernels_of("T4")
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lora_matmul, backend=keep, fullgraph=True)
    for rows in (20, 31, 40):
        x, weight, a, b, want = quantized_problem("int8", rows, 24, 16, 3, FP16)
        got = compiled(mark_dynamic(x, 0), weight, a, b)
        assert (got - want).abs().max() < TOLERANCE[FP16] * want.abs().max()
    assert len(graphs) == 1 and len(kernels.checked) == 2 and not kernels.has_failed


@pytest.mark.parametrize("fault", ["forgets the bias", "can't be compiled"])
def test_a_faulty_kernel_gives_way_to_pytorch(kernels_of, monkeypatch, fault):
    from model.kernels import grouped_triton

    right = grouped_triton.matmul

    class Faulty:
        def __getitem__(self, grid):
            if fault == "can't be compiled":
                raise RuntimeError("Failed to find C compiler")
            return lambda *inputs, **options: right[grid](*inputs[:7], None, *inputs[8:], **options)

    kernels = kernels_of("A100")
    warnings = []
    monkeypatch.setattr(grouped_triton, "matmul", Faulty())
    monkeypatch.setattr(logging.getLogger("shardtune"), "warning", warnings.append)
    assert grouped_error([5, 0, 9], 20, 64, 4, BF16, kind="int8") < TOLERANCE[BF16]
    assert kernels.has_failed
    (warning,) = warnings
    assert ("differ" if fault == "forgets the bias" else "C compiler") in warning


@pytest.mark.parametrize(
    "gpu, kinds",
    [
        ("RTX 3090", ["nf4"]),
        *(slow(gpu, ["few int8", "few fp8", "few nf4"]) for gpu in GPUS),
        *(slow(gpu, ["plain", "int8", "fp8", "nf4", "trained", "float32"]) for gpu in GPUS),
    ],
)
def test_the_kernels_fit_each_gpu(gpu, kinds):
    command = [sys.executable, "-m", "tests.emulated.grouped_binaries", gpu, *kinds]
    kernels = json.loads(execute(command, env={"TRITON_INTERPRET": "0"}).stdout.splitlines()[-1])
    left_to_pytorch = {"trained"} if gpu in ("H100", "B200") else set()
    assert {kernel["kind"] for kernel in kernels} == set(kinds) - left_to_pytorch
    for kernel in kernels:
        assert kernel["shared"] <= GPUS[gpu].shared_memory_per_block_optin, kernel
        # Triton uses tensor cores from Ampere on.
        is_exempt = gpu == "T4" or kernel["kind"] == "float32" or kernel["name"] == "dequantize"
        assert kernel["tensor_cores"] or is_exempt, kernel
