"""The backbone seam: all that the engine, the planner and the adapters need of an architecture."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from model.batch import Batch
from model.device import KernelTraits
from model.images import ImageRules
from model.kernels.attention import Attention
from model.kernels.log_probs import Head
from model.layers.balance import BalancingLoss
from model.layers.linear import Fuser
from model.lora import ALL_LINEAR, LoraArgs, module_of
from model.parameters import ParameterInfo, Role, describe
from model.ranks import ALONE, RankGroup

MINIATURE_VOCABULARY = 256


@dataclass(frozen=True)
class BuildOptions:
    """How a network will be run. These are fixed when it is built."""

    layers: range | None = None  # a pipeline stage's blocks; None is all
    runs: bool = True  # or it is only described
    first_blocks: int | None = None  # it has only so many, which is enough to describe it
    static_shapes: bool = False  # no shape may depend on a value
    trims_last_block: bool = False  # the last block may skip the tokens that predict no target
    tensor_ranks: RankGroup = ALONE
    fuses: bool = False  # fuse the projections of one input, and stack the experts'
    traits: KernelTraits = KernelTraits()


@dataclass(frozen=True)
class AttentionShape:
    n_heads: int
    n_kv_heads: int
    head_dim: int
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False


@dataclass(frozen=True)
class BlockCost:
    """What one token costs in one block."""

    multiply_adds: int  # in the projections
    # How many values are saved for backward: sharded over the tensor ranks, and replicated.
    saved_sharded: float
    saved_replicated: float = 0
    temporary: float = 0  # further values that it needs only while it runs backward
    state: int = 0  # the values in its recurrent states, which are not for each token
    scanned: int = 0  # the values that its convolutions and scans take and return
    routed: int = 0  # how many routed experts it goes through
    saved_by_experts: float = 0  # their part of the saved values


@dataclass(frozen=True)
class TensorRegions:
    """The modules that see all the tokens. Elsewhere, each tensor rank holds only some."""

    mixers: list[nn.Module]  # attention and feed-forward: from column splits to a row split
    final_norm: nn.Module | None  # the head needs all the tokens of its output


class Network(nn.Module, ABC):
    """A backbone's modules, built on the meta device.

    Adapters and quantisation apply to each Linear that has a Projection. Parameters may be held in
    any dtype, so `forward` casts the embedding's output to the compute dtype, and the layers follow
    their input. The input embedding is registered before the head.
    """

    @abstractmethod
    def forward(self, batch: Batch, attention: Attention, hidden: Tensor | None) -> Tensor:
        """Returns the final hidden state at each of `batch.target_index`, as (targets, dim).

        A pipeline stage takes `hidden` from the one before it, and unless it is the last, returns
        the states of all the tokens.
        """

    @abstractmethod
    def blocks(self) -> dict[int, nn.Module]:
        """Returns the blocks by layer. Each is sharded as a unit, and takes hidden states first."""

    @abstractmethod
    def head(self) -> Head | None:
        """Returns the LM head, or None if `forward` applies it and returns logits."""

    def fixed_dtypes(self) -> dict[str, torch.dtype]:
        """Returns the dtype of each parameter whose layer doesn't follow its input's."""
        return {}

    def fill_buffers(self) -> None:
        """Computes the buffers that no file holds, once the network is on its device."""
        for name, _ in self.named_buffers():
            raise NotImplementedError(f"nothing fills the buffer {name}")

    def fuse(self, fuser: Fuser) -> None:
        """Fuses some of its projections, which are quantised and adapted already."""

    def compilable(self) -> list[nn.Module]:
        return list(self.blocks().values())

    def tower_modules(self) -> list[nn.Module]:
        """Returns the vision tower and its projector, if it holds them. They are not sharded."""
        return []

    def tower_blocks(self) -> list[nn.Module]:
        return []

    def image_features(self, inputs: dict[str, Tensor], rules: ImageRules) -> Tensor:
        raise NotImplementedError("a network that holds a tower needs this")

    def tensor_regions(self) -> TensorRegions:
        raise NotImplementedError("a backbone that has the tensor axis needs this")


class Backbone(ABC):
    """An architecture at one size. It holds no tensors, and rank 0 sends it to the others."""

    dim: int
    n_layers: int
    vocab_size: int
    logit_softcap: float | None = None
    max_positions: int | None = None  # where learned position embeddings set a limit
    # Every backbone can be sharded and replicated. These are the other parallel axes that it has.
    axes: tuple[str, ...] = ()
    shares_prefixes = True  # it is exact on trees, and not only on packs
    keeps_trunks = False  # it is exact across micro-batches that share keys, values and states
    has_scans = False  # it has recurrent layers or convolutions, whose states follow the forest
    packs_samples = True  # it is exact with several samples in a micro-batch
    uses_our_attention = True  # without it, a micro-batch is one sample and is never padded
    blocks_are_independent = True  # they pass each other nothing but their arguments and results
    uses_every_adapter = True  # each micro-batch gives each one a gradient, whatever its routing
    keeps_scores = False  # its attention keeps every head's scores for the backward pass
    caches = True  # it generates exactly with a cache
    chunks_head = True  # or it forms the logits of all of a micro-batch's targets at once
    has_tower = False  # its parameters include the vision tower's, so that they can be adapted

    @abstractmethod
    def build(self, dtype: torch.dtype, options: BuildOptions) -> Network:
        """Returns the network with empty parameters. `dtype` is the compute dtype."""

    @abstractmethod
    def attention_shape(self, layer: int) -> AttentionShape | None: ...

    @abstractmethod
    def block_cost(self, layer: int, lora: LoraArgs | None, static_shapes: bool) -> BlockCost: ...

    @property
    def shares_by_attention(self) -> bool:
        """Says whether a prefix's keys and values are all that its branches need of it."""
        return self.keeps_trunks and not self.has_scans

    @property
    def cached_length(self) -> float:
        """The most tokens of a sequence for which generation may use a cache."""
        return math.inf if self.caches else 0

    def axis_obstacle(self, axis: str) -> str | None:
        """Returns why it lacks this parallel axis, or None if it is among `axes`."""
        if axis in self.axes:
            return None
        reason = "which needs the native backbone"
        if axis == "expert":
            reason = "as it routes by its own code" if self.has_experts else "as it has no experts"
        return f"this model has no parallel.{axis}, {reason}"

    def split_obstacle(self, tensor: int, context: int, copies_key_heads: bool) -> str | None:
        """Returns why this many tensor and context ranks can't split the model, or None."""
        return None

    def for_length(self, seq_len: int) -> "Backbone":
        """Returns the backbone as it must be run on samples of up to `seq_len` tokens."""
        return self

    def feature_obstacle(self, lora: LoraArgs | None, static_shapes: bool) -> str | None:
        """Returns why it can't train with these settings, and the remedy, or None."""
        return None

    def remarks(self, lora: LoraArgs | None) -> list[str]:
        """Returns the warnings that the user should see before a run."""
        return []

    def scan_packages(self) -> dict[str, str]:
        """Returns the modules with tuned kernels for its recurrent layers, and their packages."""
        return {}

    def drop_wrong_kernels(self, place: torch.device, dtype: torch.dtype) -> list[str]:
        """Checks the tuned kernels on the device, drops any that fail, and returns the reasons."""
        return []

    @cached_property
    def has_experts(self) -> bool:
        """Says whether it routes tokens to experts, which may be stacked or listed."""
        return any(count > 1 or ".experts." in name for name, count in self.expert_counts.items())

    @property
    def routed_counts(self) -> set[int]:
        """The numbers of routed experts in its blocks, where it has the expert axis."""
        return set()

    @property
    def expert_layers(self) -> list[tuple[int, int]]:
        """The block and the number of experts of each layer whose routing can be counted."""
        return []

    @property
    def balancing_loss(self) -> BalancingLoss | None:
        """The load-balancing loss that transformers would add, if it has one for this model."""
        return None

    @cached_property
    def kinds(self) -> list[str]:
        """The kinds of its projections, in order."""
        projections = (info.projection for info in self.projections.values())
        return list(dict.fromkeys(projection.kind for projection in projections if projection))

    @property
    def target_names(self) -> list[str]:
        """The names to offer for lora.targets."""
        return [*self.kinds, ALL_LINEAR]

    def knows_target(self, name: str) -> bool:
        return name in self.target_names

    def adapted_kinds(self, lora: LoraArgs) -> set[str]:
        if lora.targets is None or ALL_LINEAR in lora.targets:
            return set(self.kinds)
        return set(self.kinds) & set(lora.targets)

    def is_of_tower(self, name: str) -> bool:
        """Says whether a parameter belongs to the vision tower, which every rank holds whole."""
        return False

    def seed_name(self, adapter: str) -> str:
        """Returns the name that seeds an adapter's initial values."""
        return adapter

    def miniature(self) -> "Backbone":
        """Returns the smallest model that has each kind of block, for the start-up checks."""
        return self

    @cached_property
    def parameters(self) -> dict[str, ParameterInfo]:
        """The base model's parameters, in loading order."""
        with torch.device("meta"):
            network = self.build(torch.float32, BuildOptions())
        return describe(network, network.blocks())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: info.shape for name, info in self.parameters.items()}

    @cached_property
    def parameter_count(self) -> int:
        weights = (info for info in self.parameters.values() if info.role is not Role.BUFFER)
        return sum(math.prod(info.shape) for info in weights)

    @cached_property
    def projections(self) -> dict[str, ParameterInfo]:
        """The weights of its projections."""
        return {name: info for name, info in self.parameters.items() if info.role is Role.WEIGHT}

    @cached_property
    def expert_counts(self) -> dict[str, int]:
        """The number of experts that each projection stacks, by module name."""
        infos = self.projections.items()
        return {module_of(name): info.projection.experts for name, info in infos if info.projection}

    @cached_property
    def quantized_weights(self) -> frozenset[str]:
        """The names of the weights that `quantize` applies to."""
        return frozenset(name for name, info in self.parameters.items() if info.quantizes)

    @cached_property
    def tables(self) -> list[str]:
        """The names of the embedding's weight, and then of the head's unless they are tied."""
        return [name for name, info in self.parameters.items() if info.role is Role.EMBEDDING]
