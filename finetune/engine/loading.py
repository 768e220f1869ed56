"""Builds a rank's engine and loads it. Rank 0 reads a tensor at a time, and all keep a shard."""

from typing import cast

import torch
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.backends.xla import XlaRuntime
from finetune.engine.engine import Engine
from finetune.engine.streaming import stream
from finetune.errors import brief, log
from finetune.parallel.layout import Layout
from finetune.parallel.mesh import MeshSharding
from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.xla import XlaSharding
from finetune.weights.tensors import Tensors
from finetune.weights.untrained import starting_rows
from model.backbone import Backbone
from model.blueprint import Blueprint
from model.layers.quantize import NF4_BLOCK, Weight, dense, quantize
from model.parameters import Role

_QUANTIZE_CHUNK = 2**21  # how many elements are quantised at a time


def drop_wrong_kernels(blueprint: Blueprint, runtime: Runtime) -> None:
    for problem in blueprint.backbone.drop_wrong_kernels(
        runtime.device.torch_device, blueprint.dtype
    ):
        log.warning(f"A tuned kernel failed its check ({brief(problem)}). Using a slower one.")


def build_engine(blueprint: Blueprint, runtime: Runtime, settings: Settings) -> Engine:
    drop_wrong_kernels(blueprint, runtime)
    sharding: Sharding
    if runtime.backend.has_fsdp:
        sharding = MeshSharding(blueprint, runtime, settings.layout)
    else:
        sharding = XlaSharding(blueprint, cast(XlaRuntime, runtime), settings.layout)
    if settings.layout.pipeline > 1:
        from finetune.engine.pipeline import PipelineEngine  # PyTorch's part is slow to import

        return PipelineEngine(blueprint, runtime, settings, sharding)
    return Engine(blueprint, runtime, settings, sharding)


def load_base(engine: Engine, tensors: Tensors | None, seed: int) -> None:
    """Loads the base model, and initialises adapters and trained rows from it. A collective."""
    made_from: dict[str, dict[Role, str]] = {}
    for name, info in engine.blueprint.parameters.items():
        if engine.holds(name):
            made_from.setdefault(info.source, {})[info.role] = name

    def take(name: str, full: Tensor) -> None:
        if name in made_from:  # or it is another stage's
            _load_base_tensor(engine, name, full, made_from[name], seed)

    stream(engine.runtime, tensors, take)
    engine.runtime.end_graph()


def load_trained(engine: Engine, tensors: Tensors | None) -> None:
    """Loads trained tensors over what `load_base` put there. A collective."""

    def take(name: str, full: Tensor) -> None:
        if engine.holds(name):
            engine.load_tensor(name, full)

    stream(engine.runtime, tensors, take)
    engine.runtime.end_graph()


def _load_base_tensor(
    engine: Engine, name: str, full: Tensor, names: dict[Role, str], seed: int
) -> None:
    """Loads one tensor of the base, and the parameters in `names`, which are made from it."""
    blueprint = engine.blueprint
    scales = None
    if Role.SCALES in names:
        full, scales = _quantized(engine, full)
        engine.load_tensor(names[Role.SCALES], scales)
    engine.load_tensor(name, full)
    for role in (Role.LORA_A, Role.LORA_B):
        if role in names:
            engine.load_tensor(names[role], blueprint.initial_adapter(names[role], seed))
    if Role.MAGNITUDE in names:
        # The norms of the weight as it is held, so that the first step starts from the base.
        held = Weight(full.to(blueprint.parameters[name].dtype), scales, blueprint.quantize)
        engine.load_tensor(names[Role.MAGNITUDE], dense(held, torch.float32).norm(dim=1))
    if Role.ROWS in names:
        engine.load_tensor(names[Role.ROWS], starting_rows(blueprint.trained_rows, full))


def _quantized(engine: Engine, weight: Tensor) -> tuple[Tensor, Tensor]:
    kind = engine.blueprint.quantize
    assert kind
    codes = []
    scales = []
    for chunk in weight.split(max(_QUANTIZE_CHUNK // weight.shape[1], 1)):
        quantized = quantize(kind, chunk.to(engine.runtime.device.torch_device))
        assert quantized.scales is not None
        codes.append(quantized.values)
        scales.append(quantized.scales)
    return torch.cat(codes), torch.cat(scales)


def suits_nf4(backbone: Backbone, layout: Layout) -> bool:
    """Returns whether every rank's quantised weights have widths that divide into NF4 blocks."""
    for name in backbone.quantized_weights:
        weight = backbone.parameters[name]
        width = weight.shape[1]
        if weight.split_axis == 1:
            width //= layout.tensor
        if width % NF4_BLOCK:
            return False
    return True
