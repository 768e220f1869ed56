"""Chooses a layout: of those that fit, the one whose computing and traffic take least time."""

from collections.abc import Iterable

from finetune.backends.runtime import GIB
from finetune.config.schema import Config
from finetune.parallel.layout import MODEL_AXES, Layout
from finetune.planning.plan import USABLE, Plan
from finetune.planning.planner import full_speed_tokens, in_pipeline_rounds, make_plan
from finetune.planning.rollouts import samples_locally
from finetune.planning.traffic import DEVICES_PER_NODE, Load, Traffic
from finetune.planning.validation import axis_without_images, working_layouts

_REAL_GAIN = 1.2  # in speed. The estimate is too rough to change a layout for less.
# Of the layouts that are about as fast as any, those with about the least traffic are considered.
_AS_FAST = 1.1
_AS_LITTLE = 1.25
# Shares of a step for what is not counted, such as padding and ranks that wait for each other.
_COST_OF_AN_AXIS = 0.02
_COST_OF_A_MODEL_AXIS = 0.1
_LITTLE_TRAFFIC = GIB  # for a rank to receive in a step. FSDP alone is not left for less.
_FIXED_COST = 0.25  # of a micro-batch, however short, as a share of one that runs at full speed


def best_layout(config: Config, plan: Plan, capacity: float) -> Plan | None:
    """Returns the plan of the layout to use, or None if none fits.

    The plan's own layout, or else FSDP alone, is kept unless another is a real gain.
    """
    layouts = list(working_layouts(config, plan.layout, plan.blueprint.backbone, plan.backend))
    # Ranks that split tokens wait for each other in every block, so they leave a node only to fit.
    near = [each for each in layouts if each.token_ranks <= DEVICES_PER_NODE or each == plan.layout]
    far = [each for each in layouts if each.token_ranks > DEVICES_PER_NODE]
    return _best_of(near, config, plan, capacity) or _best_of(far, config, plan, capacity)


def _best_of(layouts: Iterable[Layout], config: Config, plan: Plan, capacity: float) -> Plan | None:
    weights, _ = plan.weight_bytes()
    fitting = {}
    for layout in layouts:
        if plan.images and axis_without_images(layout):
            continue
        if plan.images and layout.context > 1 and not plan.images.takes_context_axis:
            continue
        if weights * layout.replicate > USABLE * capacity * layout.world:
            continue
        option = plan
        if layout != plan.layout or not plan.fits(capacity):
            option = make_plan(config, plan.blueprint, layout, plan.backend, capacity, plan)
            microbatches = Load.of(config, option).microbatches
            option = in_pipeline_rounds(config, option, microbatches, capacity)
        if option.fits(capacity):
            fitting[layout] = option
    if config.objective.generates:
        # Ranks that split a micro-batch sample the same answers, and a collective rules out graphs.
        apart = {layout: fit for layout, fit in fitting.items() if layout.data == layout.world}
        local = {layout: fit for layout, fit in apart.items() if samples_locally(fit, capacity)}
        fitting = local or apart or fitting
    if not fitting:
        return None
    fsdp_alone = Layout(plan.layout.world, interleaved=plan.layout.interleaved)
    if fsdp_alone in fitting:
        fitting = {
            layout: fit
            for layout, fit in fitting.items()
            if layout in (plan.layout, fsdp_alone) or _moves_less(config, fit, fitting[fsdp_alone])
        }
    seconds = {layout: _seconds(config, fit, capacity) for layout, fit in fitting.items()}
    least = min(seconds.values())
    for layout in (plan.layout, fsdp_alone):
        if layout in seconds and seconds[layout] <= _REAL_GAIN * least:
            return fitting[layout]
    received = {
        layout: _received(config, fit) / _steps_worth(config, fit)
        for layout, fit in fitting.items()
        if seconds[layout] <= _AS_FAST * least
    }
    most = _AS_LITTLE * min(received.values())
    return fitting[
        min((each for each in received if received[each] <= most), key=seconds.__getitem__)
    ]


