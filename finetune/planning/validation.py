"""Which configs and layouts a backbone and a backend can run, and why not the others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.torch_version import TorchVersion

from finetune.backends.runtime import Backend
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.engine.loading import suits_nf4
from finetune.errors import BadData, UserError, brief, nearest, without_warnings
from finetune.objectives import objective_for
from finetune.objectives.objective import Objective
from finetune.parallel.layout import AXES, Layout
from finetune.tokenizer.codec import Codec
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_vision
from model.backbone import Backbone
from model.blueprint import Blueprint
from model.layers.quantize import NF4_BLOCK

if TYPE_CHECKING:
    from finetune.weights.vision import Vision

_LAYOUTS_SUGGESTED = 4
# Before it, a pipeline's ranks abort, and torchao does not import.
_FULL_TORCH = "2.10"


def refuse_what_cannot_run(
    config: Config, layout: Layout, backbone: Backbone, backend: Backend
) -> None:
    """Raises unless the backend and the backbone can run the config, and suggests other layouts."""
    if refusal := _missing_on_device(config, layout, backend):
        raise UserError(refusal)
    if not backend.has_fsdp and not backbone.blocks_are_independent:
        raise UserError(
            f"device: {backend.name} can't train this model, whose blocks share tensors that its "
            "gradient checkpointing would give no gradient. Use device: neuron."
        )
    if config.quantize == "nf4" and _has_old_torch():
        raise UserError(
            f"quantize: nf4 needs torch {_FULL_TORCH} or later, for torchao, and this is "
            f"{torch.__version__}. Upgrade torch, or set quantize: int8."
        )
    refuse_what_the_model_lacks(config, backbone, config.static_shapes or backend.static_shapes)
    obstacle = _layout_obstacle(config, layout, backbone, backend)
    if obstacle is None:
        return

    def distance(other: Layout) -> int:
        return sum(abs(other.sizes[axis] - layout.sizes[axis]) for axis in AXES)

    message = f"This can't run: {obstacle}."
    if working := sorted(working_layouts(config, layout, backbone, backend), key=distance):
        closest = "; ".join(str(other) for other in working[:_LAYOUTS_SUGGESTED])
        message += f" On {layout.world} rank(s), these would work: {closest}."
    raise UserError(message)


def refuse_images(data: Dataset, layout: Layout, backend: Backend) -> None:
    """Raises if the data has images and the run can't take them, or the reverse."""
    if data.has_images:
        refuse_what_takes_no_images(data.config, layout, backend)
    elif data.config.lora.vision:
        raise UserError("lora.vision is set, and the data has no image. Remove that key.")


def refuse_what_takes_no_images(config: Config, layout: Layout, backend: Backend) -> None:
    if backend.static_shapes:
        raise UserError(
            f"Images don't work on device: {backend.name}, which would compile anew for each "
            "number of image tokens. Use a GPU."
        )
    if config.static_shapes:
        raise UserError("Images don't work with static_shapes. Remove that key.")
    if axis := axis_without_images(layout):
        raise UserError(f"Images don't work with parallel.{axis}. Remove that key.")


def axis_without_images(layout: Layout) -> str | None:
    """Returns an axis of the layout under which images can't be trained, if it has one."""
    return next((axis for axis in ("tensor", "pipeline") if layout.sizes[axis] > 1), None)


def check_images(data: Dataset, vision: "Vision", codec: Codec, objective: Objective) -> None:
    """Raises if a text would be taken for an image, or the run can't serve the images."""
    if data.config.parallel.context > 1 and vision.rules.context_fault:
        raise UserError(
            "This model's images don't work with parallel.context, since "
            f"{vision.rules.context_fault}. Remove that key."
        )
    placeholder = vision.rules.placeholder
    if placeholder in data.special_used().values():
        raise BadData(
            f"A text holds {codec.decode([placeholder])}, which this model reads as a "
            "part of an image. Remove it, or give that record as messages with its images."
        )
    objective.check_images(data, vision.processor)


