"""Counts the bytes that a rank receives, as ring collectives and even routing would bring them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from finetune.config.schema import Config
from finetune.planning.plan import Plan
from finetune.planning.planner import full_speed_tokens

WEIGHTS = "weights"
ROWS = "tokens to experts"
ACTIVATIONS = "activations"
GRADIENTS = "gradients"
KINDS = (WEIGHTS, ROWS, ACTIVATIONS, GRADIENTS)

DEVICES_PER_NODE = 8
_INTER_NODE_BANDWIDTH = 5e10  # bytes per second
_FLOAT32 = 4  # bytes


class Load(NamedTuple):
    """What one data-parallel rank runs in a step."""

    microbatches: int
    tokens: float  # in all of them, with any padding

    @staticmethod
    def of(config: Config, plan: Plan) -> "Load":
        """Estimates it for any layout, without scheduling. Unread records count as the longest."""
        if not config.records_per_step:
            return Load(plan.microbatches, plan.microbatches * config.pack_size)
        samples = config.records_per_step
        if config.objective.generates:
            samples *= config.objective.group_size
        length, added = plan.record_tokens or (config.longest_sample, config.longest_sample)
        if plan.layout.pipeline > 1:  # it keeps no trunks, so at worst it repeats every prefix
            added = length
        tokens = math.ceil(samples / plan.layout.data) * added
        if plan.fixed_length:
            in_a_round = plan.microbatches if plan.layout.pipeline > 1 else 1
            microbatches = in_a_round * math.ceil(tokens / plan.tokens / in_a_round)
            return Load(microbatches, microbatches * plan.tokens)
        size = config.pack_size if config.batch_size > 1 else full_speed_tokens(plan)
        if not plan.blueprint.backbone.packs_samples:
            size = 0
        return Load(math.ceil(tokens / min(max(size, added), plan.tokens)), tokens)


class _Flow(NamedTuple):
    kind: str
    nbytes: float
    reach: int  # how many consecutive ranks its senders lie among


@dataclass(frozen=True)
class Traffic:
    """What one rank receives."""

    flows: list[_Flow]

    @staticmethod
    def of_step(plan: Plan, load: Load) -> "Traffic":
        """Counts a step's training, with any teacher and reference, and without its sampling."""
        flows = [*_base_weights(plan, load, trains=True), *_trained_weights(plan, load)]
        flows += _within_blocks(plan, load, trains=True)
        if plan.keeps_start:
            flows += Traffic.of_forward(plan, load).flows
        if plan.balances and load.microbatches > 1:
            flows += Traffic.of_forward(plan, load).flows
        if plan.of_teacher:
            flows += Traffic.of_forward(plan.of_teacher, load).flows
        return Traffic(flows)

    @staticmethod
    def of_forward(plan: Plan, load: Load) -> "Traffic":
        """Counts passes without gradients, such as the steps of decoding."""
        flows = [*_base_weights(plan, load, False), *_within_blocks(plan, load, False)]
        if plan.reshards_adapters:
            flows += _gathers(plan, True, in_blocks=load.microbatches, at_ends=0)
        return Traffic(flows)

    @property
    def by_kind(self) -> dict[str, float]:
        return {kind: sum(f.nbytes for f in self.flows if f.kind == kind) for kind in KINDS}

    @property
    def total(self) -> float:
        return sum(flow.nbytes for flow in self.flows)

    def seconds(self, link: float) -> float:
        """Returns how long it takes to arrive. `link` is within a node, in bytes/s."""
        between_nodes = min(link, _INTER_NODE_BANDWIDTH)
        return sum(
            flow.nbytes / (link if flow.reach <= DEVICES_PER_NODE else between_nodes)
            for flow in self.flows
        )


def _from_others(ranks: int) -> float:
    return 1 - 1 / ranks


def _parts(plan: Plan, trains: bool) -> tuple[float, float, float]:
    """Returns a rank's bytes before FSDP shards them: the ends, the dense blocks, the experts."""
    layout, sizes = plan.layout, plan.sizes
    embedding = sizes.trained_embedding if trains else sizes.frozen_embedding
    tables = sizes.tables if layout.pipeline == 1 else 1
    ends = tables * embedding / layout.tensor
    ends += sizes.trained_rest if trains else sizes.frozen_rest
    split = layout.tensor * layout.pipeline
    dense = (
        sum(sizes.blocks(trains, plan.copies.adapter_padding if trains else 1, expert_share=0))
        / split
    )
    experts = sum(sizes.trained_experts if trains else sizes.frozen_experts) / split
    return ends, dense, experts / layout.expert


