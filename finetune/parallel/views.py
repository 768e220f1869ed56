"""Lets a module's forward pass see other tensors in place of its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from finetune.parallel.stage import Stage
from model.parameters import ParameterInfo

Forward = Callable[..., Any]
# A module, and a function (forward, *args) that `parallelize` will put around its forward.
Wrapping = tuple[nn.Module, Callable[..., Any]]
# By a parameter's name, what to compute with in its place.
Views = dict[str, Callable[[Tensor], Tensor]]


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
    """Each block makes its own views, so that activation checkpointing makes them again."""
    modules: dict[int | None, nn.Module] = {None: stage}
    modules.update(stage.network.blocks().items())
    slots: dict[int | None, list[_Slot]] = {layer: [] for layer in modules}
    for name, view in views.items():
        owner, _, attribute = name.rpartition(".")
        slots[infos[name].layer].append(_Slot(stage.network.get_submodule(owner), attribute, view))
    return [(module, partial(_with_views, slots[layer])) for layer, module in modules.items()]
