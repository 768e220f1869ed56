"""How the ranks divide the work, and which divisions a model allows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from finetune.config.schema import Config
from finetune.errors import UserError
from model.layers.quantize import NF4_BLOCK
from model.native.args import ModelArgs
from model.native.projections import PROJECTIONS

VIRTUAL_STAGES = 2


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
        p = config.parallel
        world = world or p.replicate * p.tensor * p.pipeline * p.context
        return Layout(
            world,
            p.replicate,
            p.tensor,
            p.pipeline,
            p.context,
            p.pipeline_schedule == "interleaved",
        )

    @property
    def data(self) -> int:
        """How many ranks, or groups of them, train on different packs."""
        return self.world // (self.tensor * self.pipeline * self.context)

    @property
    def shard(self) -> int:
        """How many ranks share one copy of the weights. Context ranks are among them."""
        return self.data * self.context // self.replicate

    @property
    def stage_count(self) -> int:
        return self.pipeline * (VIRTUAL_STAGES if self.interleaved and self.pipeline > 1 else 1)

    def stage_layers(self, n_layers: int) -> list[range]:
        """Spare blocks go to the stages that have neither the embedding nor the head, then to the first."""
        count = self.stage_count
        spare = [*range(1, count - 1), 0][: n_layers % count]
        stops = list(
            itertools.accumulate(n_layers // count + (stage in spare) for stage in range(count))
        )
        return [range(start, stop) for start, stop in itertools.pairwise([0, *stops])]

    def __str__(self) -> str:
        axes = [
            f"parallel.{name}: {getattr(self, name)}"
            for name in ("replicate", "tensor", "pipeline", "context")
        ]
        return (
            ", ".join(axis for axis in axes if not axis.endswith(": 1"))
            or "FSDP alone (no parallel keys)"
        )

    def obstacle(self, config: Config, args: ModelArgs, device: str) -> str | None:
        tensor, heads = self.tensor, args.n_heads
        widths = {args.hidden_dim, args.experts.hidden_dim if args.experts else args.hidden_dim}
        split_inputs = [width // tensor for width in (*widths, heads * args.head_dim)]
        product = self.replicate * tensor * self.pipeline * self.context
        rules = {
            f"the parallel keys multiply to {product}, which does not divide {self.world} ranks": self.world
            % product,
            f"parallel.tensor x parallel.context must divide the {heads} heads": heads
            % (tensor * self.context),
            f"parallel.tensor must divide the {args.n_kv_heads} key heads, or be a multiple of them": (
                args.n_kv_heads % tensor and (tensor % args.n_kv_heads or device == "xla")
            ),
            f"parallel.tensor must divide the feed-forward width {max(widths)}": any(
                w % tensor for w in widths
            ),
            f"parallel.pipeline makes {self.stage_count} stages of {args.n_layers} blocks": (
                self.stage_count > args.n_layers
            ),
            f"parallel.pipeline: {self.pipeline} needs num_microbatches of at least {self.pipeline}": (
                config.num_microbatches < self.pipeline
            ),
            f"interleaved stages need num_microbatches to be a multiple of {self.pipeline}": (
                self.interleaved and config.num_microbatches % self.pipeline
            ),
            f"quantize: nf4 needs each rank's input widths to be multiples of {NF4_BLOCK}": (
                config.quantize == "nf4"
                and any(width % NF4_BLOCK for width in (args.dim, *split_inputs))
            ),
            "compile: true does not work with parallel.tensor or parallel.context": (
                config.compile is True and tensor * self.context > 1
            ),
            "device: xla has no parallel.pipeline": device == "xla" and self.pipeline > 1,
            "device: xla has no parallel.context": device == "xla" and self.context > 1,
            "device: xla has no lora.dora under parallel.tensor": device == "xla"
            and tensor > 1
            and config.lora.dora,
        }
        return next((rule for rule, broken in rules.items() if broken), None)

    def alternatives(self, config: Config, args: ModelArgs, device: str) -> Iterator["Layout"]:
        divisors = [size for size in range(1, self.world + 1) if self.world % size == 0]
        for replicate, tensor, pipeline, context in itertools.product(divisors, repeat=4):
            other = replace(
                self, replicate=replicate, tensor=tensor, pipeline=pipeline, context=context
            )
            if self.world % (replicate * tensor * pipeline * context) == 0 and not other.obstacle(
                config, args, device
            ):
                yield other

    def check(self, config: Config, args: ModelArgs, device: str) -> None:
        _check_features(config, args, device, self.shard > 1)
        if obstacle := self.obstacle(config, args, device):
            wanted = {
                "replicate": self.replicate,
                "tensor": self.tensor,
                "pipeline": self.pipeline,
                "context": self.context,
            }
            options = sorted(
                self.alternatives(config, args, device),
                key=lambda other: sum(
                    abs(getattr(other, axis) - size) for axis, size in wanted.items()
                ),
            )
            working = (
                f" On {self.world} rank(s), these would work: {'; '.join(map(str, options[:4]))}."
                * bool(options)
            )
            raise UserError(f"This can't run: {obstacle}.{working}")


def _check_features(config: Config, args: ModelArgs, device: str, sharded: bool) -> None:
    on_neuron = device in ("neuron", "xla")
    refusals = {
        f"quantize does not work on device: {device}. Remove it": on_neuron and config.quantize,
        f"dtype: float16 does not work on device: {device}. Use bfloat16": on_neuron
        and config.dtype == "float16",
        f"compile: true does not work on device: {device}, which compiles by itself. Remove it": (
            on_neuron and config.compile is True
        ),
        "lora.enable: false does not work on device: xla. Use LoRA, or device: neuron": (
            device == "xla" and not config.lora.enable
        ),
        "device: xla frees gathered weights by recomputing every block, so it needs checkpoint: true": (
            device == "xla"
            and sharded
            and config.checkpoint is not True
            and config.checkpoint != "auto"
        ),
        "lora.targets names only w3, which this model does not have. Choose from "
        + " ".join(PROJECTIONS[:-1]): (config.lora.args.targets == ("w3",) and not args.gated),
    }
    for refusal, applies in refusals.items():
        if applies:
            raise UserError(f"{refusal}.")
