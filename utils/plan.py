"""Estimates memory on each device, and says whether a run fits. Downloads no weights."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.config.parsing import load_config
from finetune.config.schema import Config
from finetune.errors import UserError, log
from utils._arguments import number

if TYPE_CHECKING:
    from finetune.hub import ModelFiles
    from finetune.planning.plan import Plan
    from finetune.weights.base import BaseModel

_GIB = 2**30
_QUICK_DATA_BYTES = 20 * 10**6


def _parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Config keys can be overridden.", allow_abbrev=False
    )
    add = parser.add_argument
    add("config", type=Path)
    add("--devices", type=number(int), help="ranks (default: this machine's GPUs, or the fewest)")
    add("--memory", type=number(float), metavar="GIB", help="of a device (default: this machine's)")
    return parser.parse_known_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    args, overrides = _parse(arguments)
    config = load_config(args.config, overrides)

    from finetune.backends import detection
    from finetune.parallel.layout import Layout
    from finetune.parallel.refusals import refuse_what_cannot_run
    from finetune.planning.advice import advice, model_warnings
    from finetune.planning.layouts import best_layout
    from finetune.planning.planner import blueprint_for, make_plan
    from finetune.weights.opening import open_base

    backend = detection.backend_to_plan_for(config.device, memory_is_given=bool(args.memory))
    layout = Layout.of(config, args.devices or detection.gpu_count() or None)
    if args.memory:
        capacity = args.memory * _GIB
    else:
        capacity = detection.typical_capacity(backend, layout.world)
    base = open_base(config.model_id_or_path, config.backbone)
    refuse_what_cannot_run(config, layout, base.backbone, backend)
    blueprint = blueprint_for(config, base, backend.dtype(config.dtype))
    plan = make_plan(config, blueprint, layout, backend, capacity)

    for warning in model_warnings(plan):
        log.warning(warning)
    plan, lines = _with_the_data(config, base.files, plan, capacity)
    _show_memory(base, plan)
    _show_longest_sample(plan, capacity)
    for line in lines:
        log.info(line)
    if layout.world > 1 and (best := best_layout(config, plan, capacity)):
        log.info(
            f"Recommended layout: {best.layout} "
            f"({best.total / _GIB:.1f} GiB, {best.layout.data} data-parallel ranks)"
        )
    if plan.fits(capacity):
        log.info(f"It fits in {capacity / _GIB:.3g} GiB.")
        return 0
    log.info(f"It does not fit in {capacity / _GIB:.3g} GiB. {advice(config, plan, capacity)}")
    return 1


def _show_memory(base: "BaseModel", plan: "Plan") -> None:
    trainable, total = base.counts(plan.blueprint)
    log.info(f"{base.files.name}: {trainable:,} trainable of {total:,} parameters")
    dtype = str(plan.blueprint.dtype).removeprefix("torch.")
    log.info(
        f"{plan.layout.world} x {plan.backend.name} in {dtype}, {plan.layout}; "
        f"{plan.recomputed_blocks} blocks recomputed\n"
    )
    for part, size in {**plan.parts, "total on each device": plan.total}.items():
        log.info(f"  {part:38}{size / _GIB:8.2f} GiB")
    if plan.offload:
        log.info(f"  {'and in host memory':38}{plan.offloaded_bytes / _GIB:8.2f} GiB")


def _show_longest_sample(plan: "Plan", capacity: float) -> None:
    from finetune.planning.advice import longest_sample

    longest = longest_sample(plan, capacity, offload=False)
    if not longest:
        return
    line = f"\nThe longest sample that fits has about {longest:,} tokens"
    if plan.backend.offloads:
        line += f", or {longest_sample(plan, capacity, offload=True):,} with offload_activations"
    log.info(f"{line}.")


def _with_the_data(
    config: Config, files: "ModelFiles", plan: "Plan", capacity: float
) -> tuple["Plan", list[str]]:
    """The plan for the real passes, if the data is quick to read, and what to say of the steps."""
    from finetune.data.dataset import Dataset
    from finetune.data.sources import sources_of
    from finetune.data.statistics import statistics, step_size
    from finetune.planning.workload import fit_to_data, remarks
    from finetune.tokenizer.opening import open_codec, read_template

    packs_per_step = plan.layout.data * config.num_microbatches
    size = f"\nA step takes {step_size(config, packs_per_step)}."
    try:
        paths = [path for source in sources_of(config.data) for path in source.files]
        if sum(path.stat().st_size for path in paths) > _QUICK_DATA_BYTES:
            raise UserError("The data is large; `finetune validate-data` counts them.")
        template = read_template(config.chat_template) if config.chat_template else None
        data = Dataset.prepare(
            config,
            open_codec(
                files,
                template,
                template_kwargs=config.chat_template_kwargs,
                tokenizer=config.tokenizer,
            ),
        )
        stats = statistics(data, packs_per_step)
    except UserError as error:
        return plan, [size, f"Steps and epochs are not counted. {error}"]
    trained = [row for row in stats["sources"] if "epochs" in row]
    epochs = ", ".join(f"{row['epochs']:.3g} epochs of {row['source']}" for row in trained)
    workload = fit_to_data(data, plan, capacity)
    lines = [size, f"{stats['steps']:,} steps: {epochs}", workload.summary()]
    return workload.plan, lines + remarks(data, plan, workload)


if __name__ == "__main__":
    command.run(main)
