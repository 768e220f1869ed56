"""A backbone as one run has it: which parameters it adds, which train, and how each is stored.

Files know every projection and every expert by its own name. A network that has joined some holds
their tensors one below the other, in one parameter.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from model.backbone import Backbone, BuildOptions, Network
from model.layers.embedding import embeddings
from model.layers.linear import Fuser, Projection, projections
from model.lora import LoraArgs
from model.parameters import ParameterInfo, Role, describe, stored_buffers
from model.rows import Rows


@dataclass(frozen=True)
class Place:
    held: str  # the parameter's name
    rows: slice | None  # None if the parameter is this tensor alone


class FusedParameters:
    def __init__(self, stored: dict[str, ParameterInfo], parts: dict[str, list[str]]) -> None:
        """`parts` has the stored names in each parameter, by the name that it is held under."""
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

    def split(self, held: str, whole: Tensor, tensor_ranks: int) -> Iterator[tuple[str, Tensor]]:
        """Where tensor ranks split the rows, each holds its share of every part, in order."""
        names = self.parts[held]
        if len(names) == 1:
            yield names[0], whole
            return
        ranks = tensor_ranks if self.infos[held].split_axis == 0 else 1
        heights = [self.stored[name].shape[0] // ranks for name in names]
        parts = whole.unflatten(0, (ranks, -1)).split(heights, 1)
        for name, part in zip(names, parts, strict=True):
            yield name, part.flatten(0, 1).clone()


@dataclass(frozen=True)
class Blueprint:
    backbone: Backbone
    dtype: torch.dtype  # of the arithmetic
    lora: LoraArgs | None  # None trains every weight
    trained_rows: Rows = Rows()  # of the embedding and the head, beside the adapters
    quantize: str | None = None
    # Each tensor's dtype in the checkpoint. One that is not given counts as bfloat16.
    stored_as: dict[str, torch.dtype] = field(default_factory=dict)
    # In place of `lora`, for a model that is only run: its adapters, if any, by module.
    saved_adapters: dict[str, LoraArgs] | None = None

    def build(self, options: BuildOptions) -> Network:
        """On the meta device."""
        network, _ = self._build(options)
        return network

    def fusion(self, options: BuildOptions) -> FusedParameters:
        """Of the network that these options build."""
        _, parts = self._build(options)
        return FusedParameters(self.parameters, parts)

    def _build(self, options: BuildOptions) -> tuple[Network, dict[str, list[str]]]:
        """With the stored names in each of its parameters and buffers."""
        with torch.device("meta"):
            network = self.backbone.build(self.dtype, options)
            if self.lora is not None or self.saved_adapters is not None:
                self._freeze_and_adapt(network, options)
            stored_names = {parameter: name for name, parameter in network.named_parameters()}
            joiner = Fuser(options.tensor_ranks.size, options.traits)
            if options.fuses:
                network.fuse(joiner)
        parts = {}
        for name, parameter in network.named_parameters():
            parts[name] = [stored_names[part] for part in joiner.parts.get(parameter, [parameter])]
        return network, parts | {name: [name] for name in stored_buffers(network)}

    def _freeze_and_adapt(self, network: Network, options: BuildOptions) -> None:
        network.requires_grad_(False)
        self._unfreeze_tables(network)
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
        if projection.kind in self._adapted_kinds:
            return self.lora
        return None

    def _unfreeze_tables(self, network: Network) -> None:
        for table in embeddings(network):
            if len(self.trained_rows) == self.backbone.vocab_size:
                table.requires_grad_(True)
            elif self.trained_rows:
                table.train_rows(self.trained_rows)

    def _narrow_frozen_weights(self, network: Network) -> None:
        """To the checkpoint's dtype, or the arithmetic's. A wider copy would add nothing."""
        fixed = network.fixed_dtypes()
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                continue
            stored = self.stored_as.get(name, torch.bfloat16)
            if name in fixed:
                parameter.data = parameter.data.to(fixed[name])
            elif stored.itemsize < self.dtype.itemsize:
                parameter.data = parameter.data.to(stored)
            else:
                parameter.data = parameter.data.to(self.dtype)

    @cached_property
    def parameters(self) -> dict[str, ParameterInfo]:
        network = self.build(BuildOptions())
        return describe(network, network.blocks())

    @cached_property
    def trainable(self) -> dict[str, tuple[int, ...]]:
        return {name: info.shape for name, info in self.parameters.items() if info.trains}

    def counts(self) -> tuple[int, int]:
        """Trainable and total parameters. A quantised weight counts as it would unquantised."""
        trainable = sum(math.prod(shape) for shape in self.trainable.values())
        added = [
            shape for name, shape in self.trainable.items() if name not in self.backbone.parameters
        ]
        return trainable, self.backbone.parameter_count + sum(math.prod(shape) for shape in added)

    def initial_adapter(self, name: str, seed: int) -> Tensor:
        """B is zero. A is Kaiming-uniform, from its own generator, so no layout changes it."""
        info = self.parameters[name]
        if info.role is Role.LORA_B:
            return torch.zeros(info.shape)
        generator = torch.Generator().manual_seed(
            zlib.crc32(f"{seed} {self.backbone.seed_name(name)}".encode())
        )
        empty = torch.empty(info.shape)
        return nn.init.kaiming_uniform_(empty, a=math.sqrt(5), generator=generator)

    def flops(self, tokens: float, targets: float, pairs: float) -> float:
        """A step's arithmetic, without recomputation. `pairs` counts the keys that queries see."""
        backbone = self.backbone
        per_token = 0
        per_pair = 0
        for layer in range(backbone.n_layers):
            per_token += backbone.block_cost(layer, self.lora, static_shapes=False).multiply_adds
            if attention := backbone.attention_shape(layer):
                per_pair += 2 * attention.n_heads * attention.head_dim  # the scores, and the values
        per_target = backbone.vocab_size * backbone.dim
        # A product runs forward, and backward once for each factor that needs a gradient.
        weight_products = 2 if self.lora else 3
        attention_products = 3
        if self.saved_adapters is not None:
            weight_products = attention_products = 1
        in_weights = weight_products * (tokens * per_token + targets * per_target)
        return 2 * (in_weights + attention_products * pairs * per_pair)
