"""The parallel axes, and how a run's ranks are laid out over them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from finetune.config.schema import Config
from model.backbone import Backbone


class Axis(NamedTuple):
    """One way to divide ranks. The ranks that all the axes leave over shard the weights (FSDP)."""

    # Where it lies in a rank's number: neighbouring ranks differ along the lowest.
    nesting: int
    is_everywhere: bool = False  # every backbone and every backend has it
    splits_model: bool = False  # its ranks work on one micro-batch together
    splits_tokens: bool = False  # and each of them holds only some of its tokens


# Each has a key under `parallel` in the config, and a field in Layout. The context and expert
# axes each take their ranks from among those that shard the weights, and so may overlap.
AXES = {
    "replicate": Axis(nesting=3, is_everywhere=True),
    "tensor": Axis(nesting=0, splits_model=True, splits_tokens=True),
    "pipeline": Axis(nesting=4, splits_model=True),
    "context": Axis(nesting=1, splits_model=True, splits_tokens=True),
    "expert": Axis(nesting=1),
}
MODEL_AXES = [name for name, axis in AXES.items() if axis.splits_model]
_DATA_NESTING = 2  # of the data-parallel ranks, which include those that replicate
_INTERLEAVED_STAGES = 2  # on each rank


@dataclass(frozen=True)
class Layout:
    """The number of ranks along each axis."""

    world: int = 1
    replicate: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    interleaved: bool = False

    @staticmethod
    def of(config: Config, world: int | None) -> "Layout":
        """Returns the config's layout. Without `world`, it has the fewest ranks that it can."""
        sizes = {name: getattr(config.parallel, name) for name in AXES}
        interleaved = config.parallel.pipeline_schedule == "interleaved"
        layout = Layout(interleaved=interleaved, **sizes)
        return replace(layout, world=world or layout.fewest_ranks)

    @property
    def fewest_ranks(self) -> int:
        """The ranks that its axes need. `world` must be a multiple of this."""
        return self.replicate * self.tensor * self.pipeline * math.lcm(self.context, self.expert)

    def coordinates(self, rank: int) -> dict[str, int]:
        """Returns a rank's place along each axis that splits the model, and along "data"."""
        nested = [(AXES[name].nesting, name, self.sizes[name]) for name in MODEL_AXES]
        places = {}
        for _, name, size in sorted([*nested, (_DATA_NESTING, "data", self.data)]):
            rank, places[name] = divmod(rank, size)
        return places

    @property
    def token_ranks(self) -> int:
        """How many ranks split a micro-batch's tokens between them."""
        return math.prod(size for name, size in self.sizes.items() if AXES[name].splits_tokens)

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def data(self) -> int:
        """How many ranks, or groups of them, train on different packs."""
        return self.world // math.prod(self.sizes[name] for name in MODEL_AXES)

    @property
    def shard(self) -> int:
        """How many ranks share one copy of the weights. Context ranks are among them."""
        return self.data * self.context // self.replicate

    @property
    def expert_shard(self) -> int:
        """How many ranks share one copy of an expert. With one, experts never travel."""
        return self.shard // self.expert

    @property
    def gathered_experts(self) -> float:
        """The share of a block's experts that FSDP's groups on one rank hold."""
        return 0 if self.expert > 1 and self.expert_shard == 1 else 1 / self.expert

    def with_most_expert_ranks(self, backbone: Backbone) -> "Layout":
        """Returns the layout with the largest expert axis that suits its ranks and the model."""
        return replace(self, expert=math.gcd(self.shard, *backbone.routed_counts or [1]))

    def for_second_model(self, backbone: Backbone) -> "Layout":
        """Returns the same ranks with only the axes that leave a micro-batch whole."""
        counts = backbone.routed_counts
        return Layout(self.world, self.replicate, expert=math.gcd(self.expert, *counts or [1]))

    @property
    def stages_per_rank(self) -> int:
        return _INTERLEAVED_STAGES if self.interleaved and self.pipeline > 1 else 1

    @property
    def stage_count(self) -> int:
        return self.pipeline * self.stages_per_rank

    def bubble(self, microbatches: int) -> float:
        """Returns by what factor a pipeline's idle time lengthens a round of micro-batches."""
        return 1 + (self.pipeline - 1) / (microbatches * self.stages_per_rank)

    def stage_layers(self, n_layers: int) -> list[range]:
        """Returns each stage's layers. Spare ones go to the middle stages, then to the first."""
        size, spare = divmod(n_layers, self.stage_count)
        larger = [*range(1, self.stage_count - 1), 0][:spare]
        stages = []
        start = 0
        for stage in range(self.stage_count):
            stop = start + (size + 1 if stage in larger else size)
            stages.append(range(start, stop))
            start = stop
        return stages

    def local_stages(self, n_layers: int, pipeline_rank: int) -> list[range]:
        return self.stage_layers(n_layers)[pipeline_rank :: self.pipeline]

    def holds_all_weights(self, keep_gathered: bool, reshards_adapters: bool) -> bool:
        """Returns whether, once a step has begun, a rank gathers no weight and has every expert."""
        return self.shard == 1 or (keep_gathered and not reshards_adapters and self.expert == 1)

    def pads_microbatches(self, static_shapes: bool) -> bool:
        """Returns whether micro-batches need one length, as a pipeline's receive buffers do."""
        return static_shapes or self.pipeline > 1

    def __str__(self) -> str:
        keys = [f"parallel.{axis}: {size}" for axis, size in self.sizes.items() if size > 1]
        return ", ".join(keys) or "FSDP alone (no parallel keys)"
