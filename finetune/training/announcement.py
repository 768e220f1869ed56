"""What a run tells its user before it loads the weights."""

from typing import Any

from finetune.backends.runtime import GIB
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import step_size, summary_lines
from finetune.errors import log
from finetune.export.peft_adapter import obstacle
from finetune.parallel.layout import Layout
from finetune.planning.advice import advice, model_warnings
from finetune.planning.layouts import expert_axis_tip
from finetune.planning.plan import Plan
from finetune.planning.workload import Workload
from finetune.training.schedule import schedule
from finetune.weights.base import BaseModel
from finetune.weights.mistral import serving_warning
from finetune.weights.precision import overflows_float16


def announce(
    config: Config,
    base: BaseModel,
    data: Dataset,
    stats: dict[str, Any],
    workload: Workload,
    capacity: int,
) -> None:
    """Logs the model, the data and the plan, and then every warning about them."""
    plan = workload.plan
    blueprint = plan.blueprint
    trainable, total = base.counts(blueprint)
    share = trainable / total
    log.info(f"{base.files.name}: {trainable:,} trainable of {total:,} parameters ({share:.2%})")
    if base.files.commit:
        log.info(f"The run is pinned to commit {base.files.commit}.")
    for line in [*summary_lines(stats), workload.summary()]:
        log.info(line)
    ranks = f"{plan.layout.world} {plan.backend.name} rank(s)"
    if plan.layout != Layout(plan.layout.world):
        ranks += f" ({plan.layout})"
    log.info(
        f"{stats['steps']:,} steps of {step_size(config, stats['packs_per_step'])} "
        f"on {ranks} in {str(blueprint.dtype).removeprefix('torch.')}; {_memory(plan)}"
    )

    if plan.backend.lacks_bfloat16 and config.dtype == "auto" and overflows_float16(base):
        log.info(
            "This GPU has no bfloat16 and this model can overflow float16, so it computes in "
            "float32, which is slower. Frozen weights keep their stored size."
        )
    if config.dtype == "float16" and overflows_float16(base):
        log.warning("Models of this type can overflow float16. dtype: auto avoids that.")
    for warning in model_warnings(plan) + stats["warnings"]:
        log.warning(warning)
    _warn_unless_it_fits(config, plan, capacity)
    if tip := expert_axis_tip(config, plan, capacity):
        log.warning(tip)
    lora = blueprint.lora
    if lora and lora.dropout != config.lora.dropout and config.objective.generates:
        log.warning(
            f"lora.dropout is not applied under {config.objective.generating_key}, since the model "
            "that trains must be the one that sampled."
        )
    elif lora and lora.dropout != config.lora.dropout:
        log.warning(
            f"lora.dropout is not applied under objective.kind: {config.objective.kind}, as in "
            "TRL, since its noise would count as a difference from the reference."
        )
    if lora and config.save_adapters and not config.no_ckpt:
        is_plain = not (lora.dora or blueprint.trained_rows or blueprint.quantize)
        if warning := serving_warning(base, is_plain):
            log.warning(warning)
        if base.files.format == "hf" and (warning := obstacle(base, blueprint.trainable)):
            log.warning(warning)
    for warning in data.skipped():
        log.warning(warning)


def announce_correction(config: Config, announced: Plan, plan: Plan, capacity: int) -> None:
    """Logs the plan again if the downloaded weights have another dtype than their config states."""
    if plan.sizes == announced.sizes:
        return
    log.info(f"With the weights as they are stored: {_memory(plan)}")
    _warn_unless_it_fits(config, plan, capacity)


def announce_extension(config: Config, done: int, old_steps: int, steps: int) -> None:
    before, _ = schedule(config.optim, done, old_steps)
    after, _ = schedule(config.optim, done + 1, steps)
    change = f"stays at {after:.3g}"
    if after != before:
        change = f"was {before:.3g} at step {done:,}, and will be {after:.3g} at the next"
    log.info(
        f"Extending the run from {old_steps:,} to {steps:,} steps. It now follows the "
        f"{config.optim.schedule} schedule of {steps:,} steps: the learning rate {change}."
    )


def _memory(plan: Plan) -> str:
    return f"{plan.choices}; about {plan.total / GIB:.1f} GiB a rank"


def _warn_unless_it_fits(config: Config, plan: Plan, capacity: int) -> None:
    if not plan.fits(capacity):
        log.warning(
            f"A rank has {capacity / GIB:.1f} GiB, which may not be enough. "
            + advice(config, plan, capacity)
        )
