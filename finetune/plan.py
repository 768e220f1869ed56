"""A config's plan for some devices, with no weights downloaded and no device started."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from finetune.autoconfig.defaults import data_with_defaults
from finetune.autoconfig.rollout_rules import step_size_for
from finetune.backends import detection
from finetune.backends.gpus import Gpu
from finetune.backends.runtime import GIB
from finetune.config.schema import Config, with_values
from finetune.data.checks import check_lengths, context_length
from finetune.data.copies import TooLarge, require_within
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics, step_size
from finetune.data.sources.source import sources_of
from finetune.errors import Failure, UserError, brief, log
from finetune.objectives import objective_for
from finetune.parallel.layout import Layout
from finetune.planning.advice import advice, model_warnings
from finetune.planning.duration import Work, hours
from finetune.planning.plan import Machine, Plan
from finetune.planning.planner import blueprint_for, make_plan
from finetune.planning.rollouts import Rollouts, answers_to_evaluate
from finetune.planning.validation import refuse_what_cannot_run
from finetune.planning.workload import fit_to_data, remarks
from finetune.tokenizer.opening import codec_for
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_base

_QUICK_DATA_BYTES = 20 * 10**6
_DATA_BYTES_TO_TIME = 200 * 10**6  # for someone who asks about hours, which need the data
TOKENS_OF_A_RATE = 10**8
STEPS_OF_A_RATE = 100  # where each step samples its answers
Range = tuple[float, float]


@dataclass(frozen=True)
class PlanResult:
    fits: bool
    gib: float  # on each device
    parts: dict[str, float]  # of that
    trainable_parameters: int
    parameters: int
    advice: str | None  # if it doesn't fit
    gpu: str | None = None  # if it is a known one
    # Estimated ranges, where the run fits a known GPU and its tokens are counted:
    hours: Range | None = None
    cost: Range | None = None  # at the given price


class Estimate(NamedTuple):
    """A plan, with what the config and the data say about its steps."""

    config: Config  # with the keys that it left out, if the data was read
    base: BaseModel
    plan: Plan
    capacity: float  # of a device
    gpu: Gpu | None
    price: float | None  # of one GPU-hour
    work: Work | None  # None unless the data was read
    about_steps: list[str]
    data_error: Failure | None = None  # why it was not, unless it is only large
    rate: Work | None = None  # TOKENS_OF_A_RATE or STEPS_OF_A_RATE, in place of `work`

    @property
    def steps(self) -> int | None:
        return round(self.work.steps) if self.work else None

    def hours_and_cost(self) -> tuple[Range, Range | None]:
        """Returns the run's, or without its data, those of its rate. It needs a GPU."""
        work = self.work or self.rate
        assert self.gpu and work
        fewest, most = map(float, hours(self.config, self.plan, work, self.gpu))
        if self.price is None:
            return (fewest, most), None
        per_hour = self.price * self.plan.layout.world
        return (fewest, most), (fewest * per_hour, most * per_hour)

    def result(self) -> PlanResult:
        plan = self.plan
        fits = plan.fits(self.capacity)
        trainable, total = self.base.counts(plan.blueprint)
        time, cost = self.hours_and_cost() if fits and self.gpu and self.work else (None, None)
        return PlanResult(
            fits=fits,
            gib=plan.total / GIB,
            parts={part: size / GIB for part, size in plan.parts.items()},
            trainable_parameters=trainable,
            parameters=total,
            advice=None if fits else advice(self.config, plan, self.capacity),
            gpu=self.gpu.name if self.gpu else None,
            hours=time,
            cost=cost,
        )


