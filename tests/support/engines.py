"""Engines on small random models, and samples to run through them."""

from dataclasses import replace

import numpy as np
import torch

from finetune.backends.runtime import Runtime
from finetune.parallel.engine import Engine, Settings
from finetune.parallel.layout import Layout
from model.args import LoraArgs
from model.blueprint import Blueprint
from model.layers.rope import Rope
from model.native.args import Experts, ModelArgs

ARGS = ModelArgs(32, 2, 16, 48, 4, 2, 1e-5, 50, Rope(1e4))
VARIANTS = {
    "dense": ARGS,
    "window": replace(ARGS, windows=(7, None)),
    "moe": replace(ARGS, experts=Experts(3, 2, 24)),
    "softcap": replace(ARGS, attention_softcap=2.0, logit_softcap=3.0, activation="gelu_tanh"),
}


def random_samples(seed, count=8, longest=60):
    """Samples that branch off each other anywhere: with copies, prefixes of others, and separate trees."""
    rng, samples = np.random.default_rng(seed), []
    for _ in range(count):
        stem = samples[rng.integers(len(samples))][0] if samples else np.zeros(0, np.int64)
        tokens = np.concatenate(
            [
                stem[: rng.integers(len(stem) + 2)],
                rng.integers(0, 50, rng.choice([0, 1, rng.integers(longest)])),
            ]
        )
        tokens = tokens if len(tokens) > 1 else rng.integers(0, 50, 2)
        is_target = rng.random(len(tokens)) < 0.5
        is_target[-1] = True
        samples.append((tokens, is_target))
    return samples


def engine_for(args, **settings):
    engine = Engine(
        Blueprint(args, torch.float32, LoraArgs(3, 1.5)),
        Runtime(),
        Layout(),
        Settings(**{"pack_size": 1024, **settings}),
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in engine.parameters.items():
        engine.put(
            name, torch.randn(parameter.shape, generator=generator) * 0.2 + (parameter.ndim == 1)
        )
    return engine


def loss_and_gradients(engine, batch):
    engine.roots[0].zero_grad()
    loss = engine.train([batch], 1 / batch.target_weight.sum()) / batch.target_weight.sum()
    return {"loss": loss} | {name: parameter.grad for name, parameter in engine.trainable.items()}