def _received(config: Config, plan: Plan) -> float:
    return Traffic.of_step(plan, Load.of(config, plan)).total


def _moves_less(config: Config, plan: Plan, fsdp_alone: Plan) -> bool:
    """Returns whether the plan spares traffic that matters. Speed alone is too roughly known."""
    ours, theirs = _received(config, plan), _received(config, fsdp_alone)
    if theirs < _LITTLE_TRAFFIC:
        return False
    return ours / _steps_worth(config, plan) < theirs / _steps_worth(config, fsdp_alone)


def _steps_worth(config: Config, plan: Plan) -> int:
    """Returns a step's size, as far as it depends on the layout."""
    return 1 if config.records_per_step else plan.layout.data


def _seconds(config: Config, plan: Plan, capacity: float) -> float:
    """Returns a rough time to compute and to receive, for the same data in every layout."""
    layout, speed = plan.layout, plan.backend.full_speed
    load = Load.of(config, plan)
    blocks = plan.blueprint.backbone.n_layers
    tokens = load.tokens + _FIXED_COST * load.microbatches * full_speed_tokens(plan)
    length = min(plan.record_tokens.total, config.seq_len) if plan.record_tokens else config.seq_len
    pairs = load.tokens * length / 2
    in_blocks = plan.flops(tokens, 0, pairs)
    in_blocks += plan.blueprint.forward_flops(tokens, 0, pairs) * plan.recomputed_blocks / blocks
    # A pipeline goes at the pace of its slowest rank: the last, with the head, or a fuller one.
    shares = [
        sum(map(len, layout.local_stages(blocks, rank))) / blocks for rank in range(layout.pipeline)
    ]
    flops = max(max(shares) * in_blocks, shares[-1] * in_blocks + plan.flops(0, tokens, 0))
    seconds = flops / layout.token_ranks / speed.flops * layout.bubble(plan.microbatches)
    seconds += Traffic.of_step(plan, load).seconds(speed.link)
    if config.objective.generates and not samples_locally(plan, capacity):
        decoding = Load(config.objective.max_tokens, load.tokens)
        seconds += Traffic.of_forward(plan, decoding).seconds(speed.link)
    for axis, size in layout.sizes.items():
        if size > 1:
            seconds *= 1 + (_COST_OF_A_MODEL_AXIS if axis in MODEL_AXES else _COST_OF_AN_AXIS)
    return seconds / _steps_worth(config, plan)


def comparison(config: Config, better: Plan, plan: Plan, capacity: float) -> str:
    """Returns a clause on what a layout gains over another."""
    gain = _seconds(config, plan, capacity) / _seconds(config, better, capacity)
    new, old = (_received(config, each) / GIB for each in (better, plan))
    return (
        f"by estimate {gain:.1f} times as fast, with {_rounded(new)} GiB for a rank to receive in "
        f"a step, and not {_rounded(old)}"
    )


def _rounded(gib: float) -> str:
    return f"{gib:,.0f}" if gib >= 10 else f"{gib:.2g}"


def expert_axis_tip(config: Config, plan: Plan, capacity: float) -> str | None:
    """Returns a line for a run that gathers every expert, if the expert axis is a real gain."""
    layout, backbone = plan.layout, plan.blueprint.backbone
    gathers_experts = layout.shard > 1 and layout.expert == 1 and layout.data == layout.world
    if not gathers_experts or not backbone.routed_counts or not plan.fits(capacity):
        return None
    # Other axes would take longer to compare, and may change the size of a step.
    layouts = working_layouts(config, layout, backbone, plan.backend)
    others = [other for other in layouts if other.expert > 1 and other.data == other.world]
    best = _best_of([layout, *others], config, plan, capacity)
    if best is None or best.layout == layout:
        return None
    return (
        f"FSDP gathers every expert on every rank. With {best.layout}, only tokens would travel to "
        f"them: {comparison(config, best, plan, capacity)}."
    )