def estimate(
    config: Config,
    devices: int | None,
    memory: float | None,
    gpu: str | None = None,
    price: float | None = None,
) -> Estimate:
    """Plans for `devices` of the named `gpu`, of `memory` GiB. Each defaults to this machine's."""
    layout = Layout.of(config, devices or detection.gpu_count() or None)
    machine = Machine.of(config, layout.world, memory, gpu)
    if price is not None:
        _check_price(price, machine)
    base = open_base(config.model_id_or_path, config.backbone)
    refuse_what_cannot_run(config, layout, base.backbone, machine.backend)
    try:
        max_bytes = _DATA_BYTES_TO_TIME if gpu or price else _QUICK_DATA_BYTES
        data = _data_within(max_bytes, config, base, layout, machine)
    except UserError as error:
        return _without_data(config, base, layout, machine, price, error)

    config = data.config
    plan = _plan(config, base, layout, machine)
    stats = statistics(data, layout.data * config.num_microbatches)
    trained = [row for row in stats["sources"] if "epochs" in row]
    epochs = ", ".join(f"{row['epochs']:.3g} epochs of {row['source']}" for row in trained)
    workload = fit_to_data(data, plan, machine.capacity, objective_for(config))
    lines = [_size_of_a_step(config, layout), f"{stats['steps']:,} steps: {epochs}"]
    lines += [workload.summary(), *remarks(data, plan, workload)]
    work = Work.of(data, workload)
    return Estimate(config, base, workload.plan, machine.capacity, machine.gpu, price, work, lines)


def _without_data(
    config: Config,
    base: BaseModel,
    layout: Layout,
    machine: Machine,
    price: float | None,
    error: UserError,
) -> Estimate:
    if config.objective.generates and not config.records_per_step:
        prompts, _ = step_size_for(config, machine.backend, layout.data)
        config = with_values(config, {"records_per_step": prompts})
    plan = _plan(config, base, layout, machine)
    lines = [_size_of_a_step(config, layout), f"Steps and epochs are not counted. {error}"]
    if "seq_len" in config.left_out:
        lines.append(f"This is for a seq_len of {config.seq_len:,}. A run takes the data's own.")
    rate = Work.of_full_microbatches(config, plan, TOKENS_OF_A_RATE)
    if config.objective.generates:
        held_out = answers_to_evaluate(config)
        rollouts = Rollouts.of(config, plan, machine.capacity, config.seq_len, held_out)
        plan = rollouts.added_to(plan, machine.capacity)
        rate = Work.of_rollouts(config, plan, rollouts, STEPS_OF_A_RATE)
        lines.append(rollouts.summary())
    failure = None if isinstance(error, TooLarge) else Failure.of(error)
    return Estimate(
        config, base, plan, machine.capacity, machine.gpu, price, None, lines, failure, rate
    )


def _check_price(price: object, machine: Machine) -> None:
    if isinstance(price, bool) or not isinstance(price, int | float) or not 0 < price < math.inf:
        raise UserError(
            f"--price should be a number above 0, for one GPU-hour, and not {brief(price, 40)}."
        )
    if machine.gpu is None:
        raise UserError("--price needs a GPU whose speed is known. Name one, as with --gpu h100.")


def _data_within(
    max_bytes: int, config: Config, base: BaseModel, layout: Layout, machine: Machine
) -> Dataset:
    sources = sources_of(config.data, not config.no_eval, max_bytes=max_bytes)
    paths = [Path(file) for source in sources for file in source.files]
    require_within(sum(path.stat().st_size for path in paths), max_bytes)
    codec = codec_for(config, base.files)
    data = data_with_defaults(
        config, base, codec, layout.data, sources=sources, backend=machine.backend
    )
    check_lengths(data.sources, data.config.seq_len, context_length(base.files))
    return data


def _plan(config: Config, base: BaseModel, layout: Layout, machine: Machine) -> Plan:
    blueprint = blueprint_for(config, base, machine.backend.dtype(config.dtype))
    plan = make_plan(config, blueprint, layout, machine.backend, machine.capacity)
    for warning in model_warnings(plan):
        log.warning(warning)
    return plan


def _size_of_a_step(config: Config, layout: Layout) -> str:
    return f"\nA step takes {step_size(config, layout.data * config.num_microbatches)}."
