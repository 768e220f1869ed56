"""What each parameter of a network is for, read from the types of its modules."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor, nn

from model.layers.embedding import Embedding, embeddings
from model.layers.experts import routed_experts
from model.layers.linear import Linear, Projection, Split, projections


class Role(Enum):
    # Of a projection:
    WEIGHT = auto()
    BIAS = auto()
    SCALES = auto()
    LORA_A = auto()
    LORA_B = auto()
    MAGNITUDE = auto()
    # Of the embedding or the head:
    EMBEDDING = auto()
    ROWS = auto()
    # Norms, routers and so on:
    OTHER = auto()
    # Stored with the weights, but never trained or sharded, such as a router's bias:
    BUFFER = auto()


@dataclass(frozen=True)
class ParameterInfo:
    role: Role
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    source: str  # the base model's tensor that it is made from, or that it adapts
    layer: int | None = None  # None outside the blocks
    projection: Projection | None = None
    of_experts: bool = False  # it belongs to a block's routed experts, which expert ranks split

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def quantizes(self) -> bool:
        return self.role is Role.WEIGHT and bool(self.projection and self.projection.quantizes)

    @property
    def split_axis(self) -> int | None:
        """The axis that tensor ranks split, or None if the parameter is replicated."""
        if self.role is Role.EMBEDDING:
            return 0
        if self.projection is None:
            return None
        if self.projection.split is Split.COLUMN and self.role is not Role.LORA_A:
            return 0
        has_input_axis = self.role in (Role.WEIGHT, Role.SCALES, Role.LORA_A) and self.shape[1] > 1
        if self.projection.split is Split.ROW and has_input_axis:
            return 1
        return None


def _roles(module: Linear | Embedding) -> dict[nn.Parameter | None, Role]:
    roles: dict[nn.Parameter | None, Role]
    if isinstance(module, Embedding):
        trained_rows = module.rows.weight if module.rows else None
        return {module.weight: Role.EMBEDDING, trained_rows: Role.ROWS}
    roles = {module.weight: Role.WEIGHT, module.bias: Role.BIAS, module.scales: Role.SCALES}
    if lora := module.lora:
        roles |= {lora.A: Role.LORA_A, lora.B: Role.LORA_B, lora.magnitude: Role.MAGNITUDE}
    return roles


def stored_buffers(network: nn.Module) -> dict[str, Tensor]:
    """Returns the persistent buffers, which checkpoints hold, by name."""
    stored = network.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in network.named_buffers() if name in stored}


def describe(network: nn.Module, blocks: dict[int, nn.Module]) -> dict[str, ParameterInfo]:
    """Returns a description of each parameter and persistent buffer, by name."""
    names = {parameter: name for name, parameter in network.named_parameters()}
    layers = {p: layer for layer, block in blocks.items() for p in block.parameters()}
    modules: list[Linear | Embedding] = [*projections(network).values(), *embeddings(network)]
    owners = {parameter: module for module in modules for parameter in module.parameters()}
    of_experts = {p for experts in routed_experts(network) for p in experts.parameters()}

    infos = {}
    for parameter, name in names.items():
        owner = owners.get(parameter)
        role = Role.OTHER if owner is None else _roles(owner).get(parameter, Role.OTHER)
        source = name
        if owner is not None and role not in (Role.BIAS, Role.OTHER):
            source = names[owner.weight]
        infos[name] = ParameterInfo(
            role=role,
            shape=tuple(parameter.shape),
            dtype=parameter.dtype,
            trains=parameter.requires_grad,
            layer=layers.get(parameter),
            source=source,
            projection=owner.projection if isinstance(owner, Linear) else None,
            of_experts=parameter in of_experts,
        )
    for name, buffer in stored_buffers(network).items():
        shape = tuple(buffer.shape)
        infos[name] = ParameterInfo(Role.BUFFER, shape, buffer.dtype, trains=False, source=name)
    return infos
