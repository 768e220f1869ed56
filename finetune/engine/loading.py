"""Builds a rank's engine and loads it. Rank 0 reads a tensor at a time, and all keep a shard.

A stack, which holds one projection of all of a block's experts, comes in pieces of whole experts.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.backends.xla import XlaRuntime
from finetune.engine.engine import Engine
from finetune.engine.streaming import stream_pieces
from finetune.errors import brief, log
from finetune.parallel.layout import Layout
from finetune.parallel.mesh import MeshSharding
from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.xla import XlaSharding
from finetune.weights.tensors import Lazy, Tensors
from finetune.weights.untrained import starting_rows
from model.backbone import Backbone
from model.blueprint import Blueprint
from model.layers.quantize import NF4_BLOCK, Weight, dense, quantize
from model.parameters import ParameterInfo, Role

PIECE_BYTES = 2**27  # the most in a piece of a stack, unless one expert has more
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

    def take(name: str, first: int | None, rows: Tensor) -> None:
        if name not in made_from:  # it is another stage's
            return
        names = made_from[name]
        if not first:
            _start_adapter(engine, names, seed)
        if engine.blueprint.parameters[name].of_experts or first is not None:
            first, rows = _kept_experts(engine, name, names, first, rows)
            if not len(rows):
                return
        _load_base_rows(engine, name, names, first, rows)

    stream_pieces(engine.runtime, tensors, partial(_piece_height, engine), take)
    engine.runtime.end_graph()


def load_trained(
    engine: Engine, tensors: Tensors | None, into: Mapping[str, Tensor] | None = None
) -> None:
    """Loads trained tensors over what `load_base` put there, or to `into`. A collective."""

    def take(name: str, first: int | None, rows: Tensor) -> None:
        if engine.holds(name):
            _load(engine, name, first, rows, into)

    stream_pieces(engine.runtime, tensors, partial(_piece_height, engine), take)
    engine.runtime.end_graph()


def _stacked_experts(engine: Engine, name: str) -> int:
    info = engine.blueprint.parameters.get(name)
    return info.projection.experts if info and info.projection else 1


def _piece_height(engine: Engine, name: str, stored: Lazy | ParameterInfo) -> int | None:
    """Returns the rows in a piece of a stack, or of its adapter. None loads a tensor whole."""
    count = _stacked_experts(engine, name)
    if count == 1 or engine.runtime.backend.static_shapes:  # each piece's copy would be compiled
        return None
    fitting = max(PIECE_BYTES * count // stored.nbytes, 1)
    experts = min(fitting, math.ceil(count / engine.layout.shard))
    return None if experts == count else experts * stored.shape[0] // count


def _load(
    engine: Engine,
    name: str,
    first: int | None,
    rows: Tensor,
    into: Mapping[str, Tensor] | None = None,
) -> None:
    if first is None:
        engine.load_tensor(name, rows, into)
    else:
        engine.load_rows(name, first, rows, into)


def _start_adapter(engine: Engine, names: dict[Role, str], seed: int) -> None:
    blueprint = engine.blueprint
    for name in (names[role] for role in (Role.LORA_A, Role.LORA_B) if role in names):
        height = _piece_height(engine, name, blueprint.parameters[name])
        if height is None:
            engine.load_tensor(name, blueprint.initial_adapter(name, seed))
            continue
        for number, piece in enumerate(blueprint.initial_adapter_pieces(name, seed, height)):
            engine.load_rows(name, number * height, piece)


def _kept_experts(
    engine: Engine, name: str, names: dict[Role, str], first: int | None, rows: Tensor
) -> tuple[int | None, Tensor]:
    """Cuts a piece down to the experts of which this rank keeps a row, or a row's magnitude."""
    height = engine.blueprint.parameters[name].shape[0] // _stacked_experts(engine, name)
    starts, stops = [], []
    for stored in {name, names.get(Role.MAGNITUDE, name)}:
        place = engine.fusion.places[stored]
        kept = engine.sharding.kept_rows(
            engine.fusion.infos[place.held], engine.parameters[place.held]
        )
        offset = (first or 0) + (place.rows.start if place.rows else 0)
        start, stop = max(kept.start - offset, 0), min(kept.stop - offset, len(rows))
        if start < stop:
            starts.append(start // height * height)
            stops.append(math.ceil(stop / height) * height)
    if not starts:
        return first, rows[:0]
    if first is None:
        return None, rows
    return first + min(starts), rows[min(starts) : max(stops)]


def _load_base_rows(
    engine: Engine, name: str, names: dict[Role, str], first: int | None, rows: Tensor
) -> None:
    """Loads a tensor of the base or a piece of it, and what `names` has that is made from it."""
    blueprint = engine.blueprint
    scales = None
    if Role.SCALES in names:
        rows, scales = _quantized(engine, rows)
        _load(engine, names[Role.SCALES], first, scales)
    _load(engine, name, first, rows)
    if Role.MAGNITUDE in names:
        if _stacked_experts(engine, name) > 1:
            rows = rows.contiguous()  # one transposed expert would be summed in another order
        # The norms of the weight as it is held, so that the first step starts from the base.
        held = Weight(rows.to(blueprint.parameters[name].dtype), scales, blueprint.quantize)
        _load(engine, names[Role.MAGNITUDE], first, dense(held, torch.float32).norm(dim=1))
    if Role.ROWS in names:
        engine.load_tensor(names[Role.ROWS], starting_rows(blueprint.trained_rows, rows))


def _quantized(engine: Engine, weight: Tensor) -> tuple[Tensor, Tensor]:
    kind = engine.blueprint.quantize
    assert kind
    codes = []
    scales = []
    for chunk in weight.split(max(_QUANTIZE_CHUNK // weight.shape[1], 1)):
        quantized = quantize(kind, chunk.to(engine.runtime.device.torch_device).contiguous())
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
