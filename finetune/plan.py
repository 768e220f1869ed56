"""A config's plan for some devices, with no weights downloaded and no device started."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from finetune.autoconfig.defaults import data_with_defaults, opened_as_a_run
from finetune.autoconfig.image_sizes import first_image_sizes
from finetune.autoconfig.rollout_rules import step_size_for
from finetune.backends import detection
from finetune.backends.gpus import Gpu
from finetune.backends.runtime import GIB
from finetune.config.schema import Config, with_values
from finetune.data.checks import check_lengths, context_length
from finetune.data.column_roles import read_for, settled_sources
from finetune.data.copies import TooLarge, require_within
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics, step_size
from finetune.data.sources.source import Source, sources_of
from finetune.errors import Failure, UserError, brief, log
from finetune.objectives import objective_for
from finetune.parallel.layout import Layout
from finetune.planning.advice import advice, model_warnings
from finetune.planning.duration import Work, hours, tower_flops, tower_hours
from finetune.planning.images import ImageLoad
from finetune.planning.layouts import best_layout
from finetune.planning.machine import Machine
from finetune.planning.plan import Plan
from finetune.planning.planner import blueprint_for, make_plan
from finetune.planning.rollouts import Rollouts, answers_to_evaluate
from finetune.planning.traffic import Load, Traffic
from finetune.planning.validation import (
    checked_vision,
    refuse_what_cannot_run,
    refuse_what_takes_no_images,
)
from finetune.planning.workload import fit_to_data, remarks
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import RecordError
from finetune.tokenizer.image_processor import has_image_processor
from finetune.tokenizer.opening import codec_for
from finetune.weights.base import BaseModel

_QUICK_DATA_BYTES = 20 * 10**6
_DATA_BYTES_TO_TIME = 200 * 10**6  # for someone who asks about hours, which need the data
_ASSUMED_SIZE = 1024, 768  # of an image, where none can be read
TOKENS_OF_A_RATE = 10**8
STEPS_OF_A_RATE = 100  # where each step samples its answers
Range = tuple[float, float]


@dataclass(frozen=True)
class ImageResult:
    distinct: int
    most_tokens: int  # of one
    share_of_tokens: float
    tower_flops: float  # over the whole run
    cache_gb: float  # that a frozen tower's features take
    cache_room_gb: float  # on this machine
    tower_hours: Range | None  # the part of `hours`


@dataclass(frozen=True)
class LayoutResult:
    parallel: dict[str, int]  # the size of each axis
    gib: float  # on each device
    received_gib: dict[str, float]  # by a rank in a step, by kind
    step_tokens: int  # in that step, over all ranks

    @staticmethod
    def of(config: Config, plan: Plan) -> "LayoutResult":
        load = Load.of(config, plan)
        received = Traffic.of_step(plan, load).by_kind
        return LayoutResult(
            parallel=plan.layout.sizes,
            gib=plan.total / GIB,
            received_gib={kind: size / GIB for kind, size in received.items()},
            step_tokens=round(load.tokens * plan.layout.data),
        )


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
    images: ImageResult | None = None  # if the data was read, and has any
    # On several devices: the config's layout, and the one to use, if any fits.
    layout: LayoutResult | None = None
    recommended: LayoutResult | None = None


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
        is_parallel = plan.layout.world > 1
        best = best_layout(self.config, plan, self.capacity) if is_parallel else None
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
            images=self._image_result(is_timed=time is not None),
            layout=LayoutResult.of(self.config, plan) if is_parallel else None,
            recommended=LayoutResult.of(self.config, best) if best else None,
        )

    def _image_result(self, is_timed: bool) -> ImageResult | None:
        config, plan, work = self.config, self.plan, self.work
        if plan.images is None or work is None:
            return None
        return ImageResult(
            distinct=plan.images.count,
            most_tokens=plan.images.most_tokens,
            share_of_tokens=plan.images.share,
            tower_flops=tower_flops(config, plan, work),
            cache_gb=plan.images.disk_bytes / 1e9,
            cache_room_gb=plan.images.cache_room / 1e9,
            tower_hours=tower_hours(config, plan, work, self.gpu)
            if self.gpu and is_timed
            else None,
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
    config, base = opened_as_a_run(config)
    refuse_what_cannot_run(config, layout, base.backbone, machine.backend)
    max_bytes = _DATA_BYTES_TO_TIME if gpu or price else _QUICK_DATA_BYTES
    sources: list[Source] = []
    try:
        sources = sources_of(config.data, not config.no_eval, max_bytes=max_bytes)
        data, codec = _data_within(max_bytes, sources, config, base, layout, machine)
    except UserError as error:
        return _without_data(config, base, layout, machine, price, error, sources)

    config = data.config
    vision = checked_vision(data, base, codec, layout, machine.backend)
    dtype = machine.backend.dtype(config.dtype)
    images = ImageLoad.of(data, base, dtype, vision) if vision else None
    plan = _plan(config, base, layout, machine, images)
    stats = statistics(data, layout.data * config.num_microbatches)
    trained = [row for row in stats["sources"] if "epochs" in row]
    epochs = ", ".join(f"{row['epochs']:.3g} epochs of {row['source']}" for row in trained)
    workload = fit_to_data(data, plan, machine.capacity, objective_for(config))
    lines = [_size_of_a_step(config, layout), f"{stats['steps']:,} steps: {epochs}"]
    if images:
        lines.append(
            f"Images are {images.share:.0%} of the tokens, with up to {images.most_tokens:,} each."
        )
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
    sources: list[Source],
) -> Estimate:
    if config.objective.generates and not config.records_per_step:
        prompts, _ = step_size_for(config, machine.backend, layout.data)
        config = with_values(config, {"records_per_step": prompts})
    images, about_images = _assumed_images(config, base, layout, machine, sources)
    plan = _plan(config, base, layout, machine, images)
    lines = [_size_of_a_step(config, layout), f"Steps and epochs are not counted. {error}"]
    lines += about_images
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


def _assumed_images(
    config: Config, base: BaseModel, layout: Layout, machine: Machine, sources: list[Source]
) -> tuple[ImageLoad | None, list[str]]:
    """Plans for the images that the first records or the config's keys show. Says what it did."""
    if not has_image_processor(base.files):
        return None, []
    sizes = []
    with suppress(UserError):  # the data's fault is reported already
        sizes = first_image_sizes(settled_sources(read_for(config.objective, sources)))
    if not (sizes or config.lora.vision or config.processor_kwargs or config.data.image_hosts):
        return None, ["Any images are not counted."]
    refuse_what_takes_no_images(config, layout, machine.backend)
    width, height = size = sizes[-1] if sizes else _ASSUMED_SIZE
    try:
        images = ImageLoad.assuming(config, base, machine.backend.dtype(config.dtype), size)
    except RecordError as error:
        raise UserError(f"The data can't be trained on: {error}.") from None
    return images, [
        f"This is for micro-batches full of images of {width:,} x {height:,} pixels, which take "
        f"{images.most_tokens:,} tokens each. The tower's time and the disk for its features are "
        "not counted."
    ]


