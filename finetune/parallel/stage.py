"""The two modules around a network. They exist so that FSDP's groups fall in the right places."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from model.backbone import Network
from model.batch import Batch
from model.device import KernelTraits
from model.kernels.attention import Attention
from model.kernels.divergence import Prediction
from model.layers.balance import Routing
from model.loss import Outputs
from model.parameters import ParameterInfo
from model.ranks import RankGroup

# Makes a loss, or logits, of a micro-batch's outputs.
ReadOut = Callable[[Outputs], Tensor]
Forward = Callable[..., Any]
# A module, and a function (forward, *args) that `parallelize` will put around its forward.
Wrapping = tuple[nn.Module, Callable[..., Any]]
# By a parameter's name, what to compute with in its place.
Views = dict[str, Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Inputs:
    """A micro-batch as one rank runs it: padded, sliced to the rank's tokens, and on the device."""

    batch: Batch
    attention: Attention
    traits: KernelTraits
    context_ranks: RankGroup
    extra: Prediction | None = None
    routing: Routing | None = None  # in a training step of a model with experts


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
        forward = partial(self.network, inputs.batch, inputs.attention, hidden)
        hidden = inputs.routing.run(forward) if inputs.routing else forward()
        if not self.is_last:
            return hidden
        head = self.network.head()
        return read_out(
            Outputs(hidden, head, inputs.batch, inputs.traits, inputs.context_ranks, inputs.extra)
        )


class Root(nn.Module):
    """Holds the adapters a second time, which makes them one FSDP group, gathered before the stage.

    So a step reduces their gradients once, and no FSDP hook fires inside a compiled block.
    fsdp.py fills both lists.
    """

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage
        self.adapters = nn.ModuleList()  # and embeddings that train beside them
        self.groups = nn.ModuleList()  # for parameters that are gathered apart from their module

    def forward(self, *args: Any) -> Tensor:
        return self.stage(*args)


@dataclass(frozen=True)
class _Slot:
    owner: nn.Module
    attribute: str
    view: Callable[[Tensor], Tensor]


def set_parameter(network: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(network.get_submodule(owner), attribute, parameter)


def _with_views(slots: list[_Slot], forward: Forward, *args: Any, **kwargs: Any) -> Any:
    # Python looks in __dict__ before nn.Module looks among its parameters.
    for slot in slots:
        slot.owner.__dict__[slot.attribute] = slot.view(getattr(slot.owner, slot.attribute))
    try:
        return forward(*args, **kwargs)
    finally:
        for slot in slots:
            del slot.owner.__dict__[slot.attribute]


def viewing(stage: Stage, views: Views, infos: dict[str, ParameterInfo]) -> list[Wrapping]:
    """Returns wrappers that apply the views. Each block has one, so recomputing repeats them."""
    modules: dict[int | None, nn.Module] = {None: stage}
    modules.update(stage.network.blocks().items())
    slots: dict[int | None, list[_Slot]] = {layer: [] for layer in modules}
    for name, view in views.items():
        owner, _, attribute = name.rpartition(".")
        slots[infos[name].layer].append(_Slot(stage.network.get_submodule(owner), attribute, view))
    return [(module, partial(_with_views, slots[layer])) for layer, module in modules.items()]
