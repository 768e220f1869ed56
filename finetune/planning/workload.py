"""Fits a plan to the passes that the data really makes, and says what they compute."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from finetune.batching.prefix_tree import Load, load_of
from finetune.batching.scheduler import Scheduler, computed_tokens
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.packing import Pack, Part, in_groups
from finetune.data.record_steps import count_records
from finetune.objectives import objective_for
from finetune.objectives.objective import Objective
from finetune.planning.plan import Plan
from finetune.planning.planner import full_speed_tokens, settled

# How much of a run is looked through, in tokens. A sample costs as much time as this many more.
QUICK_LOOK = 4 * 10**6
LONG_LOOK = 2 * 10**8
_TOKENS_A_SAMPLE = 200
_GLANCE = 4 * 10**5
_WORTH_A_TRUNK = 0.9  # of the tokens of an evaluation
_WORTH_TELLING = 0.6  # of the tokens that are computed now
_ADVISED_RECORDS = 8
_MOST_PASSES_A_STAGE = 8


@dataclass(frozen=True)
class Forecast:
    """Of the steps that were looked through."""

    steps: int = 0
    tokens: int = 0
    computed: int = 0
    most_microbatches: int = 0  # on a rank in a step
    load: Load = Load()
    first_step: int = 0  # its computed tokens

    @property
    def share(self) -> float:
        return self.computed / max(self.tokens, 1)


@dataclass(frozen=True)
class Workload:
    plan: Plan
    scheduler: Scheduler
    evaluation_scheduler: Scheduler
    forecast: Forecast
    steps: int

    @property
    def keeps_trunks(self) -> bool:
        return self.scheduler.keeps_trunks or self.evaluation_scheduler.keeps_trunks

    def _over_the_run(self, seen: int) -> int:
        return seen * self.steps // max(self.forecast.steps, 1)

    @property
    def computed_tokens(self) -> int:
        return self._over_the_run(self.forecast.computed)

    def summary(self) -> str:
        forecast = self.forecast
        about = "" if self.forecast.steps == self.steps else "about "
        return (
            f"The run computes {about}{self.computed_tokens:,} of its "
            f"{self._over_the_run(forecast.tokens):,} tokens ({forecast.share:.1%}), "
            f"in passes of up to {forecast.load.in_a_microbatch:,}."
        )


def _look_through(
    steps: Iterable[list[Pack]], objective: Objective, scheduler: Scheduler, budget: int
) -> Forecast:
    seen = Forecast()
    for packs in steps:
        samples = objective.samples_of(packs)
        by_rank = scheduler.microbatches(samples, [len(pack.rows) for pack in packs])
        tokens = sum(pack.tokens for pack in packs)
        load = seen.load
        for cuts in by_rank:
            load |= load_of(cuts)
        seen = Forecast(
            steps=seen.steps + 1,
            tokens=seen.tokens + tokens,
            computed=seen.computed + sum(map(computed_tokens, by_rank)),
            most_microbatches=max(seen.most_microbatches, *map(len, by_rank)),
            load=load,
            first_step=seen.first_step or sum(map(computed_tokens, by_rank)),
        )
        budget -= tokens + _TOKENS_A_SAMPLE * len(samples)
        if budget <= 0:
            break
    return seen


def _tree_scheduler(config: Config, plan: Plan, objective: Objective) -> Scheduler:
    """As `records_per_step` and evaluation have it."""
    backbones = [blueprint.backbone for blueprint in plan.blueprints]
    has_trunks = all(backbone.keeps_trunks for backbone in backbones)
    size = min(full_speed_tokens(plan), plan.tokens)
    if config.records_per_step and config.batch_size > 1:
        size = config.pack_size
    shares = config.share_prefixes and all(backbone.shares_prefixes for backbone in backbones)
    # With static shapes, a scan can restart but not fork. And a context rank has room for one
    # target a token, where a fork has more.
    if plan.static_shapes and (not has_trunks or plan.layout.context > 1):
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
        packs_a_rank=config.num_microbatches,
        keeps_packs=has_dropout or plan.fixed_length,
        shares=for_trees.shares and not plan.fixed_length,  # what it saved would be padded again
    )


def _longest_sample(data: Dataset) -> int:
    parts = data.train + data.evaluation
    return max(map(_longest_in, parts), default=1)


def _longest_in(part: Part) -> int:
    """Of what can't be cut: a sample, or a whole pair."""
    lengths = part.column("length") - 1
    if part.has_groups:
        lengths = np.add.reduceat(lengths, [pair.start for pair in part.records()])
    return int(lengths.max())


