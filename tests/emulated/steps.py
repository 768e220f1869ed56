"""One training step through a card's kernels, against the plain path in float32.

As a module, it runs the layouts that it is given on torchrun's ranks.
"""

import json
import sys
from dataclasses import replace

import numpy as np
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.backends.launch import on_every_rank
from finetune.parallel.building import build_engine
from finetune.parallel.layout import Layout
from finetune.parallel.passes import Passes
from finetune.parallel.settings import Settings
from finetune.training.objectives.supervised import Supervised
from model.args import LoraArgs
from model.batch import forest
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention
from model.layers.quantize import quantize
from model.layers.rope import Rope
from model.native.args import Experts, ModelArgs
from model.native.backbone import NativeBackbone
from model.parameters import Role
from tests.emulated.cards import CardRuntime

LLAMA = ModelArgs(64, 2, 16, 128, 4, 2, 1e-5, 50, Rope(1e4))
MODELS = {
    "llama": LLAMA,
    "gemma": replace(
        LLAMA,
        block="sandwich",
        qk_norm=True,
        attention_softcap=2.0,
        windows=(40,),
        activation="gelu_tanh",
    ),
    # Every expert is chosen, so that rounding can't change the routing.
    "experts": replace(LLAMA, experts=Experts(2, 2, 64)),
}
LORA = LoraArgs(4, 1.5)
TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01}


def samples(seed=0):
    """A prefix that crosses a block of the mask, two branches, and a sample apart."""
    random = np.random.default_rng(seed)
    stem, first, second, apart = (random.integers(3, 50, size) for size in (135, 30, 35, 40))
    return [(ids, ids >= 0) for ids in (np.r_[stem, first], np.r_[stem[:130], second], apart)]


def fill(engine):
    """With the same values in every dtype and layout."""
    blueprint = engine.blueprint
    generator = torch.Generator().manual_seed(0)
    values = {}
    for name, info in blueprint.parameters.items():
        if info.role is Role.SCALES:
            values[info.source], values[name], _ = quantize(blueprint.quantize, values[info.source])
            continue
        shape = blueprint.backbone.shapes.get(name, info.shape)
        random = torch.randn(shape, generator=generator) * 0.1 + (len(shape) == 1)
        values[name] = random.bfloat16().to(torch.float32 if info.trains else torch.bfloat16)
    for name, whole in values.items():
        if engine.holds(name):
            engine.put(name, whole)


def step(engine, batches):
    """The loss and the gradients, on rank 0."""
    engine.clear_gradients()
    loss = engine.train(Passes(batches, []), Supervised(), torch.tensor(1.0))[:, 0].sum()
    gradients = {name: parameter.grad for name, parameter in engine.trainable.items()}
    return {"loss": engine.runtime.sum_over_ranks(loss)} | dict(engine.wholes(gradients))


def plain_step(blueprint, seeds=(0,)):
    """Nothing is joined, stacked, shared or compiled."""
    settings = Settings(Layout(), DenseAttention, 384, static_shapes=True)
    engine = build_engine(replace(blueprint, dtype=torch.float32), CpuRuntime(), settings)
    fill(engine)
    return step(engine, [forest(samples(seed)) for seed in seeds])


def engine_on(runtime, blueprint, layout=None, **settings):
    settings = {"pack_size": 256, "compile": True, **settings}
    attention = runtime.backend.attention
    engine = build_engine(blueprint, runtime, Settings(layout or Layout(), attention, **settings))
    fill(engine)
    return engine


def worst_error(got, want):
    assert got.keys() == want.keys() and len(want) > 1
    errors = [(got[name] - want[name]).norm() / want[name].norm() for name in want]
    return torch.stack(errors).max().item()


def graph_breaks():
    return list(torch._dynamo.utils.counters["graph_break"])


def on_ranks(store):
    from tests.emulated.inductor import Emulation
    from tests.emulated.kernels import journal

    emulation = Emulation()
    runtime = CardRuntime("H100", store)
    results = {}
    for case in sys.argv[1:]:
        axis, model, dtype, quantization = case.split(":")
        emulation.use("H100")
        backbone = NativeBackbone(MODELS[model])
        blueprint = Blueprint(backbone, getattr(torch, dtype), LORA, quantize=quantization or None)
        layout = Layout(runtime.world, **({} if axis == "shard" else {axis: runtime.world}))
        seeds = (0, 1) if axis in ("shard", "pipeline") else (0,)
        own_seeds = seeds[runtime.rank % layout.data :: layout.data]
        engine = engine_on(
            runtime, blueprint, layout, microbatches=len(own_seeds), recomputed_blocks=2
        )
        got = step(engine, [forest(samples(seed), share=True) for seed in own_seeds])
        if runtime.rank == 0:
            error = worst_error(got, plain_step(blueprint, seeds))
            results[case] = [error, graph_breaks(), len(journal.launches)]
    if runtime.rank == 0:
        print(json.dumps(results))
    runtime.close()
    return 0


if __name__ == "__main__":
    on_every_rank(on_ranks)
