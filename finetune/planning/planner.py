"""Makes a plan from a config: what trains, and the choices that `auto` leaves open."""

import math
from bisect import bisect_left
from dataclasses import replace
from statistics import fmean

import torch

from finetune.backends.runtime import Backend
from finetune.config.schema import Config
from finetune.errors import without_warnings
from finetune.inference.saved_model import GATHERED_SHARE
from finetune.objectives.distillation import Teacher
from finetune.parallel.layout import Layout
from finetune.planning.images import ImageLoad
from finetune.planning.plan import Plan
from finetune.planning.sizes import Sizes
from finetune.planning.validation import refuse_teacher
from finetune.weights.base import BaseModel
from finetune.weights.precision import compute_dtype
from model.backbone import BlockCost
from model.blueprint import Blueprint
from model.rows import Rows

# Shares of a device. Running out costs far more than the little that a closer fit would gain.
_ROOM_WITHOUT_CHECKPOINTING = 0.9
_ROOM_WITH_GATHERED_WEIGHTS = 0.8
_LONGEST_MICROBATCH = 16384  # that is chosen for its speed
_MOST_MICROBATCHES_PER_STAGE = 8
# Shares of a device. A step holds whole adapters three times.
ADAPTER_SHARE = 0.08  # above it they are too large to hold whole
_NEGLIGIBLE_ADAPTERS = 0.005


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
    sizes = earlier.sizes if earlier else Sizes.of(blueprint, teacher)
    loss = None if blueprint.lora else blueprint.backbone.balancing_loss
    plan = Plan(
        blueprint=blueprint,
        teacher=teacher,
        has_large_teacher=bool(sizes.teacher and sizes.teacher.frozen > GATHERED_SHARE * capacity),
        sizes=sizes,
        layout=layout,
        backend=backend,
        tokens=config.pack_size,
        microbatches=microbatches,
        static_shapes=config.static_shapes or backend.static_shapes,
        recomputed_blocks=0,
        offload=config.offload_activations,
        keep_gathered=False,
        balances=bool(loss and not loss.obstacle and config.router_aux_loss_coef != 0),
        keeps_start=config.objective.kind == "grpo" and config.objective.beta > 0,
        images=earlier.images if earlier else images,
        record_tokens=earlier.record_tokens if earlier else None,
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


def in_pipeline_rounds(config: Config, plan: Plan, microbatches: int, capacity: float) -> Plan:
    """Chooses how many of a step's micro-batches a pipeline runs at a time, unless the config does.

    More leave it less idle, and hold more memory.
    """
    stages = plan.layout.pipeline
    if stages == 1 or not config.records_per_step or config.num_microbatches > 1:
        return plan
    rounds = max(math.ceil(microbatches / (_MOST_MICROBATCHES_PER_STAGE * stages)), 1)
    in_a_round = max(math.ceil(microbatches / (rounds * stages)), 1) * stages
    return resolve_auto(config, replace(plan, microbatches=in_a_round), capacity)


def full_speed_tokens(plan: Plan) -> int:
    """Returns the length of the shortest micro-batch that keeps its ranks busy."""
    return busy_tokens(plan.blueprint.block_costs(plan.static_shapes), plan.backend, plan.layout)


def busy_tokens(costs: list[BlockCost], backend: Backend, layout: Layout) -> int:
    """Returns `full_speed_tokens` before there is a plan, from the cost of each block."""
    speed = backend.full_speed
    multiply_adds = fmean(cost.multiply_adds for cost in costs) / layout.tensor
    tokens = min(max(speed.multiply_adds / multiply_adds, speed.tokens), _LONGEST_MICROBATCH)
    return round(tokens) * layout.context


def resolve_auto(config: Config, plan: Plan, capacity: float) -> Plan:
    """Resolves `checkpoint` and both `parallel.reshard` keys for the plan's micro-batches."""
    backend, layout = plan.backend, plan.layout
    recomputed = plan.blueprint.backbone.n_layers
    if config.checkpoint is not True and config.checkpoint != "auto":
        recomputed = min(int(config.checkpoint), recomputed)
    keep_gathered = config.parallel.reshard is False and backend.has_fsdp
    plan = replace(plan, recomputed_blocks=recomputed, keep_gathered=keep_gathered)
    plan = replace(plan, reshards_adapters=_reshards_adapters(config, plan, capacity))

    def with_checkpointing(plan: Plan) -> Plan:
        # Without FSDP, it is checkpointing that frees a block's gathered weights.
        must_checkpoint = layout.shard > 1 and not backend.has_fsdp
        if config.checkpoint != "auto" or must_checkpoint or plan.offload:
            return plan
        room = _ROOM_WITHOUT_CHECKPOINTING * capacity
        return replace(plan, recomputed_blocks=_fewest_recomputed(plan, room))

    regathers = layout.shard > 1 and layout.pipeline == 1 and backend.has_fsdp
    if config.parallel.reshard != "auto" or not regathers:
        return with_checkpointing(plan)
    # The expert axis leaves little to gather, so keeping that comes before keeping activations.
    if layout.expert == 1:
        plan = with_checkpointing(plan)
    kept = replace(plan, keep_gathered=True)
    if kept.fits(_ROOM_WITH_GATHERED_WEIGHTS * capacity):
        plan = kept
    return plan if layout.expert == 1 else with_checkpointing(plan)


def can_reshard_adapters(plan: Plan) -> bool:
    blueprint, layout = plan.blueprint, plan.layout
    is_sharded = plan.backend.has_fsdp and layout.shard > 1 and layout.pipeline == 1
    return is_sharded and bool(blueprint.lora) and blueprint.backbone.uses_every_adapter


def gains_from_resharded_adapters(plan: Plan, capacity: float) -> bool:
    whole = sum(plan.copies.gathered_blocks(trains=True))
    return can_reshard_adapters(plan) and whole > _NEGLIGIBLE_ADAPTERS * capacity


def _reshards_adapters(config: Config, plan: Plan, capacity: float) -> bool:
    """With auto, they are resharded if they are large, or if the run fits only then."""
    if config.parallel.reshard_adapters != "auto":
        return bool(config.parallel.reshard_adapters) and can_reshard_adapters(plan)
    if not gains_from_resharded_adapters(plan, capacity):
        return False
    whole, resharded = (replace(plan, reshards_adapters=each) for each in (False, True))
    if sum(plan.copies.gathered_blocks(trains=True)) > ADAPTER_SHARE * capacity:
        return resharded.total < whole.total  # which it is not with very few blocks
    return not whole.fits(capacity) and resharded.fits(capacity)


def _fewest_recomputed(plan: Plan, room: float) -> int:
    """Returns the fewest recomputed blocks with which the plan fits, or else all of them."""

    def fits(count: int) -> bool:
        return replace(plan, recomputed_blocks=count).fits(room)

    # Each recomputed block saves some memory.
    counts = range(plan.blueprint.backbone.n_layers)
    return 0 if fits(0) else bisect_left(counts, True, lo=1, key=fits)
