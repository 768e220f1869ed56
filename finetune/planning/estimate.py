"""A config's plan for some devices, with no weights downloaded and no device started."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from finetune.backends import detection
from finetune.backends.backend import GIB
from finetune.config.schema import Config
from finetune.data.copies import TooLarge, require_within
from finetune.data.dataset import Dataset
from finetune.data.sources import sources_of
from finetune.data.statistics import statistics, step_size
from finetune.errors import Failure, UserError, log
from finetune.parallel.layout import Layout
from finetune.parallel.refusals import refuse_what_cannot_run
from finetune.planning.advice import advice, model_warnings
from finetune.planning.machine import Machine
from finetune.planning.plan import Plan
from finetune.planning.planner import blueprint_for, make_plan
from finetune.planning.workload import fit_to_data, remarks
from finetune.tokenizer.opening import codec_for
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_base

_QUICK_DATA_BYTES = 20 * 10**6


@dataclass(frozen=True)
class PlanResult:
    fits: bool
    gib: float  # on each device
    parts: dict[str, float]  # of that
    trainable_parameters: int
    parameters: int
    advice: str | None  # if it doesn't fit


class Estimate(NamedTuple):
    base: BaseModel
    plan: Plan
    capacity: float  # of a device
    steps: int | None  # None unless the data was read
    about_steps: list[str]
    data_error: Failure | None = None  # why it was not, unless it is only large

    def result(self, config: Config) -> PlanResult:
        plan = self.plan
        fits = plan.fits(self.capacity)
        trainable, total = self.base.counts(plan.blueprint)
        return PlanResult(
            fits=fits,
            gib=plan.total / GIB,
            parts={part: size / GIB for part, size in plan.parts.items()},
            trainable_parameters=trainable,
            parameters=total,
            advice=None if fits else advice(config, plan, self.capacity),
        )


def estimate(config: Config, devices: int | None, memory: float | None) -> Estimate:
    """`memory` is in GiB. What is None is this machine's."""
    layout = Layout.of(config, devices or detection.gpu_count() or None)
    machine = Machine.of(config, layout.world, memory)
    backend = machine.backend
    capacity = machine.capacity
    base = open_base(config.model_id_or_path, config.backbone)
    refuse_what_cannot_run(config, layout, base.backbone, backend)
    blueprint = blueprint_for(config, base, backend.dtype(config.dtype))
    plan = make_plan(config, blueprint, layout, backend, capacity)
    for warning in model_warnings(plan):
        log.warning(warning)
    return _with_the_data(config, base, plan, capacity)


def _with_the_data(config: Config, base: BaseModel, plan: Plan, capacity: float) -> Estimate:
    """The plan for the real passes, if the data is quick to read, and what to say of the steps."""
    packs_per_step = plan.layout.data * config.num_microbatches
    size = f"\nA step takes {step_size(config, packs_per_step)}."
    try:
        sources = sources_of(config.data, config.evaluates, max_bytes=_QUICK_DATA_BYTES)
        paths = [Path(file) for source in sources for file in source.files]
        require_within(sum(path.stat().st_size for path in paths), _QUICK_DATA_BYTES)
        data = Dataset.of(sources, config, codec_for(config, base.files))
        stats = statistics(data, packs_per_step)
    except UserError as error:
        lines = [size, f"Steps and epochs are not counted. {error}"]
        failure = None if isinstance(error, TooLarge) else Failure.of(error)
        return Estimate(base, plan, capacity, steps=None, about_steps=lines, data_error=failure)
    trained = [row for row in stats["sources"] if "epochs" in row]
    epochs = ", ".join(f"{row['epochs']:.3g} epochs of {row['source']}" for row in trained)
    workload = fit_to_data(data, plan, capacity)
    lines = [size, f"{stats['steps']:,} steps: {epochs}", workload.summary()]
    lines += remarks(data, plan, workload)
    return Estimate(base, workload.plan, capacity, steps=stats["steps"], about_steps=lines)
