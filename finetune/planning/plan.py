"""A run's plan, and its estimate of a rank's peak memory from the config alone."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from finetune.backends import detection, gpus
from finetune.backends.runtime import GIB, Backend
from finetune.batching.prefix_tree import PeakTokens
from finetune.config.schema import Config
from finetune.errors import UserError
from finetune.parallel.layout import Layout
from finetune.planning.images import ImageLoad, TowerBytes
from model.backbone import BlockCost
from model.blueprint import Blueprint
from model.kernels.log_probs import is_streamed
from model.parameters import Role

USABLE = 0.92  # of a device; the rest goes to fragmentation
_FLOAT32 = 4  # bytes
_SAMPLER = "sampling, beyond the activations"
_TOWER_AT_START = "the tower at start-up, beyond those"
_TRAINED_COPIES = 4  # the weights, their gradients, and Adam's two moments
_COPIES_OF_SCORES = 3  # of 16 bits: a softmax in float32, and its result
_INPUTS_IN_TRANSIT = 2  # of offloaded blocks: the one at work, and the next
_BLOCKS_IN_TRANSIT = 3  # FSDP holds the block at work, the next one, and a buffer for it


@dataclass(frozen=True)
class Machine:
    """The devices that a plan is made for."""

    backend: Backend
    devices: int
    capacity: float  # the bytes of each
    gpu: gpus.Gpu | None = None  # if it is a known one

    @staticmethod
    def of(config: Config, devices: int, memory: float | None, gpu: str | None = None) -> "Machine":
        """Describes the named GPU, devices of `memory` GiB each, or else this machine's."""
        if memory is not None and not 0 < memory < math.inf:
            raise UserError(f"memory should be a device's GiB, above 0, not {memory}.")
        if gpu is not None:
            known = gpus.named(gpu)
            backend = detection.backend_of_named_gpu(config.device, known)
            return Machine(backend, devices, (memory or known.gib) * GIB, known)
        backend = detection.backend_to_plan_for(config.device, memory_is_given=bool(memory))
        if memory:
            return Machine(backend, devices, memory * GIB)
        capacity = detection.typical_capacity(backend, devices)
        return Machine(backend, devices, capacity, detection.local_gpu(backend))

    def __str__(self) -> str:
        return f"{self.devices} x {self.backend.name} of {self.capacity / GIB:.3g} GiB"


@dataclass(frozen=True)
class Sizes:
    """Bytes of the whole model's parameters: of each block, of the embedding, and of the rest."""

    frozen_blocks: list[int]
    trained_blocks: list[int]
    frozen_embedding: int
    trained_embedding: int
    frozen_rest: int  # such as a final norm, or Gemma 4's embeddings for each layer
    trained_rest: int
    widened: int  # the largest copy of a frozen weight that a matmul needs
    teacher: "Sizes | None" = None
    frozen_tower: int = 0  # where the model holds it, which is outside FSDP
    trained_tower: int = 0

    @staticmethod
    def of(blueprint: Blueprint, teacher: Blueprint | None = None) -> "Sizes":
        backbone = blueprint.backbone
        frozen_blocks = [0] * backbone.n_layers
        trained_blocks = [0] * backbone.n_layers
        frozen_embedding = trained_embedding = frozen_rest = trained_rest = 0
        tower = {False: 0, True: 0}  # by whether it trains
        outline = blueprint.outline
        for info in outline.fusion.stored.values():
            is_embedding = info.source == backbone.tables[0]
            if backbone.is_of_tower(info.source):
                tower[info.trains] += info.nbytes
            elif info.layer is not None:
                blocks = trained_blocks if info.trains else frozen_blocks
                nbytes = info.nbytes
                for layer in outline.layers[info.layer]:
                    blocks[layer] += nbytes
            elif is_embedding and info.trains:
                trained_embedding += info.nbytes
            elif is_embedding:
                frozen_embedding += info.nbytes
            elif info.source in backbone.tables:
                continue  # the head is as large as the embedding
            elif info.trains:
                trained_rest += info.nbytes
            else:
                frozen_rest += info.nbytes
        return Sizes(
            frozen_blocks,
            trained_blocks,
            frozen_embedding,
            trained_embedding,
            frozen_rest,
            trained_rest,
            _widened_bytes(blueprint),
            Sizes.of(teacher) if teacher else None,
            frozen_tower=tower[False],
            trained_tower=tower[True],
        )