def checked_vision(
    data: Dataset, base: BaseModel, codec: Codec, layout: Layout, backend: Backend
) -> "Vision | None":
    """Makes all of a run's checks of images, for a command that only plans it."""
    refuse_images(data, layout, backend)
    if not data.has_images:
        return None
    vision = open_vision(base, data.config.processor_kwargs).vision
    objective = objective_for(data.config)
    with without_warnings():
        objective.check(data.config, base)  # which opens any teacher
    check_images(data, vision, codec, objective)
    return vision


def working_layouts(
    config: Config, layout: Layout, backbone: Backbone, backend: Backend
) -> Iterator[Layout]:
    """Yields the layouts that can run the config on as many ranks as `layout` has."""
    divisors = [size for size in range(1, layout.world + 1) if layout.world % size == 0]
    layouts = [Layout(layout.world, interleaved=layout.interleaved)]
    for axis in AXES:
        changes: list[dict[str, Any]] = [{axis: size} for size in divisors]
        widened = (replace(other, **change) for other in layouts for change in changes)
        layouts = [other for other in widened if other.world % other.fewest_ranks == 0]
    for other in layouts:
        if _layout_obstacle(config, other, backbone, backend) is None:
            yield other


def _has_old_torch() -> bool:
    return TorchVersion(torch.__version__) < f"{_FULL_TORCH}.0.dev0"


def _missing_on_device(config: Config, layout: Layout, backend: Backend) -> str | None:
    device = f"device: {backend.name}"
    if config.objective.generates and backend.static_shapes:
        return (
            f"{config.objective.generating_key} does not work on {device}, which would compile "
            "anew as the answers' lengths change. Use a GPU, or train on answers from "
            "`finetune generate --input`."
        )
    if config.quantize and not backend.quantizes:
        return f"quantize does not work on {device}. Remove it."
    if config.dtype == "float16" and not backend.has_float16:
        return f"dtype: float16 does not work on {device}. Use bfloat16."
    if config.compile is True and backend.static_shapes:
        return f"compile: true does not work on {device}, which compiles by itself. Remove it."
    if config.offload_activations and not backend.offloads:
        return f"offload_activations does not work on {device}. Remove it."
    if backend.has_fsdp:
        return None
    if not config.lora.enable:
        return f"lora.enable: false does not work on {device}. Use LoRA, or device: neuron."
    checkpoints_every_block = config.checkpoint is True or config.checkpoint == "auto"
    if layout.shard > 1 and not checkpoints_every_block:
        return (
            f"{device} frees gathered weights by recomputing every block, "
            "so it needs checkpoint: true."
        )
    return None


def refuse_what_the_model_lacks(config: Config, backbone: Backbone, static_shapes: bool) -> None:
    backbone = backbone.for_length(config.longest_sample)
    lora = config.lora.args
    for name in lora.targets or ():
        if not backbone.knows_target(name):
            suggestion = nearest(name, backbone.target_names)
            raise UserError(f"lora.targets: {brief(name)} is unknown. {suggestion}")
    if obstacle := backbone.feature_obstacle(lora if config.lora.enable else None, static_shapes):
        raise UserError(obstacle)
    if config.objective.has_pairs and not backbone.packs_samples:
        raise UserError(
            f"objective.kind: {config.objective.kind} needs both answers in one micro-batch, and "
            "this model is exact only a sample at a time. Use another model."
        )
    if not backbone.adapted_kinds(lora):
        raise UserError(
            f"lora.targets names only {' '.join(lora.targets or ())}, which this model does not "
            f"have. Choose from {' '.join(backbone.kinds)}."
        )
    if config.compile is True and not backbone.uses_our_attention:
        raise UserError(
            "compile: true does not work with this model, whose inputs can't be padded. Remove it."
        )


def refuse_teacher(config: Config, teacher: Blueprint, backend: Backend) -> None:
    backbone = teacher.backbone
    static_shapes = config.static_shapes or backend.static_shapes
    if obstacle := backbone.feature_obstacle(None, static_shapes):
        raise UserError(f"objective.teacher: {obstacle}")
    if teacher.quantize and not backend.quantizes:
        raise UserError(
            f"device: {backend.name} can't quantise the teacher. "
            "Set objective.quantize_teacher: none."
        )
    is_set = "seq_len" not in config.left_out
    if is_set and backbone.max_positions and config.longest_sample > backbone.max_positions:
        remedy = f"Set seq_len: {backbone.max_positions}"
        if config.objective.generates:
            remedy = "Lower seq_len and objective.max_tokens until they add up to no more"
        raise UserError(
            f"objective.teacher has positions for {backbone.max_positions:,} tokens. {remedy}."
        )


