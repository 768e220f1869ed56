"""Fits a plan to the micro-batches that the data really makes, and forecasts what they compute."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_

import numpy as np

from finetune.batching.prefix_tree import PeakTokens, peak_tokens
from finetune.batching.scheduler import Scheduler, computed_tokens
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.packing import Pack, Part, evaluation_chunks
from finetune.data.record_steps import count_records
from finetune.objectives import objective_for
from finetune.objectives.objective import Objective
from finetune.planning.images import image_tokens_on_rank
from finetune.planning.plan import Plan, RecordTokens
from finetune.planning.planner import full_speed_tokens, in_pipeline_rounds, resolve_auto
from finetune.planning.rollouts import Rollouts

# How many of a run's tokens a forecast schedules. Each sample counts as _TOKENS_PER_SAMPLE more.
_QUICK_FORECAST = 4 * 10**6
LONG_FORECAST = 2 * 10**8
_TOKENS_PER_SAMPLE = 200
_BRIEF_FORECAST = 4 * 10**5
_WORTH_A_TRUNK = 0.9  # of the tokens of an evaluation
_WORTH_TELLING = 0.6  # of the tokens that are computed now
_ADVISED_RECORDS = 8


@dataclass(frozen=True)
class Forecast:
    """Totals and peaks over a run's first steps, from scheduling them without training."""

    steps: int = 0
    tokens: int = 0
    computed: int = 0
    most_microbatches: int = 0  # on a rank in a step
    peak: PeakTokens = PeakTokens()
    first_step: int = 0  # its computed tokens
    image_tokens: int = 0  # of each rank's distinct images in each step
    held_image_tokens: int = 0  # the most on a rank at once

    @property
    def share(self) -> float:
        return self.computed / max(self.tokens, 1)


@dataclass(frozen=True)
class Workload:
    """A plan that is fitted to the data, with the schedulers that keep within it."""

    plan: Plan
    scheduler: Scheduler
    evaluation_scheduler: Scheduler
    forecast: Forecast
    steps: int
    rollouts: Rollouts | None = None  # where each step samples its answers

    @property
    def keeps_trunks(self) -> bool:
        return self.scheduler.keeps_trunks or self.evaluation_scheduler.keeps_trunks

    def _over_the_run(self, seen: int) -> int:
        return seen * self.steps // max(self.forecast.steps, 1)

    @property
    def computed_tokens(self) -> int:
        return self._over_the_run(self.forecast.computed)

    @property
    def image_tokens(self) -> int:
        """The tokens of the images whose features the steps need, once for a step and a rank."""
        return self._over_the_run(self.forecast.image_tokens)

    def summary(self) -> str:
        text = self._about_tokens()
        if images := self.plan.images:
            lora = self.plan.blueprint.lora
            text += f"\n{images.summary(trains=bool(lora and lora.vision))}"
        return text

    def _about_tokens(self) -> str:
        forecast = self.forecast
        if self.rollouts:
            return (
                f"{self.rollouts.summary()} Micro-batches have up to "
                f"{forecast.peak.running:,} tokens."
            )
        about = "" if self.forecast.steps == self.steps else "about "
        return (
            f"The run computes {about}{self.computed_tokens:,} of its "
            f"{self._over_the_run(forecast.tokens):,} tokens ({forecast.share:.1%}), "
            f"in micro-batches of up to {forecast.peak.running:,}."
        )


def _forecast(
    steps: Iterable[list[Pack]], objective: Objective, scheduler: Scheduler, budget: int
) -> Forecast:
    seen = Forecast()
    for packs in steps:
        samples = objective.samples_of(packs)
        by_rank = scheduler.microbatches(samples, [len(pack.rows) for pack in packs])
        tokens = sum(map(len, samples))
        computed = sum(map(computed_tokens, by_rank))
        images = [(0, 0)]
        if any(pack.column("image_tokens").any() for pack in packs):
            images = [image_tokens_on_rank(own, samples) for own in by_rank]
        seen = Forecast(
            steps=seen.steps + 1,
            tokens=seen.tokens + tokens,
            computed=seen.computed + computed,
            most_microbatches=max(seen.most_microbatches, *map(len, by_rank)),
            peak=reduce(or_, map(peak_tokens, by_rank), seen.peak),
            first_step=seen.first_step or computed,
            image_tokens=seen.image_tokens + sum(needed for needed, _ in images),
            held_image_tokens=max(seen.held_image_tokens, *(held for _, held in images)),
        )
        budget -= tokens + _TOKENS_PER_SAMPLE * len(samples)
        if budget <= 0:
            break
    return seen


