"""Several projections of one input, fused into one matmul."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from model.kernels.fused_gate import ACTIVATIONS, LARGEST_RANK, fused_gate
from model.kernels.matmul import opaque_linear
from model.layers.adapter import Adapter, Update, block_diagonal
from model.layers.frozen_matmul import frozen_matmul
from model.layers.gate import Activation, gated_halves
from model.layers.linear import Fuser, Linear


class FusedLinear(Linear):
    """Holds the parts' weights one below the other. Each part keeps its own adapter."""

    def __init__(self, parts: Sequence[Linear], fuser: Fuser) -> None:
        super().__init__(parts[0].in_features, sum(part.out_features for part in parts))
        self.take_weights(parts, fuser)
        self.widths = [part.out_features // fuser.tensor_ranks for part in parts]
        adapters = {str(number): part.lora for number, part in enumerate(parts) if part.lora}
        self.adapters = nn.ModuleDict(adapters)
        ranks = sum(adapter.args.rank for adapter in adapters.values())
        is_plain = self.bias is None and not any(each.args.dora for each in adapters.values())
        self.fuses_gate = fuser.traits.fuses_gate and is_plain and 0 < ranks <= LARGEST_RANK

    def compute_update(self, dtype: torch.dtype) -> Update | None:
        parts = []
        for key, adapter in self.adapters.items():
            start = sum(self.widths[: int(key)])
            rows = slice(start, start + self.widths[int(key)])
            update = cast(Adapter, adapter).update(self.packed_weight, dtype, rows)
            if update is not None:
                parts.append((rows, update))
        return block_diagonal(parts, sum(self.widths)) if parts else None

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """Returns activation(first) * second, for a layer of two projections."""
        # Only compiled code uses the kernel, so the start-up check compares it with eager code.
        suits_kernel = activation in ACTIVATIONS and x.dtype != torch.float32
        if self.fuses_gate and suits_kernel and torch.compiler.is_compiling():
            update = self.update(x.dtype)
            if update is not None:
                base = frozen_matmul(x, self.packed_weight, self.in_fp8)
                return fused_gate(base, opaque_linear(x, update.a), update.b, activation)
        return gated_halves(self(x), activation)
