"""A backbone as one run builds it: which parameters it adds, which train, and how each is stored.

Files store every projection and every expert under a *stored* name. A network may fuse several of
them, one below the other, into one parameter, whose name in the network is its *held* name.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from model.backbone import Backbone, BlockCost, BuildOptions, Network
from model.layers.embedding import embeddings
from model.layers.linear import Fuser, Projection, projections
from model.lora import LoraArgs, module_of
from model.parameters import ParameterInfo, Role, describe, stored_buffers
from model.rows import Rows

Parts = dict[str, list[str]]  # the stored names in each parameter and buffer, by held name


@dataclass(frozen=True)
class Place:
    """Where the network keeps a stored tensor."""

    held: str  # the parameter's name
    rows: slice | None  # None if the parameter is this tensor alone


class FusedParameters:
    """Maps between stored tensors and the network's parameters, some of which fuse several."""

    def __init__(self, stored: dict[str, ParameterInfo], parts: Parts) -> None:
        self.parts = parts
        self.stored = stored
        self.infos: dict[str, ParameterInfo] = {}  # by held name
        self.places: dict[str, Place] = {}  # by stored name
        for held, names in parts.items():
            first = stored[names[0]]
            if len(names) == 1:
                self.infos[held] = first
                self.places[names[0]] = Place(held, None)
                continue
            start = 0
            for name in names:
                stop = start + stored[name].shape[0]
                self.places[name] = Place(held, slice(start, stop))
                start = stop
            self.infos[held] = replace(first, shape=(start, *first.shape[1:]))

    @property
    def trainable(self) -> list[str]:
        return [held for held, info in self.infos.items() if info.trains]

    def split(self, held: str, full: Tensor, tensor_ranks: int) -> Iterator[tuple[str, Tensor]]:
        """Yields the stored tensors in a full parameter, with their names.

        Where tensor ranks split the rows, each rank's rows have its share of every part, in order.
        """
        names = self.parts[held]
        if len(names) == 1:
            yield names[0], full
            return
        ranks = tensor_ranks if self.infos[held].split_axis == 0 else 1
        heights = [self.stored[name].shape[0] // ranks for name in names]
        parts = full.unflatten(0, (ranks, -1)).split(heights, 1)
        for name, part in zip(names, parts, strict=True):
            yield name, part.flatten(0, 1).clone()


@dataclass(frozen=True)
class Outline:
    """The parameters of a network's ends, and of its first blocks, which the others repeat."""

    fusion: FusedParameters
    layers: dict[int, list[int]]  # those that each of its blocks stands for

    def counted(self) -> Iterator[tuple[str, ParameterInfo, int]]:
        """Yields each stored tensor, with the number like it that the whole network has."""
        for name, info in self.fusion.stored.items():
            yield name, info, 1 if info.layer is None else len(self.layers[info.layer])


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build a run's network, or to plan for it without building it."""

    backbone: Backbone
    dtype: torch.dtype  # the compute dtype
    lora: LoraArgs | None  # None trains every weight
    trained_rows: Rows = Rows()  # of the embedding and the head, beside the adapters
    quantize: str | None = None
    # Each tensor's dtype in the base's files. One that is not given counts as bfloat16.
    stored_as: dict[str, torch.dtype] = field(default_factory=dict)
    # In place of `lora`, for a model that is only run: its adapters, if any, by module.
    saved_adapters: dict[str, LoraArgs] | None = None

    def build(self, options: BuildOptions) -> Network:
        """Builds the network on the meta device."""
        return self.build_with_parts(options)[0]

    def fusion(self, options: BuildOptions) -> FusedParameters:
        """Returns how the network that these options build fuses the stored tensors."""
        _, parts = self.build_with_parts(replace(options, runs=False))
        return FusedParameters(self.parameters, parts)

    def build_with_parts(self, options: BuildOptions) -> tuple[Network, Parts]:
        network = self._build_unfused(options)
        return network, _fuse(network, options)

    def _build_unfused(self, options: BuildOptions) -> Network:
        with torch.device("meta"):
            network = self.backbone.build(self.dtype, options)
            if self.lora is not None or self.saved_adapters is not None:
                self._freeze_and_adapt(network, options)
        return network

    def _freeze_and_adapt(self, network: Network, options: BuildOptions) -> None:
        network.requires_grad_(False)
        for embedding in embeddings(network):
            if len(self.trained_rows) == self.backbone.vocab_size:
                embedding.requires_grad_(True)
            elif self.trained_rows:
                embedding.train_rows(self.trained_rows)
            # A micro-batch with no image must go back through every block too: its trunk may have
            # one, and another rank that has one gathers those blocks.
            embedding.starts_the_graph = bool(self.lora and self.lora.vision)
        self._narrow_frozen_weights(network)
        for name, linear in projections(network).items():
            assert linear.projection
            if self.quantize and linear.projection.quantizes:
                linear.store_quantized(self.quantize, self.dtype, options.traits.multiplies_fp8)
            if lora := self._adapter_of(name, linear.projection):
                linear.add_adapter(lora, options.tensor_ranks)

    @cached_property
    def _adapted_kinds(self) -> set[str]:
        return self.backbone.adapted_kinds(self.lora) if self.lora else set()

    def _adapter_of(self, module: str, projection: Projection) -> LoraArgs | None:
        if self.saved_adapters is not None:
            return self.saved_adapters.get(module)
        return self.lora if projection.kind in self._adapted_kinds else None

    def _narrow_frozen_weights(self, network: Network) -> None:
        """Casts frozen weights to the narrower of their stored dtype and the compute dtype."""
        fixed = network.fixed_dtypes()
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                continue
            stored = self.stored_as.get(name, torch.bfloat16)
            narrower = stored if stored.itemsize < self.dtype.itemsize else self.dtype
            parameter.data = parameter.data.to(fixed.get(name, narrower))

    @cached_property
    def parameters(self) -> dict[str, ParameterInfo]:
        network = self._build_unfused(BuildOptions(runs=False))
        return describe(network, network.blocks())

    @cached_property
    def outline(self) -> Outline:
        """Describes the network for a plan, which may try many blueprints of a very large model."""
        firsts = self._first_like_each_block()
        options = BuildOptions(runs=False, first_blocks=max(firsts) + 1, fuses=True)
        network = self._build_unfused(options)
        stored = describe(network, network.blocks())
        parts = _fuse(network, options)
        for name, info in self.backbone.parameters.items():
            if info.role is Role.BUFFER:  # which belongs to no block
                stored.setdefault(name, info)
        layers: dict[int, list[int]] = {layer: [] for layer in network.blocks()}
        for layer, first in enumerate(firsts):
            layers[first].append(layer)
        return Outline(FusedParameters(stored, parts), layers)

    def _first_like_each_block(self) -> list[int]:
        """Returns for each block the first that has the same tensors, and the same adapters."""
        traits: list[list[object]] = [[] for _ in range(self.backbone.n_layers)]
        for name, info in self.backbone.parameters.items():
            if info.layer is None:
                continue
            lora = self._adapter_of(module_of(name), info.projection) if info.projection else None
            traits[info.layer].append((info.shape, info.quantizes, self.stored_as.get(name), lora))
        return [traits.index(block) for block in traits]

    def block_costs(self, static_shapes: bool) -> list[BlockCost]:
        """Returns what a token costs in each block."""
        if static_shapes not in self._block_costs:
            self._block_costs[static_shapes] = [
                self.backbone.block_cost(layer, self.lora, static_shapes)
                for layer in range(self.backbone.n_layers)
            ]
        return self._block_costs[static_shapes]

    @cached_property
    def _block_costs(self) -> dict[bool, list[BlockCost]]:
        return {}

    @cached_property
    def trainable(self) -> dict[str, tuple[int, ...]]:
        return {name: info.shape for name, info in self.parameters.items() if info.trains}

    def counts(self) -> tuple[int, int]:
        """Counts the trainable and all parameters. A quantised weight counts as if it were not."""
        trainable = added = 0
        for name, info, count in self.outline.counted():
            size = count * math.prod(info.shape) if info.trains else 0
            trainable += size
            added += 0 if name in self.backbone.parameters else size
        return trainable, self.backbone.parameter_count + added

    def initial_adapter(self, name: str, seed: int) -> Tensor:
        """Returns zeros for B, and Kaiming-uniform for A, seeded by name to suit every layout."""
        return next(self.initial_adapter_pieces(name, seed, self.parameters[name].shape[0]))

    def initial_adapter_pieces(self, name: str, seed: int, height: int) -> Iterator[Tensor]:
        """Yields the same values, `height` rows at a time."""
        info = self.parameters[name]
        rows, columns = info.shape
        name_seed = zlib.crc32(f"{seed} {self.backbone.seed_name(name)}".encode())
        generator = torch.Generator().manual_seed(name_seed)
        for first in range(0, rows, height):
            piece = torch.zeros(min(height, rows - first), columns)
            if info.role is Role.LORA_A:
                nn.init.kaiming_uniform_(piece, math.sqrt(5), generator=generator)
            yield piece

    def flops(self, tokens: float, targets: float, pairs: float) -> float:
        """Returns a step's FLOPs, without recomputation. `pairs` counts query-key pairs."""
        if self.saved_adapters is not None:
            return self.forward_flops(tokens, targets, pairs)
        # A matmul runs once forward, and once backward for each factor that needs a gradient.
        weight_matmuls = 2 if self.lora else 3
        return self.forward_flops(weight_matmuls * tokens, weight_matmuls * targets, 3 * pairs)

    def forward_flops(self, tokens: float, targets: float, pairs: float) -> float:
        backbone = self.backbone
        per_token = 0
        per_pair = 0
        for layer, cost in enumerate(self.block_costs(static_shapes=False)):
            per_token += cost.multiply_adds
            if attention := backbone.attention_shape(layer):
                per_pair += 2 * attention.n_heads * attention.head_dim  # the scores, and the values
        per_target = backbone.vocab_size * backbone.dim
        return 2 * (tokens * per_token + targets * per_target + pairs * per_pair)


def _fuse(network: Network, options: BuildOptions) -> Parts:
    """Fuses the network's projections if the options say so, and returns what it then holds."""
    stored_names = {parameter: name for name, parameter in network.named_parameters()}
    fuser = Fuser(options.tensor_ranks.size, options.traits)
    if options.fuses:
        with torch.device("meta"):
            network.fuse(fuser)
    parts = {}
    for name, parameter in network.named_parameters():
        parts[name] = [stored_names[part] for part in fuser.parts.get(parameter, [parameter])]
    return parts | {name: [name] for name in stored_buffers(network)}