def _tree_scheduler(config: Config, plan: Plan, objective: Objective) -> Scheduler:
    """Returns the scheduler of evaluations and of `records_per_step`, which ignores packs."""
    backbones = [blueprint.backbone for blueprint in plan.blueprints]
    has_trunks = all(backbone.keeps_trunks for backbone in backbones)
    size = min(full_speed_tokens(plan), plan.tokens)
    if config.records_per_step and config.batch_size > 1:
        size = config.pack_size
    shares = config.share_prefixes and all(backbone.shares_prefixes for backbone in backbones)
    # With static shapes, a scan can restart but not fork. And a context rank has room for one
    # target a token, where a fork has more.
    by_attention = all(backbone.shares_by_attention for backbone in backbones)
    if plan.static_shapes and (not by_attention or plan.layout.context > 1):
        shares = False
    return Scheduler(
        ranks=plan.layout.data,
        size=plan.tokens if plan.fixed_length else size,
        room=plan.tokens,
        shares=shares,
        keeps_trunks=shares and has_trunks and objective.splits_samples and not plan.fixed_length,
        one_sample_each=not all(backbone.packs_samples for backbone in backbones),
        most_targets=plan.tokens if plan.static_shapes else math.inf,
    )


def _training_scheduler(config: Config, plan: Plan, for_trees: Scheduler) -> Scheduler:
    if config.records_per_step:
        return for_trees
    has_dropout = config.lora.enable and config.lora.dropout > 0
    return replace(
        for_trees,
        packs_per_rank=config.num_microbatches,
        keeps_packs=has_dropout or plan.fixed_length,
        shares=for_trees.shares and not plan.fixed_length,  # what it saved would be padded again
    )


def _longest_in(part: Part) -> int:
    """Returns the most tokens that must share a micro-batch: a sample's, or a preference pair's."""
    lengths = part.column("length") - 1
    if part.has_groups:
        lengths = np.add.reduceat(lengths, [pair.start for pair in part.records()])
    return int(lengths.max())


def _fitted_plan(
    data: Dataset,
    plan: Plan,
    scheduler: Scheduler,
    forecast: Forecast,
    is_exact: bool,
    capacity: float,
) -> Plan:
    config = data.config
    if config.records_per_step and forecast.computed and not config.objective.generates:
        records = forecast.steps * config.records_per_step
        in_a_record = RecordTokens(forecast.tokens / records, forecast.computed / records)
        plan = replace(plan, record_tokens=in_a_record)
    if plan.fixed_length:
        return in_pipeline_rounds(config, plan, forecast.most_microbatches, capacity)
    longest = max(map(_longest_in, data.train + data.evaluation), default=1)
    in_a_step = math.inf
    if config.objective.generates:
        longest = config.seq_len if config.objective.has_tools else longest
        longest += config.objective.max_tokens
        in_a_step = longest * (config.records_per_step or 1) * config.objective.group_size
    peak = forecast.peak | PeakTokens(longest)
    if not is_exact:
        is_split_to_size = config.records_per_step and scheduler.keeps_trunks
        peak |= PeakTokens(int(min(scheduler.size if is_split_to_size else plan.tokens, in_a_step)))
    if plan.images:
        density = forecast.held_image_tokens / (peak.running + peak.waiting)
        if not is_exact:
            density = max(density, plan.images.density)
        plan = replace(plan, images=replace(plan.images, density=density))
    return resolve_auto(config, plan.with_peak(peak), capacity)


def _fits(plan: Plan, capacity: float, trains: bool, peak: PeakTokens) -> bool:
    if not trains:
        peak = PeakTokens(peak.running, kept_keys=peak.kept_keys, forks=peak.forks)
    return peak | plan.peak == plan.peak or plan.with_peak(peak).fits(capacity)