def require_positions(data: Dataset, backbone: Backbone) -> None:
    limit = backbone.max_positions
    if limit is None:
        return
    longest = max(int(entry.index["length"].max(initial=0)) for _, entry in data.sources)
    if longest - 1 > limit:  # a sample's last token is only predicted
        raise UserError(
            f"This model has positions for {limit:,} tokens, and the longest sample has "
            f"{longest:,}. Set seq_len: {limit}."
        )


def _layout_obstacle(
    config: Config, layout: Layout, backbone: Backbone, backend: Backend
) -> str | None:
    if layout.world % layout.fewest_ranks:
        return (
            f"{layout} takes {layout.fewest_ranks} ranks, which does not divide {layout.world} "
            f"ranks. Start {layout.fewest_ranks} or a multiple of that, as with --devices"
        )
    for name, axis in AXES.items():
        if layout.sizes[name] == 1 or axis.is_everywhere:
            continue
        if name not in backend.axes:
            return f"device: {backend.name} has no parallel.{name}"
        if obstacle := backbone.axis_obstacle(name):
            return obstacle
    return (
        backbone.split_obstacle(layout.tensor, layout.context, copies_key_heads=backend.has_fsdp)
        or _expert_obstacle(config, layout, backbone, backend)
        or _pipeline_obstacle(config, layout, backbone)
        or _feature_obstacle(config, layout, backbone, backend)
    )


def _expert_obstacle(
    config: Config, layout: Layout, backbone: Backbone, backend: Backend
) -> str | None:
    if layout.expert == 1:
        return None
    for count in sorted(backbone.routed_counts):
        if count % layout.expert:
            return f"parallel.expert must divide the {count} experts"
    for axis in ("tensor", "pipeline"):
        if layout.sizes[axis] > 1:
            return f"parallel.expert does not work with parallel.{axis}"
    if backend.static_shapes:
        return f"device: {backend.name} has no parallel.expert, whose shapes follow the routing"
    if config.static_shapes:
        return "parallel.expert does not work with static_shapes, as its shapes follow the routing"
    return None


def _pipeline_obstacle(config: Config, layout: Layout, backbone: Backbone) -> str | None:
    ranks = layout.pipeline
    if ranks > 1 and _has_old_torch():
        return (
            f"parallel.pipeline needs torch {_FULL_TORCH} or later, and this is {torch.__version__}"
        )
    if layout.stage_count > backbone.n_layers:
        return f"parallel.pipeline makes {layout.stage_count} stages of {backbone.n_layers} blocks"
    if config.records_per_step and config.num_microbatches == 1:
        return None  # the plan chooses how many
    if config.num_microbatches < ranks:
        return f"parallel.pipeline: {ranks} needs num_microbatches of at least {ranks}"
    if layout.interleaved and config.num_microbatches % ranks:
        return f"interleaved stages need num_microbatches to be a multiple of {ranks}"
    return None


def _feature_obstacle(
    config: Config, layout: Layout, backbone: Backbone, backend: Backend
) -> str | None:
    if config.quantize == "nf4" and not suits_nf4(backbone, layout):
        return f"quantize: nf4 needs each rank's input widths to be multiples of {NF4_BLOCK}"
    if config.lora.dora and layout.tensor > 1 and not backend.has_fsdp:
        return f"device: {backend.name} has no lora.dora under parallel.tensor"
    if config.parallel.reshard_adapters is not True:
        return None
    if not backend.has_fsdp:
        return f"device: {backend.name} has no parallel.reshard_adapters"
    if layout.pipeline > 1:
        return "parallel.reshard_adapters does not work with parallel.pipeline"
    if not backbone.uses_every_adapter:
        return "this model has no parallel.reshard_adapters, as a rank's tokens may miss an expert"
    return None
