"""A run's plan, and its estimate of a rank's peak memory from the config alone."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from finetune.backends.runtime import GIB, Backend
from finetune.batching.prefix_tree import PeakTokens
from finetune.parallel.layout import Layout
from finetune.planning.images import ImageLoad, TowerBytes
from finetune.planning.sizes import Sizes
from finetune.planning.weight_copies import BLOCKS_IN_TRANSIT, WeightCopies
from model.backbone import AttentionShape, BlockCost
from model.blueprint import Blueprint
from model.kernels.log_probs import is_streamed

USABLE = 0.92  # of a device; the rest goes to fragmentation
_FLOAT32 = 4  # bytes
_SAMPLER = "sampling, beyond the activations"
_TOWER_AT_START = "the tower at start-up, beyond those"
_TRAINED_COPIES = 4  # the weights, their gradients, and Adam's two moments
_COPIES_OF_SCORES = 3  # of 16 bits: a softmax in float32, and its result
_INPUTS_IN_TRANSIT = 2  # of offloaded blocks: the one at work, and the next
_SCANNED_TWICE = 0.25  # a convolution's input, which context ranks keep by channel and by token
_BACKWARD_SHARE = 0.8  # of what a block saves, which its backward pass needs again for temporaries
# Routing is taken to be as uneven as if a micro-batch had only so many independent tokens.
_INDEPENDENT_TOKENS = 16


class RecordTokens(NamedTuple):
    """The tokens of an average record."""

    total: float
    computed: float  # that it adds to a step, which computes a shared prefix once


@dataclass(frozen=True)
class Plan:
    """A run's resolved choices, and the bytes that they take."""

    blueprint: Blueprint
    sizes: Sizes
    layout: Layout
    backend: Backend
    tokens: int  # in a micro-batch
    microbatches: int
    static_shapes: bool
    recomputed_blocks: int
    keep_gathered: bool
    reshards_adapters: bool = False
    offload: bool = False
    trunks: PeakTokens = PeakTokens()  # what is held beside a micro-batch of `tokens`
    teacher: Blueprint | None = None  # which runs beside the model
    has_large_teacher: bool = False  # then its experts are split, even if the model's are not
    sampler: float = 0  # its bytes with the KV cache, where each step samples its answers
    keeps_start: bool = False  # the trained weights are also held as they began, for a KL term
    balances: bool = False  # with several micro-batches, a forward pass first counts the routing
    images: ImageLoad | None = None
    record_tokens: RecordTokens | None = None  # where the data was read

    @property
    def fixed_length(self) -> bool:
        """Says whether every micro-batch is padded to `tokens`."""
        return self.layout.pads_microbatches(self.static_shapes)

    @property
    def holds_all_weights(self) -> bool:
        return self.layout.holds_all_weights(self.keep_gathered, self.reshards_adapters)

    @property
    def choices(self) -> str:
        """What `auto` came to, for the user."""
        resharded = "; adapters resharded" if self.reshards_adapters else ""
        return f"{self.recomputed_blocks} blocks recomputed{resharded}"

    @property
    def peak(self) -> PeakTokens:
        return replace(self.trunks, running=self.tokens)

    @property
    def most_keys(self) -> int:
        """The most keys that a micro-batch attends to, with those of its trunks."""
        return self.tokens + self.trunks.kept_keys

    @property
    def blueprints(self) -> list[Blueprint]:
        """The blueprints of all the models that run each micro-batch."""
        return [self.blueprint, self.teacher] if self.teacher else [self.blueprint]

    @property
    def layouts(self) -> list[Layout]:
        """The layouts of those models."""
        return [self.layout, self.of_teacher.layout] if self.of_teacher else [self.layout]

    @cached_property
    def of_teacher(self) -> "Plan | None":
        """The teacher's own plan. It runs whole micro-batches, and keeps nothing gathered."""
        if self.teacher is None or self.sizes.teacher is None:
            return None
        backbone = self.teacher.backbone
        layout = self.layout.for_second_model(backbone)
        if self.has_large_teacher and layout.expert == 1 and not self.static_shapes:
            layout = layout.with_most_expert_ranks(backbone)
        return replace(
            self,
            blueprint=self.teacher,
            sizes=self.sizes.teacher,
            layout=layout,
            teacher=None,
            keep_gathered=False,
            reshards_adapters=False,
        )

    @cached_property
    def copies(self) -> WeightCopies:
        return WeightCopies(
            self.blueprint,
            self.sizes,
            self.layout,
            self.backend.has_fsdp,
            self.keep_gathered,
            self.reshards_adapters,
        )

    def flops(self, tokens: float, targets: float, pairs: float) -> float:
        return sum(blueprint.flops(tokens, targets, pairs) for blueprint in self.blueprints)

    def with_peak(self, peak: PeakTokens) -> "Plan":
        return replace(self, tokens=peak.running, trunks=peak)

    @cached_property
    def parts(self) -> dict[str, float]:
        """The bytes on the fullest rank, by use. In a pipeline, it need not be the first rank."""
        candidates = [self._parts_of(rank) for rank in range(self.layout.pipeline)]
        return max(candidates, key=lambda parts: sum(parts.values()))

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def in_training(self) -> float:
        """The total while a step trains, without the sampler and a tower that has been freed."""
        return self.total - self.parts.get(_SAMPLER, 0) - self.parts.get(_TOWER_AT_START, 0)

    @property
    def image_bytes(self) -> TowerBytes:
        if self.images is None:
            return TowerBytes()
        held = self.tokens + self.trunks.waiting
        return self.images.bytes_for(self.blueprint, held, self.recomputed_blocks > 0)

    def fits(self, capacity: float) -> bool:
        return self.total <= USABLE * capacity

    def free_between_steps(self, capacity: float) -> float:
        """Returns the bytes that a sampler may take, which include those of the activations."""
        parts = self.parts
        spare = max(USABLE * capacity - self.total, 0)
        return spare + parts["kept activations"] + self.total - self.in_training

    def weight_bytes(self) -> tuple[float, float]:
        """Returns the bytes of the whole model, and of the part that trains."""
        return self.sizes.frozen + self.sizes.trained, self.sizes.trained

    def kv_bytes(self) -> list[float]:
        """Returns a rank's bytes for a token, in each layer's cached keys and in its values."""
        backbone = self.blueprint.backbone
        shapes = filter(None, map(backbone.attention_shape, range(backbone.n_layers)))
        itemsize = self.blueprint.dtype.itemsize / self.layout.pipeline
        return 2 * [self._local_key_heads(each) * each.head_dim * itemsize for each in shapes]

    def _local_key_heads(self, shape: AttentionShape) -> int:
        """Returns a rank's key heads. They are repeated until the ranks divide them."""
        ranks = self.layout.token_ranks
        return math.lcm(shape.n_kv_heads, ranks) // ranks

    def state_bytes(self) -> list[float]:
        """Returns the bytes of each layer's recurrent states, for one answer."""
        costs = self.blueprint.block_costs(self.static_shapes)
        return [_FLOAT32 * cost.state / self.layout.context for cost in costs if cost.state]

    def with_one_answer(self, tokens: int) -> "Plan":
        """Returns the plan with the least that a sampler can do with: one row of so many tokens."""
        return replace(self, sampler=tokens * sum(self.kv_bytes()) + sum(self.state_bytes()))

    def _parts_of(self, pipeline_rank: int) -> dict[str, float]:
        layout = self.layout
        sizes = self.sizes
        backbone = self.blueprint.backbone
        stages = layout.local_stages(backbone.n_layers, pipeline_rank)
        layers = [layer for stage in stages for layer in stage]
        has_embedding = pipeline_rank == 0
        has_head = pipeline_rank == layout.pipeline - 1
        # How many of the embedding and the head this rank holds. Tied, they count as one.
        embeddings = int(has_embedding or has_head)
        if has_embedding and has_head:
            embeddings = len(backbone.tables)

        frozen = sum(sizes.frozen_blocks[n] for n in layers) + embeddings * sizes.frozen_embedding
        trained = sum(sizes.trained_blocks[n] for n in layers)
        trained += embeddings * sizes.trained_embedding
        frozen_share = frozen / layout.tensor + sizes.frozen_rest
        trained_share = trained / layout.tensor + sizes.trained_rest
        optimizer_ranks = layout.shard if self.backend.has_fsdp else 1
        trained_state = _TRAINED_COPIES * trained_share / optimizer_ranks

        one_block = max(self.kept_by_block(layer) for layer in layers)
        at_work = self._block_at_work(layers)
        if has_head:
            at_work = max(at_work, self._loss_at_work())
        images = self.image_bytes
        kept_activations = self._kept_activations(layers, pipeline_rank)
        gathered, buffers = self.copies.gathered(layers, embeddings, kept_activations)
        at_work = max(at_work, images.at_work, buffers)
        libraries = self.backend.memory.libraries
        if self.backend.memory.heap_has_gaps:
            # Measured: glibc leaves gaps until buffers are large enough to be mapped one by one.
            libraries += min(4.5 * one_block + 0.5 * images.kept, 0.7 * GIB)
        parts = {
            "libraries": libraries,
            "frozen weights": frozen_share / layout.shard,
            "trained weights, gradients and Adam": trained_state,
            "gathered weights": gathered,
            "kept activations": kept_activations,
            "one block or the loss at work": at_work,
        }
        if layout.expert > 1:
            kept = layers[self.recomputed_blocks :]
            parts["room for uneven routing"] = self._for_uneven_routing(kept)
        if self.trunks.kept_keys:
            parts["trunks' keys and values"] = sum(map(self._trunk_bytes, layers))
        tower = sizes.frozen_tower + _TRAINED_COPIES * sizes.trained_tower + images.staying
        of_images = {
            "the vision tower": tower,
            "the tower's kept activations": images.kept,
            "the images' features": images.features,
        }
        parts |= {name: size for name, size in of_images.items() if size}
        if self.of_teacher:
            parts["the teacher"] = self._teacher_bytes(self.of_teacher)
        if self.keeps_start:
            parts["the adapters as they began"] = (
                trained_share / optimizer_ranks + sizes.trained_tower
            )
        if self.sampler:  # it frees everything before a step trains
            parts[_SAMPLER] = max(self.sampler - parts["kept activations"], 0)
        # A frozen tower fills the cache beside the allocated weights, and is freed before any step.
        unused = parts["kept activations"] + at_work + images.features + parts.get(_SAMPLER, 0)
        if images.at_start > unused:
            parts[_TOWER_AT_START] = images.at_start - unused
        return parts

    def _teacher_bytes(self, teacher: "Plan") -> float:
        """Returns the teacher's bytes. Its outputs wait for the student's micro-batches."""
        sizes, layout = teacher.sizes, teacher.layout
        backbone = teacher.blueprint.backbone
        ends = sizes.tables * sizes.frozen_embedding + sizes.frozen_rest
        weights = (sum(sizes.frozen_blocks) + ends) / layout.shard + sizes.frozen_tower
        if layout.shard > 1:
            block = max(teacher.copies.gathered_blocks(trains=False))
            weights += 2 * ends + BLOCKS_IN_TRANSIT * block
        one_block = (
            max(map(teacher.kept_by_block, range(backbone.n_layers))) + teacher.copies.widened
        )
        one_block += teacher._rows_in_transit() + teacher._for_uneven_routing([])
        waiting = teacher.hidden_bytes * (self.microbatches if self.layout.pipeline > 1 else 1)
        keys = sum(map(teacher._trunk_bytes, range(backbone.n_layers)))
        return weights + waiting + keys + max(one_block, teacher._loss_at_work())

    def _block_at_work(self, layers: list[int]) -> float:
        """Returns the most that a block's backward pass needs beside the kept activations."""
        saved = {layer: self.kept_by_block(layer) for layer in layers}
        largest = max(saved.values())
        temporary = max(self._block_cost(layer).temporary for layer in layers)
        # When a scan runs backward, the later half of its block has freed what it saved.
        scanning = _FLOAT32 * temporary * self.tokens / self.layout.context - largest / 2
        at_work = max(_BACKWARD_SHARE * largest + self._rows_in_transit(), scanning)
        # A block is recomputed only once those that are not have freed theirs.
        freed = sum(size for layer, size in saved.items() if layer >= self.recomputed_blocks)
        return at_work + self.copies.widened + max(largest - freed, 0)

    def _rows_in_transit(self) -> float:
        """Returns the bytes of the experts' rows, of which an all-to-all holds one more copy."""
        if self.layout.expert == 1:
            return 0
        routed = max(cost.routed for cost in self.blueprint.block_costs(self.static_shapes))
        return routed * self.hidden_bytes / self.layout.context

    def _for_uneven_routing(self, kept: list[int]) -> float:
        """Returns what the busiest expert rank holds beyond an even share of the rows.

        That is one standard deviation. The `kept` blocks, which are not recomputed, even out.
        """
        layout = self.layout
        if layout.expert == 1:
            return 0
        costs = self.blueprint.block_costs(self.static_shapes)
        rows_for_each = _INDEPENDENT_TOKENS * max(cost.routed for cost in costs) / layout.expert
        excess = 1 / math.sqrt(rows_for_each)
        in_flight = 1 + self.trunks.waiting / self.tokens
        values = in_flight * math.hypot(*(costs[layer].saved_by_experts for layer in kept))
        values = max(values, *(cost.saved_by_experts for cost in costs))
        saved = values * self.tokens / layout.context * self.blueprint.dtype.itemsize
        return excess * (saved + self._rows_in_transit())

    def _trunk_bytes(self, layer: int) -> float:
        state = self._block_cost(layer).state / self.layout.context
        states = 2 * _FLOAT32 * state * self.trunks.forks
        shape = self.blueprint.backbone.attention_shape(layer)
        if shape is None:
            return states
        numbers = 2 * self._local_key_heads(shape) * shape.head_dim
        itemsize = self.blueprint.dtype.itemsize
        copies = self.trunks.copied_keys if layer >= self.recomputed_blocks else 0
        keys = numbers * (self.trunks.kept_keys * (itemsize + _FLOAT32) + copies * itemsize)
        return states + keys

    def _block_cost(self, layer: int) -> BlockCost:
        return self.blueprint.block_costs(self.static_shapes)[layer]

    def kept_by_block(self, layer: int) -> float:
        """Returns the bytes that a block saves for backward, without gradient checkpointing."""
        layout = self.layout
        backbone = self.blueprint.backbone
        cost = self._block_cost(layer)
        attention = backbone.attention_shape(layer)
        split = cost.saved_sharded
        if layout.context > 1:
            split += _SCANNED_TWICE * cost.scanned
        if attention and layout.context > 1:  # its output is kept by head and by token
            repeated = math.lcm(attention.n_kv_heads, layout.context) - attention.n_kv_heads
            split += (attention.n_heads + 2 * repeated) * attention.head_dim
        numbers = self.tokens / layout.context * (split / layout.tensor + cost.saved_replicated)
        if attention and self.static_shapes:
            squares = 1.0  # the mask
            if self.backend.memory.keeps_scores:
                squares = attention.n_heads / layout.token_ranks
            numbers += squares * self.tokens**2
        elif attention and backbone.keeps_scores:
            numbers += _COPIES_OF_SCORES * attention.n_heads * self.tokens**2
        return numbers * self.blueprint.dtype.itemsize + self.copies.saved_copies[layer]

    @property
    def hidden_bytes(self) -> int:
        """The bytes of one micro-batch's hidden states, before ranks split them."""
        return self.tokens * self.blueprint.backbone.dim * self.blueprint.dtype.itemsize

    @property
    def offloaded_bytes(self) -> float:
        """The bytes of activations that each rank keeps in host memory."""
        if not self.offload:
            return 0
        return self.recomputed_blocks * self.hidden_bytes / self.layout.token_ranks

    def _kept_activations(self, layers: list[int], pipeline_rank: int) -> float:
        layout = self.layout
        block_input = self.hidden_bytes / layout.token_ranks
        inputs = sum(layer < self.recomputed_blocks for layer in layers)
        if self.offload:
            inputs = min(inputs, _INPUTS_IN_TRANSIT)
        one_microbatch = inputs * block_input
        for layer in layers:
            if layer >= self.recomputed_blocks:
                one_microbatch += self.kept_by_block(layer)
        if layout.pipeline == 1:
            return one_microbatch * (1 + self.trunks.waiting / self.tokens)
        # An early stage runs several micro-batches forward before the first comes back.
        in_flight = layout.pipeline - pipeline_rank
        if layout.interleaved:
            in_flight += layout.pipeline // 2
        receive_buffers = 2 * self.microbatches * layout.stages_per_rank * block_input
        return one_microbatch * min(in_flight, self.microbatches) + receive_buffers

    def _loss_at_work(self) -> float:
        layout = self.layout
        backbone = self.blueprint.backbone
        dtype = self.blueprint.dtype
        traits = self.backend.kernels
        logits = self.tokens * backbone.vocab_size
        if backbone.chunks_head:
            logits = min(traits.chunk_logits, logits)
        row_gradients = self.tokens * backbone.dim / layout.context
        # A chunk's logits, log-probabilities and gradient; and the rows' gradients, concatenated.
        at_work = _FLOAT32 * (3 * logits + 2 * row_gradients)

        full_head = backbone.vocab_size * backbone.dim
        local_head = full_head / layout.tensor
        trains = not self.sizes.frozen_embedding
        streamed = is_streamed(traits, dtype, trains, backbone.logit_softcap, layout.tensor)
        if trains:
            return at_work + 2 * _FLOAT32 * local_head  # its gradient, and a chunk's part of that
        is_narrow = self.sizes.frozen_embedding < full_head * dtype.itemsize
        if (is_narrow or self.sizes.trained_embedding) and not streamed:
            return at_work + local_head * dtype.itemsize  # a copy in the compute dtype
        return at_work
