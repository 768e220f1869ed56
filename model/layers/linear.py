"""A linear layer that can be frozen, quantised and adapted."""

from dataclasses import dataclass
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.args import LoraArgs
from model.layers.adapter import Adapter
from model.layers.product import frozen_product
from model.layers.quantize import empty_codes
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
        self.lora: Adapter | None = None

    def store_quantized(self, kind: str) -> None:
        codes, scales = empty_codes(kind, self.out_features, self.in_features)
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    def add_adapter(self, args: LoraArgs, tensor_ranks: RankGroup) -> None:
        assert self.projection
        input_ranks = tensor_ranks if self.projection.split is Split.ROW else ALONE
        self.lora = Adapter(
            self.in_features, self.out_features, args, input_ranks, self.projection.experts
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.lora is not None:
            out = self.lora(x, self.weight, self.scales)
        elif self.weight.requires_grad:
            out = F.linear(x, self.weight.to(x.dtype))
        else:
            out = frozen_product(x, self.weight, self.scales)
        if self.bias is None:
            return out
        return out + self.bias.to(out.dtype)


def projections(network: nn.Module) -> dict[str, Linear]:
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, Linear) and module.projection
    }