def _gathers(plan: Plan, trains: bool, in_blocks: float, at_ends: float) -> list[_Flow]:
    """Counts so many all-gathers of the frozen or the trained weights."""
    layout = plan.layout
    ends, dense, experts = _parts(plan, trains)
    nbytes = (at_ends * ends + in_blocks * dense) * _from_others(layout.shard)
    nbytes += in_blocks * experts * _from_others(layout.expert_shard)
    return [_Flow(WEIGHTS, nbytes, layout.tensor * layout.shard)]


def _rounds(plan: Plan, load: Load) -> int:
    """Returns how often a step gathers weights that otherwise stay: once, or for each round."""
    return math.ceil(load.microbatches / plan.microbatches) if plan.layout.pipeline > 1 else 1


def _trains_everything(plan: Plan) -> bool:
    return not plan.blueprint.lora and plan.blueprint.saved_adapters is None


def _base_weights(plan: Plan, load: Load, trains: bool) -> list[_Flow]:
    is_trained = _trains_everything(plan)
    in_blocks: float
    at_ends: float
    if plan.layout.pipeline > 1:
        in_blocks = at_ends = _rounds(plan, load)
    elif plan.keep_gathered:  # frozen weights stay for good
        in_blocks = at_ends = is_trained and trains
    else:  # the ends stay from the forward pass to the backward pass
        in_blocks, at_ends = (1 + trains) * load.microbatches, load.microbatches
    narrowing = plan.blueprint.dtype.itemsize / _FLOAT32 if is_trained else 1
    return _gathers(plan, is_trained, narrowing * in_blocks, narrowing * at_ends)


def _trained_weights(plan: Plan, load: Load) -> Iterator[_Flow]:
    """Yields the gathers of the adapters, and the reduction of all gradients."""
    layout = plan.layout
    in_blocks = at_ends = _rounds(plan, load)  # reductions
    if plan.reshards_adapters:
        in_blocks = load.microbatches
        yield from _gathers(plan, True, 2 * in_blocks, at_ends)
    elif plan.blueprint.lora:
        yield from _gathers(plan, True, in_blocks, at_ends)
    elif layout.pipeline == 1:
        in_blocks = at_ends = load.microbatches
    # A reduce-scatter brings as much as an all-gather.
    yield from (flow._replace(kind=GRADIENTS) for flow in _gathers(plan, True, in_blocks, at_ends))

    ends, dense, experts = _parts(plan, True)
    shards = (at_ends * ends + in_blocks * dense) / layout.shard
    shards += (in_blocks if layout.gathered_experts else 1) * experts / layout.expert_shard
    # An all-reduce scatters, and then gathers.
    reach = layout.tensor * layout.shard * layout.replicate
    yield _Flow(GRADIENTS, 2 * shards * _from_others(layout.replicate), reach)
    yield _Flow(GRADIENTS, 2 * plan.sizes.trained_tower * _from_others(layout.world), layout.world)


def _within_blocks(plan: Plan, load: Load, trains: bool) -> Iterator[_Flow]:
    """Yields what the expert, tensor, context and pipeline axes send while the blocks run."""
    layout = plan.layout
    if layout == replace(layout, expert=1, tensor=1, context=1, pipeline=1):
        return
    backbone = plan.blueprint.backbone
    runs = rows = traded = 0  # of blocks, and values for each token
    for layer, cost in enumerate(plan.blueprint.block_costs(plan.static_shapes)):
        count = 2 + (layer < plan.recomputed_blocks) if trains else 1
        runs += count
        rows += count * 2 * cost.routed * backbone.dim  # there and back
        traded += count * cost.scanned
        if shape := backbone.attention_shape(layer):  # key heads are repeated until they divide
            heads = shape.n_heads + math.lcm(shape.n_kv_heads, layout.token_ranks)
            traded += count * 2 * heads * shape.head_dim

    value_bytes = load.tokens / layout.context * plan.blueprint.dtype.itemsize
    in_a_stage = value_bytes / layout.pipeline
    yield _Flow(ROWS, in_a_stage * rows * _from_others(layout.expert), layout.expert)
    # Tensor ranks gather and scatter the hidden states twice in a block.
    hidden = 4 * runs * backbone.dim * _from_others(layout.tensor)
    yield _Flow(ACTIVATIONS, in_a_stage * hidden, layout.tensor)
    by_head = traded / layout.tensor * _from_others(layout.context)
    yield _Flow(ACTIVATIONS, in_a_stage * by_head, layout.token_ranks)
    if layout.pipeline > 1:
        passed = (1 + trains) * layout.stages_per_rank * backbone.dim / layout.tensor
        yield _Flow(ACTIVATIONS, value_bytes * passed, layout.world)
