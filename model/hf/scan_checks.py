"""Compares a model's tuned scans with their plain forms, on the device and on a tree.

The proof runs on the host, where only the plain forms do. A tree also sends gradients through a
scan's first and last states, which few other programs ask of those kernels.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from model.batch import forest
from model.hf import scans
from model.kernels.recurrence import ForestRecurrence

_TOLERANCE = 5e-2  # of a norm: the kernels round to 16 bits, or to TF32
_HEADS = 4
_WIDTH = 64


def _arguments(name: str, tokens: int, random: Any) -> tuple[list[Tensor], dict[str, Any]]:
    by_head = (1, tokens, _HEADS)
    if name == "causal_conv1d_fn":
        return [random(1, tokens, _WIDTH).mT, random(_WIDTH, 4)], {"activation": "silu"}
    if name == "mamba2_chunk_scan":
        x = random(*by_head, _WIDTH)
        b = random(1, tokens, 1, _WIDTH)
        c = random(1, tokens, 1, _WIDTH)
        a = -0.05 * random(_HEADS).float().exp()
        return [x, random(*by_head), a, b, c], {"chunk_size": 64, "dt_softplus": True}
    decays = (*by_head, _WIDTH) if name == "chunk_kimi_delta_attention" else by_head
    q, k, v = (random(*by_head, _WIDTH) for _ in range(3))
    g = -0.05 * random(*decays).float().exp()
    return [q, k, v, g, random(*by_head).sigmoid()], {"use_qk_l2norm_in_kernel": True}


def _on_a_tree(name: str, function: Any, place: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The output and the gradients."""
    samples = [np.r_[0:70, 100:120], np.r_[0:70, 200:280]]
    batch = forest([(ids, ids >= 0) for ids in samples], share=True)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(place, dtype)

    inputs, options = _arguments(name, len(batch), random)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    recurrence = ForestRecurrence(batch.end, batch.positions)
    out = scans.FOLLOWERS[name](function, recurrence, *inputs, **options)
    out = (out[0] if isinstance(out, tuple) else out).float()
    gradients = torch.autograd.grad(out, inputs, random(*out.shape).float())
    return [out.detach(), *(gradient.float() for gradient in gradients)]


@torch.enable_grad()
def _problem(name: str, tuned: Any, place: torch.device, dtype: torch.dtype) -> str | None:
    try:
        got = _on_a_tree(name, tuned, place, dtype)
    except Exception as failure:  # whatever a kernel raises of this device or these inputs
        return f"{type(failure).__name__}: {failure}"
    want = _on_a_tree(name, inspect.unwrap(tuned), place, dtype)
    errors = [(ours - plain).norm() / plain.norm() for ours, plain in zip(got, want, strict=True)]
    error = torch.stack(errors).max().item()
    return None if error <= _TOLERANCE else f"the relative error is {error:.2g}"


def drop_wrong_scans(model: nn.Module, place: torch.device, dtype: torch.dtype) -> list[str]:
    """Puts the plain form in the place of each that fails, and returns what was wrong."""
    problems = []
    for module, name in scans.functions_of(model):
        tuned = getattr(module, name).__wrapped__
        if scans.has_tuned_kernel(name) and (problem := _problem(name, tuned, place, dtype)):
            scans.wrap(module, name, inspect.unwrap(tuned))
            problems.append(f"{name}: {problem}")
    return problems
