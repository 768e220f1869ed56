"""Chooses the attention kernel, and compiles blocks."""

from typing import Any

import numpy as np
import torch

from finetune.errors import brief, log
from finetune.runtime import Runtime
from model.args import ModelArgs
from model.batch import forest
from model.feed_forward import MixtureOfExperts
from model.masks import DenseMask, ForestMask, TiledMask
from model.transformer import Transformer

LENGTH_BUCKETS = 8  # a compiled kernel sees at most this many lengths
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}


def kernel_error(mask: type[ForestMask], args: ModelArgs, device: torch.device, dtype: torch.dtype) -> float:
    """The largest error against the dense kernel in fp32, in outputs and gradients, relative to their size."""
    ids = [np.r_[0:140, 1000 * n : 1000 * n + 60] for n in (1, 2)] + [np.arange(500, 590)]
    batch = forest([(sample, sample >= 0) for sample in ids], share=True).padded(384)
    generator = torch.Generator().manual_seed(0)
    heads = (args.n_heads, args.n_kv_heads, args.n_kv_heads, args.n_heads)
    *inputs, grad = (torch.randn(384, count, args.head_dim, generator=generator).to(device, dtype) for count in heads)
    errors = []
    for window in {100 if window else None for window in args.windows}:
        results = []
        for kind, width in ((mask, dtype), (DenseMask, torch.float32)):
            q, k, v = (x.to(width).requires_grad_() for x in inputs)
            out = kind(batch, device).attend(0, window)(q, k, v, args.head_dim**-0.5, args.attention_softcap)
            results.append([out, *torch.autograd.grad(out, (q, k, v), grad.to(width))])
        errors += [(got - want).abs().max() / want.abs().max() for got, want in zip(*results, strict=True)]
    return torch.stack(errors).max().item()


def choose_mask(runtime: Runtime, args: ModelArgs, dtype: torch.dtype) -> type[ForestMask]:
    """The device's fast kernel, if it proves itself on a small input."""
    if not runtime.compiles:
        return runtime.mask
    # Training and evaluation each compile every bucket, for every kind of layer.
    torch._dynamo.config.recompile_limit = 16 * LENGTH_BUCKETS
    try:
        error = kernel_error(runtime.mask, args, runtime.device, dtype)
        problem = None if error < _TOLERANCE[dtype] else f"its relative error is {error:.2g}"
    except Exception as failure:
        problem = brief(f"{type(failure).__name__}: {failure}")
    if not runtime.any(problem is not None):
        return runtime.mask
    log.warning(f"The fast attention kernel failed its check ({problem or 'on another rank'}). Using a slower one.")
    return TiledMask


def compile_blocks(model: Transformer, **options: Any) -> None:
    """Blocks share their compiled code. Routing between experts has no fixed shape, so it stays eager."""
    torch._dynamo.config.recompile_limit = 16 * LENGTH_BUCKETS
    block: Any
    for block in model.layers.values():
        module = block.attention if isinstance(block.feed_forward, MixtureOfExperts) else block
        module.forward = torch.compile(module.forward, dynamic=False, **options)
