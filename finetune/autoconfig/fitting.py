"""Fits a drafted config to its devices: the layout, and whatever saves enough memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from finetune.autoconfig.draft import Draft
from finetune.backends.runtime import GIB
from finetune.config.schema import Config
from finetune.errors import UserError
from finetune.parallel.layout import AXES, Layout
from finetune.planning.advice import advice
from finetune.planning.images import ImageLoad
from finetune.planning.layouts import best_layout, comparison
from finetune.planning.machine import Machine
from finetune.planning.plan import USABLE, Plan, RecordTokens
from finetune.planning.planner import ADAPTER_SHARE, blueprint_for, can_reshard_adapters, make_plan
from finetune.planning.rollouts import samples_locally
from finetune.planning.validation import refuse_what_cannot_run
from finetune.weights.base import BaseModel

_TO_FIT = "or it would not fit"
_FEWEST_BYTES = {None: 2, "int8": 1, "fp8": 1, "nf4": 0.5}  # for a weight


@dataclass
class MemoryFitter:
    base: BaseModel
    machine: Machine
    adapter_parameters: int  # parameters, at lora.rank 1
    images: ImageLoad | None
    record_tokens: RecordTokens | None
    # By rank and quantisation, since a blueprint is slow to count.
    _counted: dict[tuple[int, str | None], Plan] = field(default_factory=dict)

    def fit(self, draft: Draft) -> tuple[Draft, Plan]:
        """Returns the first candidate that fits the machine's memory, with its plan."""
        capacity = self.machine.capacity
        drafts = list(self._candidates(draft))
        for candidate in drafts:
            weights = self.base.backbone.parameter_count * _FEWEST_BYTES[candidate.config.quantize]
            if candidate is not drafts[-1] and weights > USABLE * capacity * self.machine.devices:
                continue  # the weights alone are too large
            draft, plan = self._with_layout(candidate)
            if plan.fits(capacity):
                return self._without_needless_offloading(draft, plan)
        tried = [key for key in draft.chosen if draft.reasons[key] == _TO_FIT]
        changes = ", ".join(f"{key}: {draft.chosen[key]}".lower() for key in tried)
        raise UserError(
            f"{self.base.files.name} does not fit {self.machine}. It needs devices of "
            f"{plan.total / USABLE / GIB:,.1f} GiB{changes and f', even with {changes}'}. "
            f"{advice(draft.config, plan, capacity)}"
        )

    def _layout(self, config: Config) -> Layout:
        layout = Layout.of(config, self.machine.devices)
        refuse_what_cannot_run(config, layout, self.base.backbone, self.machine.backend)
        return layout

    def _plan(self, config: Config) -> Plan:
        backend = self.machine.backend
        key = config.lora.rank, config.quantize
        if earlier := self._counted.get(key):
            blueprint = earlier.blueprint
        else:
            blueprint = blueprint_for(config, self.base, backend.dtype(config.dtype))
        layout = self._layout(config)
        capacity = self.machine.capacity
        plan = make_plan(config, blueprint, layout, backend, capacity, earlier, self.images)
        plan = replace(plan, record_tokens=self.record_tokens)
        self._counted[key] = plan
        return plan

    def _rank_within(self, share: float, rank: int) -> int:
        """Halves `rank` until the float32 adapters fit in `share` of one device's memory."""
        while rank > 1 and 4 * rank * self.adapter_parameters > share * self.machine.capacity:
            rank //= 2
        return rank

    def _candidates(self, draft: Draft) -> Iterator[Draft]:
        """Yields drafts that need ever less memory. Changes add up, and the user's keys stay."""
        self._layout(draft.config)
        yield draft
        config = draft.config
        rank = config.lora.rank
        plan = self._plan(config)
        # Resharded adapters take little of each device, so their rank is lowered only at the last.
        reshards = can_reshard_adapters(plan) and config.parallel.reshard_adapters is not False
        shards = plan.layout.shard if reshards else 1
        changes = [
            ("offload_activations", self.machine.backend.offloads),
            ("lora.rank", rank if reshards else self._rank_within(ADAPTER_SHARE, rank)),
            ("quantize", "int8"),
            ("quantize", "nf4"),
            ("lora.rank", self._rank_within(shards * ADAPTER_SHARE / 4, rank)),
        ]
        for key, value in changes:
            candidate = draft.copy()
            candidate.choose(key, value, _TO_FIT)
            try:
                self._layout(candidate.config)
            except UserError:  # it doesn't go with this model, this device or the user's keys
                continue
            if candidate.config != draft.config:
                draft = candidate
                yield draft

    def _with_layout(self, draft: Draft) -> tuple[Draft, Plan]:
        """Adds the layout that `plan` would recommend, unless the user gave an axis."""
        config, capacity = draft.config, self.machine.capacity
        plan = self._plan(config)
        if self.machine.devices == 1 or draft.is_given(*(f"parallel.{axis}" for axis in AXES)):
            return draft, plan
        best = best_layout(config, plan, capacity)
        if best is None or best.layout == plan.layout:
            return draft, plan
        if not plan.fits(capacity):
            reason = _TO_FIT
        elif config.objective.generates and not samples_locally(plan, capacity):
            reason = "or sampling would gather the weights for each token"
        else:
            reason = comparison(config, best, plan, capacity)
        draft = draft.copy()
        for axis, size in best.layout.sizes.items():
            if size > 1:
                draft.choose(f"parallel.{axis}", size, reason)
        return draft, best

    def _without_needless_offloading(self, draft: Draft, plan: Plan) -> tuple[Draft, Plan]:
        """Turns activation offloading off again if a later change has made room."""
        other = draft.copy()
        if not other.chosen.pop("offload_activations", False):
            return draft, plan
        other_plan = self._plan(other.config)
        if other_plan.fits(self.machine.capacity):
            return other, other_plan
        return draft, plan
