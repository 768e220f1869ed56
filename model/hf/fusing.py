"""Fuses the projections that a module calls on one input, and leaves the module's code as it is."""

from typing import Any

from torch import Tensor, nn

from model.hf.findings import is_listed_expert, pattern
from model.hf.layers import add_base_class
from model.hf.replacements import FeedForward
from model.layers.fused import FusedLinear
from model.layers.linear import Fuser, Linear


class _SharedMatmul:
    """Multiplies when the first part is called, and holds the results for the other parts."""

    def __init__(self, fused: FusedLinear) -> None:
        self.fused = fused
        self.input: Tensor | None = None
        self.outputs: tuple[Tensor, ...] | None = None

    def output(self, number: int, x: Tensor) -> Tensor:
        if self.outputs is None or self.input is not x:
            rows = self.fused(x.reshape(-1, x.shape[-1]))
            self.outputs = rows.view(*x.shape[:-1], -1).split(self.fused.widths, -1)
            self.input = x
        assert self.outputs is not None
        return self.outputs[number]


class _Part(nn.Module):
    """Takes the place of one of the fused projections."""

    def __init__(self, shared: _SharedMatmul, number: int) -> None:
        super().__init__()
        self.shared = shared
        self.number = number

    def forward(self, x: Tensor) -> Tensor:
        return self.shared.output(self.number, x)


class _WithFusedParts(nn.Module):
    """A first base class for the parts' parent, which frees their results as it returns."""

    shared_matmul: _SharedMatmul

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        finally:
            self.shared_matmul.input = None
            self.shared_matmul.outputs = None


def fuse(network: nn.Module, groups: dict[str, list[str]], fuser: Fuser) -> None:
    """Fuses the children that `groups` lists for the pattern of each module's name."""
    for name, parent in list(network.named_modules()):
        children = groups.get(pattern(name), [])
        parts: dict[str, Linear] = {}
        for child in children:
            linear = getattr(parent, child, None)
            if isinstance(linear, Linear) and not is_listed_expert(f"{name}.{child}"):
                parts[child] = linear
        if len(parts) < 2 or not fuser.can_fuse(list(parts.values())):
            continue
        if isinstance(parent, FeedForward):
            parent.gate_up = FusedLinear([parts["gate_proj"], parts["up_proj"]], fuser)
            del parent.gate_proj, parent.up_proj
            continue
        parent.fused_projections = FusedLinear(list(parts.values()), fuser)
        shared = vars(parent)["shared_matmul"] = _SharedMatmul(parent.fused_projections)
        for number, child in enumerate(parts):
            setattr(parent, child, _Part(shared, number))
        add_base_class(parent, _WithFusedParts)