def _widened_bytes(blueprint: Blueprint) -> int:
    """Returns the largest compute-dtype copy of a frozen weight. Fused ones are cast as one."""
    fusion = blueprint.outline.fusion
    largest = 0
    for held, info in fusion.infos.items():
        if info.role is Role.WEIGHT and not info.trains and info.dtype != blueprint.dtype:
            parts = [blueprint.backbone.parameters[name] for name in fusion.parts[held]]
            largest = max(largest, sum(math.prod(part.shape) for part in parts))
    return largest * blueprint.dtype.itemsize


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
    sampler: float = 0  # its bytes with the KV cache, where each step samples its answers
    keeps_start: bool = False  # the trained weights are also held as they began, for a KL term
    images: ImageLoad | None = None

    @property
    def fixed_length(self) -> bool:
        """Says whether every micro-batch is padded to `tokens`."""
        return self.layout.pads_microbatches(self.static_shapes)

    @property
    def holds_all_weights(self) -> bool:
        return self.layout.holds_all_weights(self.keep_gathered, self.reshards_adapters)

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
        sizes = self.sizes
        tables = len(self.blueprint.backbone.tables)
        frozen = sum(sizes.frozen_blocks) + tables * sizes.frozen_embedding + sizes.frozen_rest
        trained = sum(sizes.trained_blocks) + tables * sizes.trained_embedding + sizes.trained_rest
        trained += sizes.trained_tower
        return frozen + sizes.frozen_tower + trained, trained

    def kv_bytes(self) -> list[float]:
        """Returns a rank's bytes for a token, in each layer's cached keys and in its values."""
        backbone = self.blueprint.backbone
        shapes = filter(None, map(backbone.attention_shape, range(backbone.n_layers)))
        itemsize = self.blueprint.dtype.itemsize / self.layout.pipeline
        ranks = self.layout.token_ranks
        return 2 * [
            math.ceil(each.n_kv_heads / ranks) * each.head_dim * itemsize for each in shapes
        ]

    def state_bytes(self) -> list[float]:
        """Returns the bytes of each layer's recurrent states, for one answer."""
        costs = self.blueprint.block_costs(self.static_shapes)
        return [_FLOAT32 * cost.state for cost in costs if cost.state]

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
        # A backward pass's temporaries, and with checkpointing the block's own activations too.
        at_work = one_block * (1.8 if self.recomputed_blocks else 0.8)
        at_work += sizes.widened / layout.tensor
        at_work += _FLOAT32 * self.tokens * max(self._block_cost(n).temporary for n in layers)
        if has_head:
            at_work = max(at_work, self._loss_at_work())
        images = self.image_bytes
        at_work = max(at_work, images.at_work)
        libraries = self.backend.memory.libraries
        if self.backend.memory.heap_has_gaps:
            # Measured: glibc leaves gaps until buffers are large enough to be mapped one by one.
            libraries += min(4.5 * one_block + 0.5 * images.kept, 0.7 * GIB)
        parts = {
            "libraries": libraries,
            "frozen weights": frozen_share / layout.shard,
            "trained weights, gradients and Adam": trained_state,
            "gathered weights": self._gathered(len(layers), embeddings, trained_share),
            "kept activations": self._kept_activations(layers, pipeline_rank),
            "one block or the loss at work": at_work,
        }
        if self.trunks.kept_keys:
            parts["trunks' keys and values"] = sum(map(self._trunk_bytes, layers))
        tower = sizes.frozen_tower + _TRAINED_COPIES * sizes.trained_tower + images.staying
        of_images = {
            "the vision tower": tower,
            "the tower's kept activations": images.kept,
            "the images' features": images.features,
        }
        parts |= {name: size for name, size in of_images.items() if size}
        if sizes.teacher:
            parts["the teacher"] = self._teacher_bytes()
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

    def _teacher_bytes(self) -> float:
        """Returns the teacher's bytes. It runs whole micro-batches while the student's may wait."""
        blueprint, sizes = self.teacher, self.sizes.teacher
        assert blueprint and sizes
        backbone = blueprint.backbone
        layout = self.layout.for_second_model(backbone)
        teacher = replace(self, blueprint=blueprint, sizes=sizes, layout=layout)
        ends = len(backbone.tables) * sizes.frozen_embedding + sizes.frozen_rest
        weights = (sum(sizes.frozen_blocks) + ends) / layout.shard + sizes.frozen_tower
        if layout.shard > 1:
            weights += 2 * ends + _BLOCKS_IN_TRANSIT * max(sizes.frozen_blocks)
        one_block = max(map(teacher.kept_by_block, range(backbone.n_layers))) + sizes.widened
        waiting = teacher.hidden_bytes * (self.microbatches if self.layout.pipeline > 1 else 1)
        keys = sum(map(teacher._trunk_bytes, range(backbone.n_layers)))
        return weights + waiting + keys + max(one_block, teacher._loss_at_work())

    def _trunk_bytes(self, layer: int) -> float:
        states = 2 * _FLOAT32 * self._block_cost(layer).state * self.trunks.forks
        shape = self.blueprint.backbone.attention_shape(layer)
        if shape is None:
            return states
        numbers = 2 * shape.n_kv_heads * shape.head_dim / self.layout.token_ranks
        itemsize = self.blueprint.dtype.itemsize
        copies = self.trunks.copied_keys if layer >= self.recomputed_blocks else 0
        keys = numbers * (self.trunks.kept_keys * (itemsize + _FLOAT32) + copies * itemsize)
        return states + keys

    def _block_cost(self, layer: int) -> BlockCost:
        return self.blueprint.block_costs(self.static_shapes)[layer]

    def _gathered(self, blocks: int, embeddings: int, trained: float) -> float:
        """Returns the bytes of FSDP's gathered weights, and of gradients yet to be reduced."""
        layout = self.layout
        sizes = self.sizes
        if self.blueprint.lora:
            block = max(sizes.frozen_blocks) / layout.tensor
            ends = embeddings * sizes.frozen_embedding / layout.tensor + sizes.frozen_rest
            narrowing = 1.0
        else:
            block = max(sizes.trained_blocks) / layout.tensor
            ends = embeddings * sizes.trained_embedding / layout.tensor + sizes.trained_rest
            narrowing = self.blueprint.dtype.itemsize / _FLOAT32  # they travel in this dtype

        gathered = 0.0
        if layout.shard > 1:
            held = blocks if self.keep_gathered or layout.pipeline > 1 else 0
            # The embedding and the head are held beside the buffer that they arrived in.
            gathered += narrowing * (2 * ends + (held + _BLOCKS_IN_TRANSIT) * block)
        if layout.world == 1:
            return gathered
        reduces_once_a_step = self.blueprint.lora or layout.pipeline > 1
        if reduces_once_a_step:
            return gathered + 3 * trained  # full weights, full gradients, and the send buffer
        return gathered + 2 * (ends + block)  # full gradients, and the send buffer

    def kept_by_block(self, layer: int) -> float:
        """Returns the bytes that a block saves for backward, without gradient checkpointing."""
        layout = self.layout
        backbone = self.blueprint.backbone
        cost = self._block_cost(layer)
        attention = backbone.attention_shape(layer)
        split = cost.saved_sharded
        if attention and layout.context > 1:  # attention's output is kept by head and by token
            split += attention.n_heads * attention.head_dim
        numbers = self.tokens / layout.context * (split / layout.tensor + cost.saved_replicated)
        if attention and self.static_shapes:
            squares = 1.0  # the mask
            if self.backend.memory.keeps_scores:
                squares = attention.n_heads / layout.token_ranks
            numbers += squares * self.tokens**2
        elif attention and backbone.keeps_scores:
            numbers += _COPIES_OF_SCORES * attention.n_heads * self.tokens**2
        return numbers * self.blueprint.dtype.itemsize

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