def fit_to_data(
    data: Dataset,
    plan: Plan,
    capacity: float,
    objective: Objective,
    budget: int = _QUICK_FORECAST,
    longest_sample: int | None = None,
) -> Workload:
    """Fits a plan that was made from the config alone to the micro-batches of the data's steps.

    `longest_sample` is for a step source whose samples are not the data's, and can't be foreseen.
    """
    config = data.config
    layout = plan.layout
    packs_per_step = layout.data * config.num_microbatches
    steps = data.steps(packs_per_step)
    for_trees = _tree_scheduler(config, plan, objective)
    scheduler = _training_scheduler(config, plan, for_trees)
    while True:
        forecast = _forecast(data.step_packs(packs_per_step), objective, scheduler, budget)
        is_exact = forecast.steps == steps and not longest_sample and not config.objective.generates
        forecast = replace(forecast, peak=forecast.peak | PeakTokens(longest_sample or 0))
        fitted = _fitted_plan(data, plan, scheduler, forecast, is_exact, capacity)
        if fitted.fits(capacity) or not forecast.peak.kept_keys:
            break
        scheduler = replace(scheduler, keeps_trunks=False)

    # Ranks that exchange weights, tokens or gradients within a micro-batch must run in lockstep.
    runs_apart = bool(fitted.blueprint.lora) and fitted.holds_all_weights
    runs_apart = runs_apart and not fitted.fixed_length
    if fitted.teacher and layout.world > 1:
        runs_apart = False
    may_need_trunks = forecast.peak.kept_keys > 0 or bool(config.records_per_step and not is_exact)
    scheduler = replace(
        scheduler,
        keeps_trunks=scheduler.keeps_trunks and may_need_trunks,
        room=fitted.tokens,
        lockstep=not runs_apart,
        multiple=fitted.microbatches if layout.pipeline > 1 else 1,
        fits=partial(_fits, fitted, capacity, True),
    )
    for_evaluation = replace(
        for_trees,
        size=min(for_trees.size, fitted.tokens),
        room=fitted.tokens,
        lockstep=not runs_apart,
        fits=partial(_fits, fitted, capacity, False),
    )
    if not scheduler.keeps_trunks and not _gains_from_trunks(data, objective, for_evaluation):
        for_evaluation = replace(for_evaluation, keeps_trunks=False)
    workload = Workload(fitted, scheduler, for_evaluation, forecast, steps)
    return _with_sampler(workload, data, capacity) if config.objective.generates else workload


def _with_sampler(workload: Workload, data: Dataset, capacity: float) -> Workload:
    """Gives the KV cache room for all of a rank's answers at their longest, or what is left."""
    config = data.config
    prompt = max(map(_longest_in, data.train + data.evaluation), default=1)
    if config.objective.has_tools:  # their definitions are not in the token cache
        prompt = config.seq_len
    held_out = sum(map(count_records, data.evaluation))
    rollouts = Rollouts.of(config, workload.plan, capacity, prompt, held_out)
    return replace(workload, plan=rollouts.added_to(workload.plan, capacity), rollouts=rollouts)


def _gains_from_trunks(data: Dataset, objective: Objective, scheduler: Scheduler) -> bool:
    """Returns whether evaluation saves enough to pay for the key copies that trunks need."""
    groups = evaluation_chunks(data.eval_packs(), scheduler.ranks)
    keeping = _forecast(groups, objective, scheduler, _BRIEF_FORECAST)
    repeating = _forecast(
        groups, objective, replace(scheduler, keeps_trunks=False), _BRIEF_FORECAST
    )
    return keeping.computed < _WORTH_A_TRUNK * repeating.computed


def remarks(data: Dataset, plan: Plan, workload: Workload) -> list[str]:
    """Returns tips on the step size. `plan` is the one that `workload` was fitted from."""
    config = data.config
    if config.records_per_step:
        if config.num_microbatches > 1 and plan.layout.pipeline == 1:
            return ["num_microbatches has no effect beside records_per_step. Remove it."]
        return []
    if not data.train:
        return []
    first_step = next(data.step_packs(plan.layout.data * config.num_microbatches))
    records = max(sum(map(count_records, first_step)), _ADVISED_RECORDS * plan.layout.data)
    objective = objective_for(config)
    scheduler = _tree_scheduler(config, plan, objective)
    as_trees = _forecast(data.steps_of_records(records), objective, scheduler, _BRIEF_FORECAST)
    if as_trees.share >= _WORTH_TELLING * workload.forecast.share:
        return []
    return [
        f"These samples share long prefixes. With records_per_step: {records}, a run would compute "
        f"{as_trees.share:.0%} of their tokens, and not {workload.forecast.share:.0%}."
    ]
