"""LoRA and DoRA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.args import LoraArgs
from model.layers.product import adapted_product, frozen_product
from model.layers.quantize import dense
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
        self.scaling = args.scaling
        self.dropout = args.dropout
        self.input_ranks = input_ranks
        self.A = nn.Parameter(torch.empty(experts * args.rank, in_features))
        self.B = nn.Parameter(torch.empty(out_features, args.rank))
        self.magnitude = nn.Parameter(torch.empty(out_features)) if args.dora else None

    def forward(self, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        """The whole layer's output: the frozen weight's, and the update."""
        return self.with_factors(x, weight, scales, self.A, self.B)

    def with_factors(
        self, x: Tensor, weight: Tensor, scales: Tensor | None, a: Tensor, b: Tensor
    ) -> Tensor:
        if self.training and self.dropout:
            return self._with_dropout(x, weight, scales, a, b)
        out = adapted_product(x, weight, scales, a, b, self.scaling)
        if self.magnitude is None:
            return out
        return out * self._dora_gain(weight, scales).to(out.dtype)

    def _with_dropout(
        self, x: Tensor, weight: Tensor, scales: Tensor | None, a: Tensor, b: Tensor
    ) -> Tensor:
        dropped = F.dropout(x, self.dropout)
        out = frozen_product(x, weight, scales)
        low = F.linear(dropped, a.to(x.dtype)) * self.scaling
        update = F.linear(low, b.to(x.dtype))
        if self.magnitude is None:
            return out + update
        # As in PEFT, all that DoRA changes sees the dropped input.
        gain = self._dora_gain(weight, scales)
        change = (gain - 1) * frozen_product(dropped, weight, scales) + gain * update
        return out + change.to(out.dtype)

    def _dora_gain(self, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert self.magnitude is not None
        with torch.no_grad():  # DoRA treats the norm as a constant
            matrix = dense(weight, scales, torch.float32)
            squares = torch.addmm(matrix, self.B, self.A, alpha=self.scaling).square_().sum(1)
            norm = self.input_ranks.sum(squares).sqrt()
        return self.magnitude / norm
