"""Which layout should be fastest. The figures are rough, and serve only to compare layouts."""

from finetune.config.schema import Config
from finetune.parallel.refusals import working_layouts
from finetune.planning.plan import Plan
from finetune.planning.planner import make_plan

_FLOPS_A_SECOND = 4e14
_DEVICES_A_MACHINE = 8
_BYTES_A_SECOND_WITHIN_A_MACHINE = 2e11
_BYTES_A_SECOND_BETWEEN_MACHINES = 5e10


def best_layout(config: Config, plan: Plan, capacity: float) -> Plan | None:
    """Of the layouts that fit, the one that takes least time for each pack."""
    fitting = []
    for layout in working_layouts(config, plan.layout, plan.blueprint.backbone, plan.backend):
        option = make_plan(config, plan.blueprint, layout, plan.backend, capacity, plan.sizes)
        if option.fits(capacity):
            fitting.append(option)
    if not fitting:
        return None
    return min(fitting, key=lambda option: _step_seconds(config, option) / option.layout.data)


def _step_seconds(config: Config, plan: Plan) -> float:
    layout = plan.layout
    pairs = plan.tokens * config.seq_len / 2
    pack_flops = plan.blueprint.flops(plan.tokens, plan.tokens, pairs)
    computing = plan.microbatches * pack_flops * layout.data / layout.world / _FLOPS_A_SECOND
    bubble = 1 + (layout.pipeline - 1) / (plan.microbatches * layout.stages_per_rank)

    # The ranks that talk to each other in every block.
    reach = layout.tensor * (layout.context if plan.keep_gathered else layout.shard)
    bandwidth = _BYTES_A_SECOND_BETWEEN_MACHINES
    if reach <= _DEVICES_A_MACHINE:
        bandwidth = _BYTES_A_SECOND_WITHIN_A_MACHINE
    received = _weights_received(plan) + _activations_received(plan) + _gradients_received(plan)
    return computing * bubble + received / bandwidth


def _weights_received(plan: Plan) -> float:
    layout = plan.layout
    if layout.pipeline > 1:
        gathers = 1
    elif plan.keep_gathered:
        gathers = 0
    else:
        gathers = 2 * plan.microbatches  # forward and backward
    blocks = plan.sizes.frozen_blocks if plan.blueprint.lora else plan.sizes.trained_blocks
    own = sum(blocks) / (layout.tensor * layout.pipeline)
    return gathers * own * (1 - 1 / layout.shard)


def _activations_received(plan: Plan) -> float:
    layout = plan.layout
    block_runs = (2 * plan.blueprint.backbone.n_layers + plan.recomputed_blocks) / layout.pipeline
    # In multiples of the hidden states. Tensor ranks gather and scatter them twice a block. Context
    # ranks trade queries and outputs, and keys and values of about a quarter of that width.
    from_tensor_ranks = 4 * (1 - 1 / layout.tensor)
    from_context_ranks = 2.5 * (1 - 1 / layout.context) / layout.tensor
    received = block_runs * (from_tensor_ranks + from_context_ranks)
    if layout.pipeline > 1:
        received += 2
    return received * (plan.microbatches * plan.hidden_bytes / layout.context)


def _gradients_received(plan: Plan) -> float:
    layout = plan.layout
    if layout.data * layout.context == 1:
        return 0
    return 2 * sum(plan.sizes.trained_blocks) / (layout.tensor * layout.pipeline)
