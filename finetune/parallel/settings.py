"""How an engine runs its model, with nothing left on `auto`."""

import math
from dataclasses import dataclass

from finetune.parallel.layout import Layout
from model.images import ImageRules
from model.kernels.attention import ForestAttention

_COMPILED_MULTIPLE = 16  # of tokens


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


@dataclass(frozen=True)
class Settings:
    layout: Layout
    attention: type[ForestAttention]
    max_tokens: int  # the most tokens in a micro-batch
    microbatches: int = 1
    recomputed_blocks: int = 0  # how many blocks, from the first, have gradient checkpointing
    offload: bool = False  # their inputs wait in host memory
    keep_gathered: bool = False
    reshards_adapters: bool = False  # they are gathered for each block, and not for each step
    static_shapes: bool = False
    graph_per_microbatch: bool = False  # or a lazy device would compile each count of them anew
    keeps_trunks: bool = False  # some micro-batches attend to the keys of earlier ones
    compile: bool = False
    images: ImageRules | None = None  # how the model takes them, in a run that has any
    aux_loss_coef: float = 0.0  # the weight of the model's load-balancing loss

    @property
    def fixed_length(self) -> bool:
        """Says whether every micro-batch is padded to `max_tokens`."""
        return self.layout.pads_microbatches(self.static_shapes)

    @property
    def holds_all_weights(self) -> bool:
        return self.layout.holds_all_weights(self.keep_gathered, self.reshards_adapters)

    @property
    def compiles(self) -> bool:
        """Says whether the first micro-batches wait for the compiler."""
        return self.compile or self.attention.uncompiled is not None

    @property
    def has_compiled_kernels(self) -> bool:
        return self.compile or self.attention.multiple > 1

    def padded_length(self, length: int, token_ranks: int = 1) -> int:
        """Returns the length to pad a micro-batch to, if `token_ranks` ranks split its tokens."""
        multiple = math.lcm(token_ranks, self.attention.multiple)
        if self.fixed_length:
            return _round_up(self.max_tokens, multiple)
        if not self.has_compiled_kernels:
            return _round_up(length, multiple)
        multiple = math.lcm(multiple, _COMPILED_MULTIPLE)
        # The compiler would make another graph for a size of one, be it in tokens or in blocks.
        return max(_round_up(length, multiple), 2 * multiple)
