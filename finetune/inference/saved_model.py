"""Loads a base model, and what was trained on it, into the engine that trains."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from finetune.backends.runtime import Runtime
from finetune.batching.scheduler import BatchSchedule
from finetune.checkpoint.locating import Run, open_model, run_of
from finetune.config.parsing import config_of_run
from finetune.engine.compiling import compiling
from finetune.engine.engine import Engine
from finetune.engine.images import Images
from finetune.engine.loading import build_engine, load_base, load_trained, suits_nf4
from finetune.engine.self_checks import choose_attention, choose_softmax
from finetune.errors import OutOfMemory, UserError, brief, log, need
from finetune.parallel.layout import Layout
from finetune.parallel.mesh import gathered_bytes
from finetune.parallel.settings import Settings
from finetune.tokenizer.codec import Codec
from finetune.weights.base import BaseModel, fingerprint_rows
from finetune.weights.merge import AdapterInfo, Trained, merged, unrounded
from finetune.weights.opening import open_vision
from finetune.weights.precision import compute_dtype, overflows_float16
from finetune.weights.served import codec_of
from finetune.weights.tensors import FLOAT_DTYPES, Lazy, Tensors
from model.backbone import BuildOptions
from model.batch import forest
from model.blueprint import Blueprint
from model.device import is_out_of_memory
from model.layers.adapter import adapters_disabled
from model.layers.experts import routed_experts
from model.layers.quantize import NF4_BLOCK
from model.lora import LoraArgs, adapter_name, weight_name

if TYPE_CHECKING:
    from finetune.weights.vision import VisionFiles

GENERATION_MEMORY_ADVICE = "Give --quantize int8 or nf4, or a lower --max_tokens"
_COMPARED_TENSORS = 8
# Shares of a device, which also holds a cache: for gathered weights, and for them with its shard.
GATHERED_SHARE = 0.4
_WEIGHTS_SHARE = 0.6


class SavedModel:
    """A base model and its checkpoint, if any. Only rank 0 opens the files, on first use.

    `quantize` overrides the run's quantisation. `processor_kwargs` are for a model that no run of
    ours has trained on images.
    """

    def __init__(
        self,
        model: str | None,
        checkpoint: Path | None,
        step: str | int | None = None,
        quantize: str | None = None,
        processor_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if quantize not in (None, "int8", "nf4", "fp8"):
            raise UserError(f"quantize should be int8, nf4 or fp8, not {brief(quantize, 40)}.")
        self.quantize = quantize
        self.model = model
        self.checkpoint = checkpoint
        self.step = step
        self.processor_kwargs = processor_kwargs

    @cached_property
    def _opened(self) -> tuple[BaseModel, Trained | None]:
        base, trained = open_model(self.model, self.checkpoint, self.step)
        if self.quantize == "nf4":
            need("torchao", "--quantize nf4", "nf4")
            if not suits_nf4(base.backbone, Layout(1)):
                raise UserError(
                    f"--quantize nf4 needs input widths that are multiples of {NF4_BLOCK}, and "
                    f"{base.files.name} has others. Give --quantize int8."
                )
        if self.processor_kwargs:
            trained = _with_processor_kwargs(trained, self.processor_kwargs)
        return base, _quantized(trained, self.quantize) if self.quantize else trained

    @staticmethod
    def of(base: BaseModel, trained: Trained | None) -> "SavedModel":
        saved = SavedModel(base.files.name, None)
        saved._opened = base, trained
        return saved

    def untrained(self) -> "SavedModel":
        """Returns the base as the run had it before its first step, which may be quantised."""
        return SavedModel.of(
            self.base, self.trained and replace(self.trained, tensors={}, towers={})
        )

    @cached_property
    def run(self) -> Run | None:
        origin = self.trained.origin if self.trained else None
        return run_of(origin) if origin else None

    @cached_property
    def longest_sample(self) -> int:
        """The most tokens that its run allowed a sample, with any sampled answer, or else 0."""
        return config_of_run(self.run.record).longest_sample if self.run else 0

    @property
    def base(self) -> BaseModel:
        return self._opened[0]

    @property
    def trained(self) -> Trained | None:
        return self._opened[1]

    @property
    def info(self) -> AdapterInfo:
        return self.trained.info if self.trained else AdapterInfo()

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256((self.base.fingerprint + (self.quantize or "")).encode())
        trained = self.trained.tensors if self.trained else {}
        for name in sorted(trained)[-_COMPARED_TENSORS:]:
            digest.update(_compared_rows(trained[name]).float().numpy().tobytes())
        for _, lazy in sorted(self.trained.towers.items()) if self.trained else ():
            digest.update(fingerprint_rows(lazy.load()).float().numpy().tobytes())
        return digest.hexdigest()[:32]

    @cached_property
    def codec(self) -> Codec:
        today = date.fromisoformat(self.run.record["date"]) if self.run else None
        return codec_of(self.base, self.trained, today, has_begun=self.run is not None)

    def open_vision(self, processor_kwargs: dict[str, Any] | None = None) -> "VisionFiles":
        changed = self.trained.towers if self.trained else None
        return open_vision(self.base, processor_kwargs or self.info.processor_kwargs, changed)

    def require_vision(self) -> None:
        """Raises unless it takes images. It needs no weights."""
        _ = self.open_vision().vision


def _compared_rows(lazy: Lazy) -> torch.Tensor:
    """Returns `fingerprint_rows` without reading the others, which may be a block's experts."""
    if len(lazy.shape) < 2 or not lazy.part:
        return fingerprint_rows(lazy.load())
    rows = (lazy.shape[0] // 2, lazy.shape[0] - 1)
    return torch.cat([lazy.sliced(slice(row, row + 1)).load() for row in rows])


def _with_processor_kwargs(trained: Trained | None, kwargs: dict[str, Any]) -> Trained:
    trained = trained or Trained({}, AdapterInfo())
    info = trained.info
    kwargs = info.processor_kwargs | kwargs
    if info.processor_digest and kwargs != info.processor_kwargs:
        raise UserError(
            f"{trained.origin} was trained on images with processor_kwargs "
            f"{brief(json.dumps(info.processor_kwargs))}, and it keeps those. Leave yours out."
        )
    return replace(trained, info=replace(info, processor_kwargs=kwargs))


def _quantized(trained: Trained | None, kind: str | None) -> Trained:
    trained = trained or Trained({}, AdapterInfo())
    return replace(trained, info=replace(trained.info, quantize=kind))


@contextmanager
def advice_if_out_of_memory(remedy: str) -> Iterator[None]:
    """Turns an allocator's failure into one message. `remedy` is the command's advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"Out of memory. {remedy}, or shard the model over several devices: "
            "torchrun --nproc-per-node N --no-python finetune ..."
        ) from error


def default_dtype(runtime: Runtime, saved: SavedModel, wanted: str | None) -> torch.dtype:
    """Returns `wanted`, or else the dtype that suits the device and the model. A collective."""
    if wanted not in (None, "auto", *FLOAT_DTYPES):
        raise UserError(f"dtype should be float32, bfloat16 or float16, not {brief(wanted, 40)}.")
    on_device = runtime.dtype(wanted or "auto")

    def choose() -> torch.dtype:
        base = saved.base
        # The stored dtype is best, but a GPU that chooses float16 only emulates bfloat16.
        may_follow_files = wanted is None and on_device.itemsize == 2
        overflows = base.dtype == torch.float16 and overflows_float16(base)
        if may_follow_files and base.dtype != torch.bfloat16 and not overflows:
            return base.dtype
        return compute_dtype(base, wanted or "auto", on_device)

    return runtime.from_rank0(choose)


@dataclass(frozen=True)
class _Contents:
    blueprint: Blueprint
    weights: Tensors
    adapters: Tensors
    changed: list[str]  # the weights that are not the base's


def load_engine(
    runtime: Runtime,
    saved: SavedModel,
    dtype: torch.dtype,
    *,
    merge: bool = True,
    longest_microbatch: int | None = None,
    for_many: bool = False,
) -> Engine:
    """Returns an engine with the model sharded over all ranks. A collective.

    With `merge`, adapters are merged into their weights, which is quicker to run. Those of
    quantised or narrow weights never are. `longest_microbatch` prepares for whole samples of up to
    so many tokens, where generation needs only its cache. With `for_many`, micro-batches may share
    trunks. Sharded weights stay gathered if they fit. If they don't, the ranks split the experts.
    """
    contents = None
    if runtime.rank == 0 and dtype == torch.float32 and _stays_narrow(runtime, saved.base):
        contents = _contents(saved.base, saved.trained, dtype, merge=False, widen="changed")
    elif runtime.rank == 0:
        contents = _contents(saved.base, saved.trained, dtype, merge)
    blueprint = runtime.from_rank0(lambda: contents and contents.blueprint)
    assert blueprint

    attention = runtime.backend.attention
    keeps_trunks = False
    if longest_microbatch:
        if for_many:
            blueprint = replace(
                blueprint, backbone=blueprint.backbone.for_length(longest_microbatch)
            )
            keeps_trunks = blueprint.backbone.keeps_trunks and blueprint.backbone.shares_prefixes
        attention = choose_attention(
            runtime, blueprint.backbone, dtype, longest_microbatch, keeps_trunks
        )
        choose_softmax(runtime, blueprint.backbone, dtype)
    layout, keep_gathered = Layout(runtime.world), False
    if runtime.world > 1:
        layout, keep_gathered = runtime.from_rank0(lambda: _chosen_layout(runtime, blueprint))
    settings = Settings(
        layout,
        attention,
        max_tokens=longest_microbatch or 1,
        keep_gathered=keep_gathered,
        keeps_trunks=keeps_trunks,
    )
    engine = _load(build_engine(blueprint, runtime, settings), saved, contents)
    if longest_microbatch and settings.compiles:
        with compiling(runtime, "attention for this model's blocks"):
            length = engine.warm_up_length(
                min(longest_microbatch, runtime.backend.full_speed.tokens)
            )
            for inputs, _ in engine.microbatch_inputs(BatchSchedule([forest([]).padded(length)])):
                engine.infer(inputs, lambda outputs: outputs.hidden)
            engine.release()
    return engine


def _chosen_layout(runtime: Runtime, blueprint: Blueprint) -> tuple[Layout, bool]:
    """Returns how all the ranks run a model, and whether its weights stay gathered."""
    layout = Layout(runtime.world)
    size = sum(info.nbytes for info in blueprint.parameters.values())
    capacity = runtime.capacity()
    has_axis = "expert" in runtime.backend.axes and not runtime.backend.static_shapes
    if has_axis and size > GATHERED_SHARE * capacity:
        layout = _if_experts_stack(blueprint, layout.with_most_expert_ranks(blueprint.backbone))
    gathered = gathered_bytes(blueprint, layout)
    has_room = gathered + size / layout.shard <= _WEIGHTS_SHARE * capacity
    return layout, has_room and gathered <= GATHERED_SHARE * capacity


def _if_experts_stack(blueprint: Blueprint, layout: Layout) -> Layout:
    """Returns the layout, but without its expert axis if the saved experts can't be stacked."""
    if layout.expert == 1:
        return layout
    network = blueprint.build(BuildOptions(runs=False, fuses=True))
    if all(experts.is_grouped for experts in routed_experts(network)):
        return layout
    log.warning(
        "The experts of a block differ in their adapters or dtypes, so every rank gathers all of "
        "them, which is slow. To avoid that, run the output of `finetune export --format hf`."
    )
    return replace(layout, expert=1)


def _stays_narrow(runtime: Runtime, base: BaseModel) -> bool:
    """Says whether to compute in float32 on weights as they are stored, in half the memory."""
    is_free = base.dtype == torch.bfloat16 and runtime.widens_as_it_multiplies()
    return is_free or runtime.backend.lacks_bfloat16  # there float32 only stands in for it


def _load(engine: Engine, saved: SavedModel, contents: _Contents | None) -> Engine:
    engine.images.open_files = saved.open_vision
    load_base(engine, contents.weights if contents else None, seed=0)
    load_trained(engine, contents.adapters if contents else None)
    return engine


@contextmanager
def as_base_model(engine: Engine, saved: SavedModel) -> Iterator[None]:
    """Makes an engine that was loaded without `merge` answer as its base does. A collective.

    The adapters are switched off. Only weights that were themselves trained are loaded again.
    """
    base = tuned = adapters = None
    if engine.runtime.rank == 0:
        dtype = engine.blueprint.dtype
        contents = _contents(saved.base, saved.trained, dtype, merge=False)
        untrained = _contents(saved.base, saved.untrained().trained, dtype, merge=False).weights
        base = {name: untrained[name] for name in contents.changed}
        tuned = {name: contents.weights[name] for name in contents.changed}
        adapters = contents.adapters if tuned else {}  # loading a weight resets its adapter
    engine.release(always=True)
    load_base(engine, base, seed=0)
    (root,) = engine.roots
    images = engine.images
    if engine.runtime.from_rank0(lambda: bool(saved.trained and saved.trained.towers)):
        engine.images = Images(engine.runtime, engine.blueprint.dtype, network=None)
        engine.images.open_files = lambda: saved.untrained().open_vision()
    try:
        with adapters_disabled(root.stage.network):
            yield
    finally:
        engine.images = images
        engine.release(always=True)
        load_base(engine, tuned, seed=0)
        load_trained(engine, adapters)


def load_as_planned(
    runtime: Runtime, saved: SavedModel, planned: Blueprint, settings: Settings
) -> Engine:
    """Returns an engine quantised as planned, with weights in their stored dtype. A collective."""
    contents = None
    if runtime.rank == 0:
        trained = _quantized(saved.trained, planned.quantize)
        contents = _contents(saved.base, trained, planned.dtype, merge=False, widen="none")
    blueprint = runtime.from_rank0(lambda: contents and contents.blueprint)
    assert blueprint
    blueprint = replace(blueprint, backbone=planned.backbone)
    layout = runtime.from_rank0(partial(_if_experts_stack, blueprint, settings.layout))
    engine = build_engine(blueprint, runtime, replace(settings, layout=layout))
    return _load(engine, saved, contents)


def _contents(
    base: BaseModel,
    trained: Trained | None,
    dtype: torch.dtype,
    merge: bool,
    widen: Literal["all", "changed", "none"] = "all",
) -> _Contents:
    """Returns what to load. Adapters stay separate without `merge`, or on a quantised base.

    `widen` says which weights are held in the compute dtype, where their stored one is narrower.
    """
    backbone = base.backbone
    quantize = trained.info.quantize if trained else None
    adapter_args = {}
    adapters: Tensors = {}
    if trained and (quantize or not merge):
        for module in trained.adapted:
            if weight_name(module) not in backbone.projections:
                continue  # another trainer's adapter on a router or the head: it is merged
            parts = trained.adapter(module)
            rank = parts["B"].shape[1]
            assert trained.info.scaling
            adapter_args[module] = LoraArgs(rank, trained.info.scaling, dora="magnitude" in parts)
            adapters |= {adapter_name(module, part): lazy for part, lazy in parts.items()}
        rest = {name: lazy for name, lazy in trained.tensors.items() if name not in adapters}
        trained = replace(trained, tensors=rest)

    if widen == "changed":
        weights = unrounded(base, trained)
    else:
        weights = merged(base, trained, dtype if widen == "all" else None)
    replaced = trained.replacements(base.tensors) if trained else {}
    if quantize:  # the engine quantises them as it did in training, from the stored values
        stored = base.tensors | replaced
        weights |= {name: stored[name] for name in backbone.quantized_weights}
    blueprint = Blueprint(
        backbone,
        dtype,
        lora=None,
        quantize=quantize,
        # Widening a weight through memory for every token would cost more than its matmul.
        stored_as={name: dtype if widen == "all" else lazy.dtype for name, lazy in weights.items()},
        saved_adapters=adapter_args,
    )
    changed = [*replaced, *map(weight_name, trained.adapted if trained else ())]
    return _Contents(blueprint, weights, adapters, changed)
