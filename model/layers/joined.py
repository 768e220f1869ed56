"""Several projections of one input, as one product."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels.fused_gate import ACTIVATIONS, LARGEST_RANK, fused_gate
from model.kernels.matmul import lone_linear
from model.layers.adapter import Adapter
from model.layers.gate import Activation, gated_halves
from model.layers.linear import Joiner, Linear
from model.layers.product import adapted_product, frozen_product


class JoinedLinear(Linear):
    """Their weights lie one below the other. Each keeps its own adapter, if it had one."""

    def __init__(self, parts: Sequence[Linear], joiner: Joiner) -> None:
        super().__init__(parts[0].in_features, sum(part.out_features for part in parts))
        self.take_weights(parts, joiner)
        self.widths = [part.out_features // joiner.tensor_ranks for part in parts]
        adapters = {str(number): part.lora for number, part in enumerate(parts) if part.lora}
        self.adapters = nn.ModuleDict(adapters)
        ranks = sum(adapter.args.rank for adapter in adapters.values())
        is_plain = self.bias is None and not any(own.args.dora for own in adapters.values())
        self.fuses_gate = joiner.traits.fuses_gate and is_plain and 0 < ranks <= LARGEST_RANK

    def _adapters_by_rows(self) -> list[tuple[int, int, Adapter]]:
        """Each with the first of its rows, and the row after its last."""
        found = []
        start = 0
        for number, width in enumerate(self.widths):
            if str(number) in self.adapters:
                adapter = self.adapters[str(number)]
                assert isinstance(adapter, Adapter)
                found.append((start, start + width, adapter))
            start += width
        return found

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Those of one adapter that does the work of all. Its B is block-diagonal."""
        rows = sum(self.widths)
        a_parts = []
        b_parts = []
        for start, stop, adapter in self._adapters_by_rows():
            a, b = adapter.factors(dtype)
            a_parts.append(a)
            b_parts.append(F.pad(b, (0, 0, start, rows - stop)))
        return torch.cat(a_parts), torch.cat(b_parts, 1)

    def product(self, x: Tensor) -> Tensor:
        if not self.adapters:
            return super().product(x)
        a, b = self.factors(x.dtype)
        out = adapted_product(x, self.held, a, b, self.in_fp8)
        gains = self._dora_gains()
        if gains is None:
            return out
        return out * gains.to(out.dtype)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """Of two projections: activation(first) * second."""
        # Only compiled, so that the start-up check compares the kernel with the plain route.
        suits_kernel = activation in ACTIVATIONS and x.dtype != torch.float32
        if self.fuses_gate and suits_kernel and torch.compiler.is_compiling():
            a, b = self.factors(x.dtype)
            base = frozen_product(x, self.held, self.in_fp8)
            return fused_gate(base, lone_linear(x, a), b, activation)
        return gated_halves(self(x), activation)

    def _dora_gains(self) -> Tensor | None:
        rows = sum(self.widths)
        gains = None
        for start, stop, adapter in self._adapters_by_rows():
            if adapter.magnitude is not None:
                own = adapter.dora_gain(self.held.rows(slice(start, stop)))
                padded = F.pad(own, (start, rows - stop), value=1.0)
                gains = padded if gains is None else gains * padded
        return gains