def _check_price(price: object, machine: Machine) -> None:
    if isinstance(price, bool) or not isinstance(price, int | float) or not 0 < price < math.inf:
        raise UserError(
            f"--price should be a number above 0, for one GPU-hour, and not {brief(price, 40)}."
        )
    if machine.gpu is None:
        raise UserError("--price needs a GPU whose speed is known. Name one, as with --gpu h100.")


def _data_within(
    max_bytes: int,
    sources: list[Source],
    config: Config,
    base: BaseModel,
    layout: Layout,
    machine: Machine,
) -> tuple[Dataset, Codec]:
    paths = [Path(file) for source in sources for file in source.files]
    require_within(sum(path.stat().st_size for path in paths), max_bytes)
    codec = codec_for(config, base.files)
    data = data_with_defaults(
        config, base, codec, layout.data, sources=sources, backend=machine.backend
    )
    check_lengths(data.sources, data.config.seq_len, context_length(base.files))
    return data, codec


def _plan(
    config: Config, base: BaseModel, layout: Layout, machine: Machine, images: ImageLoad | None
) -> Plan:
    blueprint = blueprint_for(config, base, machine.backend.dtype(config.dtype))
    plan = make_plan(config, blueprint, layout, machine.backend, machine.capacity, images=images)
    for warning in model_warnings(plan):
        log.warning(warning)
    return plan


def _size_of_a_step(config: Config, layout: Layout) -> str:
    return f"\nA step takes {step_size(config, layout.data * config.num_microbatches)}."
