"""From a plan to an engine whose kernels have been checked."""

from dataclasses import replace

from finetune.backends.runtime import Runtime
from finetune.config.schema import Config
from finetune.inference.saved_model import SavedModel, load_teacher
from finetune.parallel.building import build_engine
from finetune.parallel.engine import Engine
from finetune.parallel.self_checks import choose_attention, compiles_correctly
from finetune.parallel.settings import Settings
from finetune.planning.plan import Plan
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention, ForestAttention, TiledAttention


def start_engine(
    config: Config, plan: Plan, runtime: Runtime, keeps_trunks: bool = False
) -> Engine:
    """Its parameters are still empty."""
    blueprint = plan.blueprint
    attention = _attention(blueprint, plan, runtime, keeps_trunks)
    settings = Settings(
        layout=plan.layout,
        attention=attention,
        pack_size=plan.tokens,
        microbatches=plan.microbatches,
        recomputed_blocks=plan.recomputed_blocks,
        offload=plan.offload,
        keep_gathered=plan.keep_gathered,
        static_shapes=plan.static_shapes,
        graph_a_pass=bool(config.records_per_step)
        and runtime.backend.static_shapes
        and plan.layout.pipeline == 1,
        keeps_trunks=keeps_trunks,
        compile=_wants_compiling(config, plan, attention),
    )
    if settings.compile and not compiles_correctly(runtime, blueprint, settings):
        settings = replace(settings, compile=False)
    return build_engine(blueprint, runtime, settings)


def start_teacher(plan: Plan, student: Engine, saved: SavedModel | None) -> Engine:
    """Only rank 0 has `saved`."""
    blueprint = plan.blueprint.teacher
    assert blueprint
    keeps_trunks = student.settings.keeps_trunks
    settings = Settings(
        layout=plan.layout.for_a_teacher,
        attention=_attention(blueprint, plan, student.runtime, keeps_trunks),
        pack_size=plan.tokens,
        static_shapes=plan.static_shapes,
        keeps_trunks=keeps_trunks,
    )
    return load_teacher(student.runtime, saved or SavedModel(None, None), blueprint, settings)


def _attention(
    blueprint: Blueprint, plan: Plan, runtime: Runtime, keeps_trunks: bool
) -> type[ForestAttention]:
    if plan.static_shapes:
        return DenseAttention
    most_keys = plan.tokens + plan.load.kept_keys
    return choose_attention(runtime, blueprint.backbone, blueprint.dtype, most_keys, keeps_trunks)


def _wants_compiling(config: Config, plan: Plan, attention: type[ForestAttention]) -> bool:
    if config.compile != "auto":
        return config.compile
    fell_back = attention is TiledAttention  # which would cut every compiled block in two
    can_pad = plan.blueprint.backbone.uses_our_attention
    return plan.backend.compiles and can_pad and not fell_back
