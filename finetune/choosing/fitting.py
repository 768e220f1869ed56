"""Makes a draft fit its devices, by the changes that cost least."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from finetune.backends.backend import GIB
from finetune.choosing.draft import Draft
from finetune.config.schema import Config
from finetune.errors import UserError
from finetune.parallel.layout import Layout
from finetune.parallel.refusals import refuse_what_cannot_run
from finetune.planning.advice import ADAPTER_SHARE, advice
from finetune.planning.layouts import best_layout
from finetune.planning.machine import Machine
from finetune.planning.plan import USABLE, Plan
from finetune.planning.planner import blueprint_for, make_plan
from finetune.weights.base import BaseModel

_TO_FIT = "or it would not fit"
_FEWEST_BYTES = {None: 2, "int8": 1, "fp8": 1, "nf4": 0.5}  # for a weight


@dataclass
class Fitting:
    base: BaseModel
    machine: Machine
    adapters_a_rank: int  # parameters, at lora.rank 1
    # By rank and quantisation. A model with thousands of experts takes many seconds to count.
    _counted: dict[tuple[int, str | None], Plan] = field(default_factory=dict)

    def fitted(self, draft: Draft) -> tuple[Draft, Plan]:
        capacity = self.machine.capacity
        drafts = list(self._ever_leaner(draft))
        for leaner in drafts:
            if leaner is not drafts[-1] and self._is_hopeless(leaner.config):
                continue
            draft, plan = self._with_layout(leaner)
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
            blueprint, sizes = earlier.blueprint, earlier.sizes
        else:
            blueprint, sizes = blueprint_for(config, self.base, backend.dtype(config.dtype)), None
        layout = self._layout(config)
        plan = make_plan(config, blueprint, layout, backend, self.machine.capacity, sizes)
        self._counted[key] = plan
        return plan

    def _is_hopeless(self, config: Config) -> bool:
        """By the weights alone."""
        size = self.base.backbone.parameter_count * _FEWEST_BYTES[config.quantize]
        return size > USABLE * self.machine.capacity * self.machine.devices

    def _rank_within(self, share: float, rank: int) -> int:
        """Every device holds all the adapters, in float32, and many experts make them large."""
        while rank > 1 and 4 * rank * self.adapters_a_rank > share * self.machine.capacity:
            rank //= 2
        return rank

    def _ever_leaner(self, draft: Draft) -> Iterator[Draft]:
        """Each keeps the changes before it. What the user has set stays."""
        self._layout(draft.config)
        yield draft
        rank = draft.config.lora.rank
        changes = [
            ("offload_activations", self.machine.backend.offloads),
            ("lora.rank", self._rank_within(ADAPTER_SHARE, rank)),
            ("quantize", "int8"),
            ("quantize", "nf4"),
            ("lora.rank", self._rank_within(ADAPTER_SHARE / 4, rank)),
        ]
        for key, value in changes:
            leaner = draft.copy()
            leaner.choose(key, value, _TO_FIT)
            try:
                self._layout(leaner.config)
            except UserError:  # it doesn't go with this model, this device or the user's keys
                continue
            if leaner.config != draft.config:
                draft = leaner
                yield draft

    def _with_layout(self, draft: Draft) -> tuple[Draft, Plan]:
        capacity = self.machine.capacity
        plan = self._plan(draft.config)
        if plan.fits(capacity) or self.machine.devices == 1 or draft.is_given("parallel"):
            return draft, plan
        best = best_layout(draft.config, plan, capacity)
        if best is None:
            return draft, plan
        draft = draft.copy()
        for axis, size in best.layout.sizes.items():
            if size > 1:
                draft.choose(f"parallel.{axis}", size, _TO_FIT)
        return draft, best

    def _without_needless_offloading(self, draft: Draft, plan: Plan) -> tuple[Draft, Plan]:
        """A later change may have made room."""
        other = draft.copy()
        other.drop("offload_activations")
        other_plan = self._plan(other.config)
        if other_plan.fits(self.machine.capacity):
            return other, other_plan
        return draft, plan
