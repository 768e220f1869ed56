"""The CPU. Its kernels are compiled once for this processor, and checked against PyTorch."""

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from finetune.backends import host
from finetune.backends.runtime import GIB, Backend, FullSpeed, MemoryTraits, RolloutBudget, Runtime
from finetune.errors import brief, log
from finetune.io.files import cache_root, file_digest, publish
from model.batch import forest
from model.device import Device, KernelTraits
from model.kernels.cached_step import FusedKernels
from model.kernels.cpu import decoding, operators, scans
from model.kernels.matmul import matmul
from model.kernels.recurrence import Segments
from model.kernels.segments import SegmentAttention
from model.layers.experts import SortedDispatcher, clamped_gate
from model.layers.frozen_matmul import frozen_grouped_matmul, lora_matmul
from model.layers.gate import gated_halves
from model.layers.norm import rms_norm
from model.layers.quantize import Weight, empty_codes
from model.layers.rope import Rope, rotate, rotation
from model.sample import Sample

# The compiler's flags for each instruction set that PyTorch reports.
_INSTRUCTIONS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512dq", "-mfma"]}
_FLAGS = ["-O3", "-std=c++17", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
_TOLERANCE = 1e-4

CPU = Backend(
    name="cpu",
    attention=SegmentAttention,
    kernels=KernelTraits(masks_grouped_heads=True, chunk_logits=2**23, streams_head=True),
    memory=MemoryTraits(libraries=0.55 * GIB, heap_has_gaps=True, keeps_scores=False),
    full_speed=FullSpeed(
        tokens=640, multiply_adds=0, decode_share=0.03, rows=64, flops=1e11, link=2e9
    ),
    rollouts=RolloutBudget(step_tokens=2**14, steps=60),
    auto_dtype=torch.float32,
)


@cache
def start_kernels() -> None:
    """Compiles and checks the kernels, only on Linux, where they share PyTorch's threads."""
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if not instructions or not compiler or platform.system() != "Linux":
        return
    try:
        want = _small_block()
        operators.use(_compiled([compiler, *_FLAGS, *instructions]))
        for got, plain in zip(_small_block(), want, strict=True):
            if not (got - plain).norm() <= _TOLERANCE * plain.norm():
                raise ArithmeticError("they differ from PyTorch's")
    except (OSError, ArithmeticError, subprocess.CalledProcessError) as error:
        operators.use(None)
        cause = getattr(error, "stderr", None) or error
        log.warning(
            f"The fast CPU kernels can't be used ({brief(cause)}). Using slower ones. "
            f"Set CXX to another compiler, or remove {cache_root() / 'kernels'}."
        )


def _compiled(command: list[str]) -> Path:
    """Returns the library, named by its SHA-256: loading a truncated one kills the process."""
    digest = hashlib.sha256(repr([command, platform.libc_ver()]).encode())
    sources = sorted(operators.SOURCES.glob("*.cpp"))
    for source in [*sources, *sorted(operators.SOURCES.glob("*.h"))]:
        digest.update(source.read_bytes())
    folder = cache_root() / "kernels" / digest.hexdigest()[:32]
    damaged = []
    for path in folder.glob("*.so"):
        if file_digest(path) == path.stem:
            return path
        damaged.append(path)
    if damaged:
        log.warning(f"{damaged[0]} is damaged, so the CPU's kernels are compiled again.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other ranks do the same
        built = Path(scratch, "kernels.so")
        arguments = [*command, *map(str, sources), "-o", str(built)]
        subprocess.run(arguments, check=True, capture_output=True, text=True)
        path = folder / f"{file_digest(built)}.so"
        publish(built, path)
    return path


@torch.enable_grad()
def _small_block() -> list[Tensor]:
    """Runs a small block that uses every kernel, and returns its outputs and gradient."""
    generator = torch.Generator().manual_seed(0)
    samples = [np.r_[0:70, 100:150], np.r_[0:70, 200:223], np.r_[300:311]]
    samples[0][70:110] = -1  # an image, which spans tiles of queries and exceeds its window
    batch = forest([Sample(ids, ids >= 0) for ids in samples], share=True)
    x = torch.randn(len(batch), 128, generator=generator).requires_grad_()
    weight = torch.randn(37, 64, generator=generator)
    heads = rms_norm(x, torch.linspace(0.5, 1.5, 128), 1e-5).unflatten(1, (8, 16))
    heads = rotate(heads, rotation(Rope(1e4), 16, batch.positions, torch.float32))
    attention = SegmentAttention(batch, Device(torch.device("cpu"), KernelTraits()))
    inputs = heads[:, :4], heads[:, 4:6], heads[:, 6:], 0.25, 3.0
    attended = attention.attend(0, 90)(*inputs) + attention.attend(0, 30, two_way=True)(*inputs)
    out = gated_halves(attended.flatten(1), "silu")
    (grad,) = torch.autograd.grad(out.square().sum(), x)
    narrow = weight.bfloat16()  # other kernels multiply this, in each of its two layouts
    matmuls = [matmul(grad[:, 64:], right) for right in (weight, narrow, narrow.T.contiguous().T)]
    matmuls += _small_decoding(generator)
    return [out.detach(), grad, *matmuls, *_small_experts(generator), *_small_scans(generator)]


@torch.no_grad()
def _small_decoding(generator: torch.Generator) -> list[Tensor]:
    """Multiplies a few rows by an adapted weight in each of its formats."""
    shapes = (11, 128), (37, 128), (3, 128), (37, 3)
    x, matrix, a, b = (torch.randn(shape, generator=generator) for shape in shapes)
    weights = [Weight(matrix), Weight(matrix.bfloat16())]
    for kind in ("int8", "fp8", "nf4"):
        codes, scales = empty_codes(kind, 37, 128, torch.float32)
        codes.view(torch.uint8).random_(generator=generator)
        weights.append(Weight(codes, scales.uniform_(generator=generator), kind))
    return [lora_matmul(x, weight, a, b) for weight in weights]


def _small_experts(generator: torch.Generator) -> list[Tensor]:
    """Runs four experts, of which one is idle, and returns their output and gradients."""
    shapes = (50, 40), (4, 3, 40), (4, 70, 3), (50, 2)
    trained = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    x, a, b, shares = trained
    weight = Weight(torch.randn(4 * 70, 40, generator=generator).bfloat16())
    bias = torch.randn(4, 70, generator=generator)
    dispatcher = SortedDispatcher(torch.randint(1, 4, (50, 2), generator=generator), 4)
    rows = frozen_grouped_matmul(dispatcher.dispatch(x), weight, dispatcher.ends, a, b, bias)
    out = dispatcher.combine(clamped_gate(rows[:, :64], 1.7, 7.0), shares)
    return [out.detach(), *torch.autograd.grad(out.square().sum(), trained)]


def _small_scans(generator: torch.Generator) -> list[Tensor]:
    """Runs a convolution and the delta rule on a stem of three tokens and two branches of three.

    Returns the output, the last state and the gradients.
    """
    x = torch.randn(9, 128, generator=generator).requires_grad_()
    first = torch.randn(1, 1, 32, 32, generator=generator).requires_grad_()
    weight = torch.randn(128, 3, generator=generator) / 4
    host = Device(torch.device("cpu"), KernelTraits())
    if operators.loaded:
        segments = Segments([3, 3, 3], [0, 1, 1], 0, [], 3, host)
        mixed, _ = scans.convolution(segments, None, x, weight, None, applies_silu=True)
    else:
        rows = F.pad(torch.cat([x[:6], x[1:3], x[6:]]).T, (2, 0))
        sums = F.conv1d(rows, weight[:, None], groups=128).T
        mixed = F.silu(torch.cat([sums[:6], sums[8:]]))
    q, k, v, gates = mixed[:, None].split(32, -1)
    g = -gates[..., 0].abs()
    beta = gates[..., 1].sigmoid()
    if operators.loaded:
        segments = Segments([3, 3, 3], [1, 2, 2], 1, [4], 3, host)
        out, last = scans.delta_rule(segments, first, True, q, k, v, g, beta)
    else:
        q = F.normalize(q, dim=-1) / 32**0.5
        k = F.normalize(k, dim=-1)
        states = [first[0, 0]]  # and then the one after each token
        for token, parent in enumerate([0, 1, 2, 3, 4, 5, 3, 7, 8]):
            state = states[parent] * g[token].exp()
            states.append(state + k[token].T * beta[token] * (v[token] - k[token] @ state))
        out = q @ torch.stack(states[1:])
        last = states[-1][None, None]
    assert last is not None
    grads = torch.autograd.grad(out.square().sum() + last.square().sum(), (x, first))
    return [out.detach(), last.detach(), *grads]


class CpuRuntime(Runtime):
    backend = CPU

    def start(self, store: dist.Store | None) -> torch.device:
        host.keep_freed_memory()
        start_kernels()
        self.join(store)
        return torch.device("cpu")

    def widens_as_it_multiplies(self) -> bool:
        return operators.loaded is not None

    def decode_kernels(self, dtype: torch.dtype) -> FusedKernels | None:
        return decoding.KERNELS if operators.loaded and dtype == torch.float32 else None
