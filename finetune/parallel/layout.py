"""How the ranks divide the work."""

from dataclasses import dataclass

from finetune.config.schema import Config

AXES = ("replicate", "tensor", "pipeline", "context")
_INTERLEAVED_STAGES = 2  # on each rank


@dataclass(frozen=True)
class Layout:
    """Ranks count through tensor fastest, then context, shard, replicate and pipeline."""

    world: int = 1
    replicate: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    interleaved: bool = False

    @staticmethod
    def of(config: Config, world: int | None) -> "Layout":
        """Without `world`, on the fewest ranks that the config allows."""
        keys = config.parallel
        return Layout(
            world=world or keys.replicate * keys.tensor * keys.pipeline * keys.context,
            replicate=keys.replicate,
            tensor=keys.tensor,
            pipeline=keys.pipeline,
            context=keys.context,
            interleaved=keys.pipeline_schedule == "interleaved",
        )

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def data(self) -> int:
        """How many ranks, or groups of them, train on different packs."""
        return self.world // (self.tensor * self.pipeline * self.context)

    @property
    def shard(self) -> int:
        """How many ranks share one copy of the weights. Context ranks are among them."""
        return self.data * self.context // self.replicate

    @property
    def for_a_teacher(self) -> "Layout":
        """Sharded alone, which suits any backbone."""
        return Layout(self.world, self.replicate)

    @property
    def stages_per_rank(self) -> int:
        if self.interleaved and self.pipeline > 1:
            return _INTERLEAVED_STAGES
        return 1

    @property
    def stage_count(self) -> int:
        return self.pipeline * self.stages_per_rank

    def stage_layers(self, n_layers: int) -> list[range]:
        """Spare blocks go to the stages without the embedding or the head, then to the first."""
        size, spare = divmod(n_layers, self.stage_count)
        middle = list(range(1, self.stage_count - 1))
        in_turn = middle + [0]
        larger = in_turn[:spare]
        stages = []
        start = 0
        for stage in range(self.stage_count):
            stop = start + (size + 1 if stage in larger else size)
            stages.append(range(start, stop))
            start = stop
        return stages

    def own_stages(self, n_layers: int, pipeline_rank: int) -> list[range]:
        return self.stage_layers(n_layers)[pipeline_rank :: self.pipeline]

    def pads_passes(self, static_shapes: bool) -> bool:
        """A pipeline's stages must know the shape of what they receive."""
        return static_shapes or self.pipeline > 1

    def __str__(self) -> str:
        keys = [f"parallel.{axis}: {size}" for axis, size in self.sizes.items() if size > 1]
        return ", ".join(keys) or "FSDP alone (no parallel keys)"
