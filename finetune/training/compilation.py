"""Decides what a run compiles, from whether the work that it has left would repay the wait.

Every constant here is an estimate, from counted launches and bytes. None was timed on a GPU.
"""

from dataclasses import dataclass

import torch

from finetune.backends.runtime import Runtime
from finetune.config.schema import Config
from finetune.errors import log
from finetune.planning.plan import USABLE, Plan
from finetune.planning.workload import Workload

_SECONDS_PER_BLOCK = 40.0  # to compile and check each kind of block
_SECONDS_PER_ATTENTION = 20.0  # the same for FlexAttention alone, for each shape of its heads
_UNLISTED_PEAK = 100e12  # FLOP/s, of a GPU that the table lacks
_MATMUL_SHARE = 0.5  # of the peak, in compiled blocks
_DENSE_ATTENTION_SHARE = 0.15  # of the peak, in the kernel that needs no compiling
# Eager blocks take this much longer on the GPU, for their passes through memory.
_EAGER_EXTRA = 0.3
_QUANTIZED_EAGER_EXTRA = 0.8
_SAVED_LAUNCH_SECONDS = 2e-3  # of the host's, for a block and a micro-batch: 200 at 10 µs
_EAGER_TEMPORARIES = 0.3  # of a block's activations, beyond those that a plan counts
_EAGER_DEQUANTIZED_COPIES = 2  # of the largest weight, beyond the one that a plan counts


@dataclass(frozen=True)
class Compilation:
    """What is worth compiling. The device and the model may still rule either out."""

    blocks: bool = True
    attention: bool = True


def worth_compiling(
    config: Config, workload: Workload, steps_done: int, runtime: Runtime
) -> Compilation:
    """Resolves `compile: auto` for the steps that remain, and logs it if they are too few."""
    plan = workload.plan
    if config.compile != "auto" or not can_compile_blocks(plan) or not plan.backend.compiles:
        return Compilation()
    steps = workload.steps - steps_done
    tokens = workload.computed_tokens * steps / workload.steps
    peak = (runtime.peak_flops() or _UNLISTED_PEAK) * plan.layout.world

    blueprint = plan.blueprint
    backbone = blueprint.backbone
    layers = range(backbone.n_layers)
    shapes = [backbone.attention_shape(layer) for layer in layers]
    costs = blueprint.block_costs(plan.static_shapes)
    # The first block compiles apart, since its input needs no gradient.
    wait = _SECONDS_PER_BLOCK * (len(set(zip(shapes, costs, strict=True))) + 1)
    matmul_seconds = blueprint.flops(tokens, targets=0, pairs=0) / (_MATMUL_SHARE * peak)
    extra = _QUANTIZED_EAGER_EXTRA if blueprint.quantize else _EAGER_EXTRA
    block_runs = steps * workload.forecast.most_microbatches * len(layers) / plan.layout.pipeline
    # The host launches while the GPU works, so the slower of the two sets the pace.
    saving = max(extra * matmul_seconds, block_runs * _SAVED_LAUNCH_SECONDS - matmul_seconds)
    spare = USABLE * runtime.capacity() - plan.in_training
    spare -= _EAGER_TEMPORARIES * max(map(plan.kept_by_block, layers))
    if blueprint.quantize:
        spare -= _EAGER_DEQUANTIZED_COPIES * plan.copies.widened
    if saving >= wait or spare < 0:  # compiled blocks also need less memory
        return Compilation()
    log.info(
        f"Not compiling the blocks: by estimate it would take {wait:.0f} s, and save "
        f"{saving:.0f} s of this short run. compile: true compiles them anyway."
    )

    # Without FlexAttention, every query meets every key of its micro-batch.
    dense_flops = plan.flops(tokens=0, targets=0, pairs=tokens * plan.most_keys)
    dense_seconds = dense_flops / (_DENSE_ATTENTION_SHARE * peak)
    attention_wait = _SECONDS_PER_ATTENTION * len(set(shapes) - {None})
    needs_flex = dense_seconds >= attention_wait or _dense_attention_bytes(plan) > spare
    return Compilation(blocks=False, attention=needs_flex)


def _dense_attention_bytes(plan: Plan) -> float:
    """Returns what the memory-efficient kernel keeps beyond the plan: masks, and repeated keys."""
    backbone = plan.blueprint.backbone
    shapes = [backbone.attention_shape(layer) for layer in range(backbone.n_layers)]
    widths = [2 * shape.n_heads * shape.head_dim if shape else 0 for shape in shapes]
    repeated = sum(widths[plan.recomputed_blocks :]) + max(widths)
    masks = 2 * len({shape.window for shape in shapes if shape})  # in float16 too
    microbatches = max(1 + plan.trunks.waiting / plan.tokens, plan.layout.pipeline)
    numbers = microbatches * plan.most_keys * (repeated + masks * plan.tokens)
    return numbers * plan.blueprint.dtype.itemsize


def can_compile_blocks(plan: Plan) -> bool:
    """Returns whether the blocks take padding, and hold only dtypes that the device compiles."""
    blueprint = plan.blueprint
    if plan.backend.lacks_bfloat16:
        held = {info.dtype for info in blueprint.parameters.values() if info.layer is not None}
        if torch.bfloat16 in held | {blueprint.dtype}:
            return False
    return blueprint.backbone.uses_our_attention
