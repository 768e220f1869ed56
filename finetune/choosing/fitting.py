"""Makes a draft fit its devices, by the changes that cost least."""

from collections.abc import Iterator
from dataclasses import dataclass

from finetune.backends.backend import GIB, Backend
from finetune.choosing.draft import Draft
from finetune.errors import UserError
from finetune.parallel.layout import Layout
from finetune.parallel.refusals import refuse_what_cannot_run
from finetune.planning.advice import advice, has_large_adapters
from finetune.planning.layouts import best_layout
from finetune.planning.plan import Plan
from finetune.planning.planner import blueprint_for, make_plan
from finetune.weights.base import BaseModel

_TO_FIT = "or it would not fit"


@dataclass(frozen=True)
class Machine:
    backend: Backend
    devices: int
    capacity: float  # of each

    def __str__(self) -> str:
        return f"{self.devices} x {self.backend.name} of {self.capacity / GIB:.3g} GiB"


def _plan(draft: Draft, base: BaseModel, machine: Machine) -> Plan:
    config = draft.config
    backend = machine.backend
    layout = Layout.of(config, machine.devices)
    refuse_what_cannot_run(config, layout, base.backbone, backend)
    blueprint = blueprint_for(config, base, backend.dtype(config.dtype))
    return make_plan(config, blueprint, layout, backend, machine.capacity)


def _ever_leaner(draft: Draft, base: BaseModel, machine: Machine) -> Iterator[tuple[Draft, Plan]]:
    """Each keeps the changes before it. What the user has set stays."""
    plan = _plan(draft, base, machine)
    yield draft, plan
    changes: list[tuple[str, object]] = []
    if machine.backend.offloads:
        changes.append(("offload_activations", True))
    rank = draft.config.lora.rank
    changes += [("lora.rank", rank >> halvings) for halvings in range(1, rank.bit_length())]
    changes += [("quantize", "int8"), ("quantize", "nf4")]
    for key, value in changes:
        if draft.is_given(key):
            continue
        if key == "lora.rank" and not has_large_adapters(plan.blueprint, machine.capacity):
            continue
        leaner = draft.copy()
        leaner.choose(key, value, _TO_FIT)
        try:
            plan = _plan(leaner, base, machine)
        except UserError:  # it doesn't go with this model, this device or the user's keys
            continue
        draft = leaner
        yield draft, plan


def _with_layout(draft: Draft, plan: Plan, machine: Machine) -> tuple[Draft, Plan]:
    if plan.fits(machine.capacity) or machine.devices == 1 or draft.is_given("parallel"):
        return draft, plan
    best = best_layout(draft.config, plan, machine.capacity)
    if best is None:
        return draft, plan
    draft = draft.copy()
    for axis, size in best.layout.sizes.items():
        if size > 1:
            draft.choose(f"parallel.{axis}", size, _TO_FIT)
    return draft, best


def fitted(draft: Draft, base: BaseModel, machine: Machine) -> tuple[Draft, Plan]:
    for leaner, leaner_plan in _ever_leaner(draft, base, machine):
        draft, plan = _with_layout(leaner, leaner_plan, machine)
        if plan.fits(machine.capacity):
            return _without_needless_offloading(draft, plan, base, machine)
    tried = [f"{key}: {draft.chosen[key]}" for key in draft.chosen if draft.reasons[key] == _TO_FIT]
    leanest = f", even with {', '.join(tried)}" if tried else ""
    raise UserError(
        f"{base.files.name} does not fit {machine}. It needs {plan.total / GIB:,.1f} GiB on each"
        f"{leanest}. {advice(draft.config, plan, machine.capacity)}"
    )


def _without_needless_offloading(
    draft: Draft, plan: Plan, base: BaseModel, machine: Machine
) -> tuple[Draft, Plan]:
    """A later change may have made room."""
    if "offload_activations" not in draft.chosen:
        return draft, plan
    other = draft.copy()
    other.drop("offload_activations")
    other_plan = _plan(other, base, machine)
    if other_plan.fits(machine.capacity):
        return other, other_plan
    return draft, plan
