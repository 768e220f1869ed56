"""One training step on fixed random weights, and the same step on the plain path."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from finetune.backends.cpu import CpuRuntime
from finetune.batching.prefix_tree import SortedSamples, in_order, keeping_trunks, subtrees
from finetune.batching.scheduler import BatchSchedule, schedule_of
from finetune.engine.engine import Engine
from finetune.engine.loading import build_engine
from finetune.objectives.sft import Supervised
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from model.batch import forest
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention
from model.layers.quantize import quantize
from model.parameters import Role
from model.sample import Sample

PACK_SIZE = 384  # takes the samples, even unshared
_BRANCH_TOKENS = 100
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05, torch.float16: 0.01}
# An FP8 product rounds its input to three bits of mantissa, which is an error of 3% in each.
FP8_TOLERANCE = 0.2


def samples(seed: int = 0) -> list[Sample]:
    """A prefix that crosses a block of the mask, two branches, and a sample apart."""
    random = np.random.default_rng(seed)
    stem, first, second, apart = (random.integers(3, 50, size) for size in (135, 30, 35, 40))
    return [Sample(ids, ids >= 0) for ids in (np.r_[stem, first], np.r_[stem[:130], second], apart)]


def fill(engine: Engine) -> None:
    """With the same values in every dtype and layout."""
    blueprint = engine.blueprint
    generator = torch.Generator().manual_seed(0)
    values: dict[str, Tensor] = {}
    for name, info in blueprint.parameters.items():
        if info.role is Role.SCALES:
            assert blueprint.quantize
            codes, scales, _ = quantize(blueprint.quantize, values[info.source])
            assert scales is not None
            values[info.source] = codes
            values[name] = scales
            continue
        shape = blueprint.backbone.shapes.get(name, info.shape)
        random = torch.randn(shape, generator=generator) * 0.1 + (len(shape) == 1)
        values[name] = random.bfloat16().to(torch.float32 if info.trains else torch.bfloat16)
    for name, whole in values.items():
        if engine.holds(name):
            engine.load_tensor(name, whole)


def packed(seeds: Sequence[int] = (0,), share: bool = True) -> BatchSchedule:
    """A pass for each seed's samples."""
    return BatchSchedule([forest(samples(seed), share) for seed in seeds])


def behind_trunks(seeds: Sequence[int] = (0,)) -> BatchSchedule:
    """The same samples, with each prefix in a pass of its own."""
    own = [sample for seed in seeds for sample in samples(seed)]
    cuts = keeping_trunks(subtrees(SortedSamples.of(own, share=True)), _BRANCH_TOKENS)
    passes = schedule_of(list(in_order(cuts)), own, share=True)
    assert len(passes.trunks) == len(seeds)
    return passes


def train(engine: Engine, passes: BatchSchedule) -> Tensor:
    """Leaves the gradients, and returns this rank's loss."""
    engine.clear_gradients()
    scale = engine.runtime.device.upload(torch.ones(1))[0]
    return engine.train(passes, Supervised(), scale)[:, 0].sum()


def step(engine: Engine, passes: BatchSchedule) -> dict[str, Tensor]:
    """The loss and the gradients, on rank 0's host."""
    loss = engine.runtime.sum_over_ranks(train(engine, passes))
    gradients = {}
    for name, parameter in engine.trainable.items():
        assert parameter.grad is not None
        gradients[name] = parameter.grad
    return {"loss": loss.cpu()} | dict(engine.full_state_dict(gradients))


def plain_step(blueprint: Blueprint, seeds: Sequence[int] = (0,)) -> dict[str, Tensor]:
    """In float32 on the CPU. Nothing is joined, stacked, shared or compiled."""
    settings = Settings(Layout(), DenseAttention, PACK_SIZE, static_shapes=True)
    engine = build_engine(replace(blueprint, dtype=torch.float32), CpuRuntime(), settings)
    fill(engine)
    return step(engine, packed(seeds, share=False))


def worst_error(got: dict[str, Tensor], want: dict[str, Tensor]) -> float:
    """Of any one tensor, as a share of its norm."""
    assert got.keys() == want.keys() and len(want) > 1
    errors = [(got[name] - want[name]).norm() / want[name].norm() for name in want]
    return torch.stack(errors).max().item()
