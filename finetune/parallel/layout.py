"""The parallel axes, and how a run's ranks are laid out over them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from finetune.config.schema import Config


class Axis(NamedTuple):
    """One way to divide ranks. The ranks that all the axes leave over shard the weights (FSDP)."""

    # Where it lies in a rank's number: neighbouring ranks differ along the lowest.
    nesting: int
    # Its ranks work on one micro-batch together, so the backbone and the backend must support it.
    splits_model: bool
    splits_tokens: bool  # and each of them holds only some of its tokens


# Each has a key under `parallel` in the config, and a field in Layout.
AXES = {
    "replicate": Axis(nesting=3, splits_model=False, splits_tokens=False),
    "tensor": Axis(nesting=0, splits_model=True, splits_tokens=True),
    "pipeline": Axis(nesting=4, splits_model=True, splits_tokens=False),
    "context": Axis(nesting=1, splits_model=True, splits_tokens=True),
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
    interleaved: bool = False

    @staticmethod
    def of(config: Config, world: int | None) -> "Layout":
        """Returns the config's layout. Without `world`, it has the fewest ranks that it can."""
        sizes = {name: getattr(config.parallel, name) for name in AXES}
        interleaved = config.parallel.pipeline_schedule == "interleaved"
        return Layout(world or math.prod(sizes.values()), interleaved=interleaved, **sizes)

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
    def fsdp_only(self) -> "Layout":
        """The same ranks with no axis that splits the model, which suits any backbone."""
        return Layout(self.world, self.replicate)

    @property
    def stages_per_rank(self) -> int:
        return _INTERLEAVED_STAGES if self.interleaved and self.pipeline > 1 else 1

    @property
    def stage_count(self) -> int:
        return self.pipeline * self.stages_per_rank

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

    def pads_microbatches(self, static_shapes: bool) -> bool:
        """Returns whether micro-batches need one length, as a pipeline's receive buffers do."""
        return static_shapes or self.pipeline > 1

    def __str__(self) -> str:
        keys = [f"parallel.{axis}: {size}" for axis, size in self.sizes.items() if size > 1]
        return ", ".join(keys) or "FSDP alone (no parallel keys)"
