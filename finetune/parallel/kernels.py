"""Chooses the attention kernel, and compiles blocks."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from finetune.backends.runtime import Runtime
from finetune.errors import brief, log
from model.batch import forest
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention, ForestAttention, TiledAttention
from model.native.args import ModelArgs
from model.native.feed_forward import MixtureOfExperts
from model.native.transformer import Transformer

LENGTH_BUCKETS = 8  # a compiled kernel sees at most this many lengths
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}


def kernel_error(
    mask: type[ForestAttention], args: ModelArgs, device: torch.device, dtype: torch.dtype
) -> float:
    """The largest error against the dense kernel in fp32, in outputs and gradients, relative to their size."""
    ids = [np.r_[0:140, 1000 * n : 1000 * n + 60] for n in (1, 2)] + [np.arange(500, 590)]
    batch = forest([(sample, sample >= 0) for sample in ids], share=True).padded(384)
    generator = torch.Generator().manual_seed(0)
    heads = (args.n_heads, args.n_kv_heads, args.n_kv_heads, args.n_heads)
    *inputs, grad = (
        torch.randn(384, count, args.head_dim, generator=generator).to(device, dtype)
        for count in heads
    )
    errors = []
    for window in {100 if window else None for window in args.windows}:
        results = []
        for kind, width in ((mask, dtype), (DenseAttention, torch.float32)):
            q, k, v = (x.to(width).requires_grad_() for x in inputs)
            out = kind(batch, device).attend(0, window)(
                q, k, v, args.head_dim**-0.5, args.attention_softcap
            )
            results.append([out, *torch.autograd.grad(out, (q, k, v), grad.to(width))])
        errors += [
            (got - want).abs().max() / want.abs().max() for got, want in zip(*results, strict=True)
        ]
    return torch.stack(errors).max().item()


def choose_mask(runtime: Runtime, args: ModelArgs, dtype: torch.dtype) -> type[ForestAttention]:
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
    if not runtime.max_over_ranks(problem is not None):
        return runtime.mask
    log.warning(
        f"The fast attention kernel failed its check ({problem or 'on another rank'}). Using a slower one."
    )
    return TiledAttention


def compile_blocks(model: Transformer, **options: Any) -> None:
    """Blocks share their compiled code. Routing between experts has no fixed shape, so it stays eager."""
    torch._dynamo.config.recompile_limit = 16 * LENGTH_BUCKETS
    block: Any
    for block in model.layers.values():
        module = block.attention if isinstance(block.feed_forward, MixtureOfExperts) else block
        module.forward = torch.compile(module.forward, dynamic=False, **options)


def _miniature(blueprint: Blueprint) -> Blueprint:
    """Two blocks of the real widths, and nothing left to chance: no expert is passed over, and no input dropped."""
    args, lora = blueprint.args, blueprint.lora
    if args.experts:
        args = replace(args, experts=replace(args.experts, count=args.experts.per_token))
    if lora and lora.dropout:
        lora = replace(lora, dropout=1e-9)
    args = replace(args, n_layers=2, vocab_size=256, windows=tuple(dict.fromkeys(args.windows)))
    return replace(blueprint, args=args, lora=lora, trained_rows=range(0))


def compiled_error(
    blueprint: Blueprint, mask: type[ForestAttention], device: torch.device, length: int
) -> float:
    """The largest relative error of compiled blocks against eager ones, in their output and gradients."""
    model = _miniature(blueprint).build().to_empty(device=device)
    model.last_block_on_targets = False
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            parameter.data.random_(0, 8)
        elif parameter.ndim == 1:
            parameter.data.normal_(1, 0.1)
        else:
            parameter.data.normal_(0, 0.02)
    tokens = np.arange(length + 1) % 256
    batch = forest([(tokens, tokens >= 0)])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def output_and_gradients() -> list[torch.Tensor]:
        logits = model(batch.to(device), mask(batch, device), None, True)
        return [
            logits,
            *torch.autograd.grad(logits.square().sum() / length, trained, materialize_grads=True),
        ]

    eager = output_and_gradients()
    compile_blocks(model)
    pairs = zip(output_and_gradients(), eager, strict=True)
    return (
        torch.stack([(got - want).norm() / want.norm().clamp_min(1e-20) for got, want in pairs])
        .max()
        .item()
    )


def compiles_correctly(
    blueprint: Blueprint, runtime: Runtime, mask: type[ForestAttention], length: int
) -> bool:
    try:
        error = compiled_error(blueprint, mask, runtime.device, length)
        problem = (
            None if error < _TOLERANCE[blueprint.dtype] else f"their relative error is {error:.2g}"
        )
    except Exception as failure:
        problem = brief(f"{type(failure).__name__}: {failure}")
    if not runtime.max_over_ranks(problem is not None):
        return True
    log.warning(
        f"Compiled blocks failed their check ({problem or 'on another rank'}). Training without compiling."
    )
    return False
