"""The two modules around a network. They exist so that FSDP's groups fall in the right places."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from model.backbone import Network
from model.batch import Batch
from model.device import KernelTraits
from model.kernels.attention import Attention
from model.kernels.divergence import Prediction
from model.objective import Outputs
from model.ranks import RankGroup

# Makes a loss, or logits, of a pass's outputs.
ReadOut = Callable[[Outputs], Tensor]


@dataclass(frozen=True)
class Inputs:
    """A pass as one rank runs it: padded, cut to the rank's tokens, and on the device."""

    batch: Batch
    attention: Attention
    traits: KernelTraits
    context_ranks: RankGroup
    teacher: Prediction | None = None


class Stage(nn.Module):
    """A network, and the reading of its outputs, which needs the head's weights still gathered.

    Without a pipeline, the one stage is both the first and the last.
    """

    def __init__(self, network: Network, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.network = network
        self.is_first = is_first
        self.is_last = is_last

    def forward(self, inputs: Inputs, read_out: ReadOut, hidden: Tensor | None) -> Tensor:
        hidden = self.network(inputs.batch, inputs.attention, hidden)
        if not self.is_last:
            return hidden
        head = self.network.head()
        return read_out(
            Outputs(hidden, head, inputs.batch, inputs.traits, inputs.context_ranks, inputs.teacher)
        )


def _wholly_trained(module: nn.Module) -> list[nn.Module]:
    """The largest modules within this one whose parameters all train."""
    found = []
    for child in module.children():
        flags = {parameter.requires_grad for parameter in child.parameters()}
        if flags == {True}:
            found.append(child)
        elif True in flags:
            found += _wholly_trained(child)
    return found


class Root(nn.Module):
    """Holds the adapters a second time, which makes them one FSDP group, gathered before the stage.

    So a step reduces their gradients once, and no FSDP hook fires inside a compiled block.
    """

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage
        self.adapters = nn.ModuleList()  # and tables that train beside them
        if any(not parameter.requires_grad for parameter in stage.parameters()):
            self.adapters.extend(_wholly_trained(stage))

    def forward(self, *args: Any) -> Tensor:
        return self.stage(*args)