def _passes_in_a_round(passes: int, stages: int) -> int:
    """A pipeline's schedule takes a fixed number. More leave it less idle, and hold memory."""
    rounds = max(math.ceil(passes / (_MOST_PASSES_A_STAGE * stages)), 1)
    return max(math.ceil(passes / (rounds * stages)), 1) * stages


def _fitted_plan(
    data: Dataset,
    plan: Plan,
    scheduler: Scheduler,
    forecast: Forecast,
    is_exact: bool,
    capacity: float,
) -> Plan:
    config = data.config
    if plan.layout.pipeline > 1 and config.records_per_step and config.num_microbatches == 1:
        microbatches = _passes_in_a_round(forecast.most_microbatches, plan.layout.pipeline)
        return settled(config, replace(plan, microbatches=microbatches), capacity)
    if plan.fixed_length:
        return plan
    load = forecast.load | Load(_longest_sample(data))
    if not is_exact:
        is_cut_to_size = config.records_per_step and scheduler.keeps_trunks
        load |= Load(scheduler.size if is_cut_to_size else plan.tokens)
    return settled(config, plan.under(load), capacity)


def _fits(plan: Plan, capacity: float, trains: bool, load: Load) -> bool:
    if not trains:
        load = Load(load.in_a_microbatch, kept_keys=load.kept_keys)
    return load | plan.load == plan.load or plan.under(load).fits(capacity)


def fit_to_data(
    data: Dataset,
    plan: Plan,
    capacity: float,
    objective: Objective,
    budget: int = QUICK_LOOK,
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
        forecast = _look_through(data.step_packs(packs_per_step), objective, scheduler, budget)
        is_exact = forecast.steps == steps and not longest_sample
        forecast = replace(forecast, load=forecast.load | Load(longest_sample or 0))
        fitted = _fitted_plan(data, plan, scheduler, forecast, is_exact, capacity)
        if fitted.fits(capacity) or not forecast.load.kept_keys:
            break
        scheduler = replace(scheduler, keeps_trunks=False)

    # Frozen weights that stay gathered are all that ranks would exchange within a pass.
    is_gathered = fitted.keep_gathered or layout.shard == 1
    runs_apart = bool(fitted.blueprint.lora) and is_gathered and not fitted.fixed_length
    if fitted.teacher and layout.world > 1:
        runs_apart = False
    may_need_trunks = forecast.load.kept_keys > 0 or bool(config.records_per_step and not is_exact)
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
    return Workload(fitted, scheduler, for_evaluation, forecast, steps)


def _gains_from_trunks(data: Dataset, objective: Objective, scheduler: Scheduler) -> bool:
    """A compiled block that keeps trunks copies its keys, so it does that only where it pays."""
    groups = in_groups(data.eval_packs(), scheduler.ranks)
    keeping = _look_through(groups, objective, scheduler, _GLANCE)
    repeating = _look_through(groups, objective, replace(scheduler, keeps_trunks=False), _GLANCE)
    return keeping.computed < _WORTH_A_TRUNK * repeating.computed


def remarks(data: Dataset, plan: Plan, workload: Workload) -> list[str]:
    """`plan` is the one that `workload` was fitted from."""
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
    as_trees = _look_through(data.steps_of_records(records), objective, scheduler, _GLANCE)
    if as_trees.share >= _WORTH_TELLING * workload.forecast.share:
        return []
    return [
        f"These samples share long prefixes. With records_per_step: {records}, a run would compute "
        f"{as_trees.share:.0%} of their tokens, and not {workload.forecast.share:.0%}."
    ]
