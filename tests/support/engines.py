"""Engines on small random models, and samples to run through them."""

from dataclasses import replace

import numpy as np
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.batching.scheduler import BatchSchedule
from finetune.engine.loading import build_engine
from finetune.objectives.sft import Supervised
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention
from model.layers.rope import Rope
from model.lora import LoraArgs
from model.native.args import ExpertArgs, ModelArgs
from model.native.backbone import NativeBackbone
from model.sample import Sample

ARGS = ModelArgs(32, 2, 16, 48, 4, 2, 1e-5, 50, Rope(1e4))
VARIANTS = {
    "dense": ARGS,
    "window": replace(ARGS, windows=(7, None)),
    "moe": replace(ARGS, experts=ExpertArgs(3, 2, 24)),
    "softcap": replace(ARGS, attention_softcap=2.0, logit_softcap=3.0, activation="gelu_tanh"),
}


def random_samples(seed, count=8, longest=60):
    """Samples that branch anywhere: with copies, prefixes of others, and separate trees."""
    rng, samples = np.random.default_rng(seed), []
    for _ in range(count):
        stem = samples[rng.integers(len(samples))].ids if samples else np.zeros(0, np.int64)
        tokens = np.concatenate(
            [
                stem[: rng.integers(len(stem) + 2)],
                rng.integers(0, 50, rng.choice([0, 1, rng.integers(longest)])),
            ]
        )
        tokens = tokens if len(tokens) > 1 else rng.integers(0, 50, 2)
        is_target = rng.random(len(tokens)) < 0.5
        is_target[-1] = True
        samples.append(Sample(tokens, is_target))
    return samples


def engine_for(args, backend=CpuRuntime.backend, **settings):
    runtime = CpuRuntime()
    runtime.backend = backend
    runtime.device = replace(runtime.device, traits=backend.kernels)
    attention = DenseAttention if settings.get("static_shapes") else backend.attention
    settings = Settings(
        **{"layout": Layout(), "attention": attention, "max_tokens": 1024, **settings}
    )
    blueprint = Blueprint(NativeBackbone(args), torch.float32, LoraArgs(3, 1.5))
    engine = build_engine(blueprint, runtime, settings)
    generator = torch.Generator().manual_seed(0)
    for name, info in blueprint.parameters.items():
        centre = len(info.shape) == 1
        engine.load_tensor(name, torch.randn(info.shape, generator=generator) * 0.2 + centre)
    return engine


def loss_and_gradients(engine, batch):
    engine.roots[0].zero_grad()
    scale = 1 / batch.target_weight.sum()
    loss = engine.train(BatchSchedule([batch]), Supervised(), scale)[:, 0] * scale
    own = {name: parameter.grad for name, parameter in engine.trainable.items()}
    return {"loss": loss} | dict(engine.full_state_dict(own))


def summed_loss(engine, batch):
    return engine.evaluate(BatchSchedule([batch]), Supervised())[0][0]
