"""Makes a plan from a config: what trains, and the choices that `auto` leaves open."""

from bisect import bisect_left
from dataclasses import replace
from statistics import fmean

import torch

from finetune.backends.runtime import Backend
from finetune.config.schema import Config
from finetune.errors import without_warnings
from finetune.objectives.distillation import Teacher
from finetune.parallel.layout import Layout
from finetune.planning.images import ImageLoad
from finetune.planning.plan import Plan, Sizes
from finetune.planning.validation import refuse_teacher
from finetune.weights.base import BaseModel
from finetune.weights.precision import compute_dtype
from model.backbone import Backbone
from model.blueprint import Blueprint
from model.rows import Rows

# Shares of a device. Running out costs far more than the little that a closer fit would gain.
_ROOM_WITHOUT_CHECKPOINTING = 0.9
_ROOM_WITH_GATHERED_WEIGHTS = 0.8
_LONGEST_MICROBATCH = 16384  # that is chosen for its speed


def rows_by_config(config: Config, base: BaseModel) -> Rows:
    """Returns the embedding rows that the config trains. The weights and the data may add more."""
    if not config.lora.enable or config.lora.train_embeddings is False:
        return Rows()
    if config.lora.train_embeddings is True:
        return Rows((range(base.backbone.vocab_size),))
    return Rows.of(base.new_tokens)


def blueprint_for(
    config: Config, base: BaseModel, dtype: torch.dtype, rows: Rows | None = None
) -> Blueprint:
    """Returns a run's blueprint. `dtype` is what the device makes of the config's."""
    lora = config.lora.args if config.lora.enable else None
    if lora and (config.objective.has_reference or config.objective.generates):
        lora = replace(
            lora, dropout=0.0
        )  # it would set the model apart from its reference or sampler
    backbone = base.backbone.for_length(config.longest_sample)
    return Blueprint(
        backbone,
        compute_dtype(base, config.dtype, dtype),
        lora,
        trained_rows=rows_by_config(config, base) if rows is None else rows,
        quantize=config.quantize,
        stored_as=base.expected_dtypes(),
    )


def make_plan(
    config: Config,
    blueprint: Blueprint,
    layout: Layout,
    backend: Backend,
    capacity: float,
    earlier: Plan | None = None,
    images: ImageLoad | None = None,
) -> Plan:
    """Plans from the config and any images.

    An `earlier` plan of the same models and images saves counting them again.
    """
    teacher = earlier.teacher if earlier else None
    if config.objective.teacher and not teacher:
        with without_warnings():  # a run gives them once, as it opens the teacher
            teacher = Teacher.of(config).blueprint(config, blueprint.dtype)
    if teacher:
        refuse_teacher(config, teacher, backend)
    microbatches = config.num_microbatches
    if config.records_per_step and microbatches == 1:
        microbatches = layout.pipeline
    plan = Plan(
        blueprint=blueprint,
        teacher=teacher,
        sizes=earlier.sizes if earlier else Sizes.of(blueprint, teacher),
        layout=layout,
        backend=backend,
        tokens=config.pack_size,
        microbatches=microbatches,
        static_shapes=config.static_shapes or backend.static_shapes,
        recomputed_blocks=0,
        offload=config.offload_activations,
        keep_gathered=False,
        keeps_start=config.objective.kind == "grpo" and config.objective.beta > 0,
        images=earlier.images if earlier else images,
    )
    if config.objective.generates:
        plan = plan.with_one_answer(config.longest_sample)
    if config.records_per_step and not plan.fixed_length:
        tokens = full_speed_tokens(plan)
        while tokens > config.pack_size:
            longer = resolve_auto(config, replace(plan, tokens=tokens), capacity)
            if longer.fits(capacity):
                return longer
            tokens //= 2
    return resolve_auto(config, plan, capacity)


def full_speed_tokens(plan: Plan) -> int:
    """Returns the length of the shortest micro-batch that keeps its ranks busy."""
    blueprint = plan.blueprint
    return busy_tokens(blueprint.backbone, plan.backend, plan.layout, plan.static_shapes)


def busy_tokens(backbone: Backbone, backend: Backend, layout: Layout, static_shapes: bool) -> int:
    """Returns `full_speed_tokens` before there is a plan."""
    costs = [backbone.block_cost(n, None, static_shapes) for n in range(backbone.n_layers)]
    speed = backend.full_speed
    multiply_adds = fmean(cost.multiply_adds for cost in costs) / layout.tensor
    tokens = min(max(speed.multiply_adds / multiply_adds, speed.tokens), _LONGEST_MICROBATCH)
    return round(tokens) * layout.context


def resolve_auto(config: Config, plan: Plan, capacity: float) -> Plan:
    """Resolves `checkpoint` and `parallel.reshard` for the plan's micro-batches."""
    backend = plan.backend
    recomputed = plan.blueprint.backbone.n_layers
    if config.checkpoint is not True and config.checkpoint != "auto":
        recomputed = min(int(config.checkpoint), recomputed)
    keep_gathered = config.parallel.reshard is False and backend.has_fsdp
    reshards_adapters = config.parallel.reshard_adapters is True and plan.layout.shard > 1
    plan = replace(
        plan,
        recomputed_blocks=recomputed,
        keep_gathered=keep_gathered,
        reshards_adapters=reshards_adapters and bool(plan.blueprint.lora),
    )
    # Without FSDP, it is checkpointing that frees a block's gathered weights.
    must_checkpoint = plan.layout.shard > 1 and not backend.has_fsdp
    if config.checkpoint == "auto" and not must_checkpoint and not plan.offload:
        room = _ROOM_WITHOUT_CHECKPOINTING * capacity
        plan = replace(plan, recomputed_blocks=_fewest_recomputed(plan, room))
    regathers = plan.layout.shard > 1 and plan.layout.pipeline == 1 and backend.has_fsdp
    if config.parallel.reshard == "auto" and regathers:
        kept = replace(plan, keep_gathered=True)
        if kept.fits(_ROOM_WITH_GATHERED_WEIGHTS * capacity):
            return kept
    return plan


def _fewest_recomputed(plan: Plan, room: float) -> int:
    """Returns the fewest recomputed blocks with which the plan fits, or else all of them."""

    def fits(count: int) -> bool:
        return replace(plan, recomputed_blocks=count).fits(room)

    # The first recomputed block may cost memory. Each further one saves some.
    counts = range(plan.blueprint.backbone.n_layers)
    return 0 if fits(0) else bisect_left(counts, True, lo=1, key=fits)
