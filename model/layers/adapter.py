"""LoRA and DoRA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.layers.product import adapted_product, frozen_product
from model.layers.quantize import Weight, dense
from model.lora import LoraArgs
from model.ranks import ALONE, RankGroup


class Adapter(nn.Module):
    """`input_ranks` are the ranks that each hold some of the weight's input features.

    For the stacked matrices of several `experts`, A and B are stacked too.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        args: LoraArgs,
        input_ranks: RankGroup = ALONE,
        experts: int = 1,
    ) -> None:
        super().__init__()
        self.args = args
        self.input_ranks = input_ranks
        self.experts = experts
        self.A = nn.Parameter(torch.empty(experts * args.rank, in_features))
        self.B = nn.Parameter(torch.empty(out_features, args.rank))
        self.magnitude = nn.Parameter(torch.empty(out_features)) if args.dora else None

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A, and B with the scaling in it."""
        return self.A.to(dtype), (self.B * self.args.scaling).to(dtype)

    def forward(self, x: Tensor, weight: Weight, in_fp8: bool = False) -> Tensor:
        """The whole layer's output: the frozen weight's, and the update."""
        a, b = self.factors(x.dtype)
        return self.with_factors(x, weight, a, b, in_fp8)

    def with_factors(
        self, x: Tensor, weight: Weight, a: Tensor, b: Tensor, in_fp8: bool = False
    ) -> Tensor:
        if self.training and self.args.dropout:
            return self._with_dropout(x, weight, a, b, in_fp8)
        out = adapted_product(x, weight, a, b, in_fp8)
        if self.magnitude is None:
            return out
        return out * self.dora_gain(weight).to(out.dtype)

    def _with_dropout(
        self, x: Tensor, weight: Weight, a: Tensor, b: Tensor, in_fp8: bool
    ) -> Tensor:
        dropped = F.dropout(x, self.args.dropout)
        out = frozen_product(x, weight, in_fp8)
        update = F.linear(F.linear(dropped, a), b)
        if self.magnitude is None:
            return out + update
        # As in PEFT, all that DoRA changes sees the dropped input.
        gain = self.dora_gain(weight)
        change = (gain - 1) * frozen_product(dropped, weight, in_fp8) + gain * update
        return out + change.to(out.dtype)

    def dora_gain(self, weight: Weight) -> Tensor:
        """For each row of the weight."""
        assert self.magnitude is not None
        each = (self.experts, -1)
        with torch.no_grad():  # DoRA treats the norm as a constant
            adapted = torch.baddbmm(
                dense(weight, torch.float32).unflatten(0, each),
                self.B.unflatten(0, each),
                self.A.unflatten(0, each),
                alpha=self.args.scaling,
            )
            norm = self.input_ranks.sum(adapted.square_().sum(2).flatten()).sqrt()
        return self.magnitude / norm
