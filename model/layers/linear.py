"""A linear layer that can be frozen, quantised and adapted."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.device import KernelTraits
from model.layers.adapter import Adapter, Update
from model.layers.frozen_matmul import frozen_matmul
from model.layers.quantize import Weight, empty_codes
from model.lora import LoraArgs
from model.ranks import ALONE, RankGroup


class Split(Enum):
    """How tensor ranks split a projection, in Megatron's words."""

    COLUMN = auto()  # each has some of the output features
    ROW = auto()  # each has some of the input features, and their outputs are summed


@dataclass(frozen=True)
class Projection:
    """Marks a Linear as one to adapt and quantise. A router, say, is left unmarked."""

    kind: str  # what lora.targets calls it
    split: Split | None = None
    heads: int | None = None  # in its output, where there may be fewer than tensor ranks
    experts: int = 1  # whose matrices it holds, one below the other
    quantizes: bool = True


class Linear(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        projection: Projection | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.projection = projection
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.scales: nn.Parameter | None = None
        self.quantization: str | None = None
        self.in_fp8 = False  # its device has FP8 matmuls
        self.lora: Adapter | None = None
        self.fixed_update: Update | None = None

    def store_quantized(self, kind: str, dtype: torch.dtype, in_fp8: bool) -> None:
        codes, scales = empty_codes(kind, self.out_features, self.in_features, dtype)
        self.quantization = kind
        self.in_fp8 = in_fp8
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    def add_adapter(self, args: LoraArgs, tensor_ranks: RankGroup) -> None:
        assert self.projection
        input_ranks = tensor_ranks if self.projection.split is Split.ROW else ALONE
        self.lora = Adapter(
            self.in_features, self.out_features, args, input_ranks, self.projection.experts
        )

    def take_weights(self, parts: Sequence["Linear"], fuser: "Fuser") -> None:
        """Makes empty parameters that hold those of `parts`, one below the other."""
        self.quantization = parts[0].quantization
        self.in_fp8 = parts[0].in_fp8
        for name, _ in parts[0].named_parameters(recurse=False):
            setattr(self, name, fuser.concatenated(parts, name))

    @property
    def packed_weight(self) -> Weight:
        return Weight(self.weight, self.scales, self.quantization)

    def compute_update(self, dtype: torch.dtype) -> Update | None:
        return None if self.lora is None else self.lora.update(self.packed_weight, dtype)

    def fix_update(self, dtype: torch.dtype | None) -> None:
        """Computes the update once, for many passes without gradients. None undoes that."""
        self.fixed_update = None if dtype is None else self.compute_update(dtype)

    def update(self, dtype: torch.dtype) -> Update | None:
        """Returns what its adapters add, or None if it has none that is enabled."""
        return self.compute_update(dtype) if self.fixed_update is None else self.fixed_update

    def matmul(self, x: Tensor) -> Tensor:
        update = self.update(x.dtype)
        if update is not None:
            return update.linear(x, self.packed_weight, self.in_fp8)
        if self.weight.requires_grad:
            return F.linear(x, self.weight.to(x.dtype))
        return frozen_matmul(x, self.packed_weight, self.in_fp8)

    def forward(self, x: Tensor) -> Tensor:
        out = self.matmul(x)
        if self.bias is None:
            return out
        return out + self.bias.to(out.dtype)


class Fuser:
    """Replaces several parameters with one empty, concatenated one, and records its parts."""

    def __init__(self, tensor_ranks: int, traits: KernelTraits) -> None:
        self.traits = traits
        self.tensor_ranks = tensor_ranks
        self.parts: dict[nn.Parameter, list[nn.Parameter]] = {}

    def can_fuse(self, linears: Sequence[Linear]) -> bool:
        layouts = set()
        for linear in linears:
            assert linear.projection
            if linear.lora and linear.lora.args.dropout:
                return False  # each adapter draws its own dropout mask
            heads = linear.projection.heads
            if heads is not None and heads < self.tensor_ranks:
                return False  # it is replicated on the tensor ranks, and the others are sharded
            parameters = linear.named_parameters(recurse=False)
            layouts.add(tuple((name, parameter.dtype) for name, parameter in parameters))
        return len(layouts) == 1

    def concatenated(self, owners: Sequence[nn.Module | None], name: str) -> nn.Parameter:
        parts = [getattr(owner, name) for owner in owners]
        first = parts[0]
        empty = first.new_empty(sum(len(part) for part in parts), *first.shape[1:])
        fused = nn.Parameter(empty, first.requires_grad)
        self.parts[fused] = parts
        return fused


def projections(network: nn.Module) -> dict[str, Linear]:
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, Linear) and module.projection
    }
