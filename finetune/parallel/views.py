"""Lets a module's forward pass see other tensors in place of its parameters, without editing the module."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

Views = dict[str, Callable[[Tensor], Tensor]]


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Makes forward(...) call wrapper(forward, ...). Unlike a wrapping module, this keeps parameter names."""
    forward = module.forward
    module.forward = MethodType(lambda _, *args: wrapper(forward, *args), module)


def view_parameters(module: nn.Module, views: Views) -> None:
    """During module.forward, each named parameter reads as view(parameter)."""
    slots = [
        (module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], views[name])
        for name in views
    ]

    def run(forward: Callable[..., Any], *args: Any) -> Any:
        for owner, name, view in slots:
            owner.__dict__[name] = view(owner._parameters[name])  # type: ignore[arg-type]
        try:
            return forward(*args)
        finally:
            for owner, name, _ in slots:
                del owner.__dict__[name]

    wrap_forward(module, run)


def view_by_block(model: Any, views: Views) -> None:
    """Each block makes its own views, so that recomputing it makes them again."""
    for index, block in model.layers.items():
        prefix = f"layers.{index}."
        view_parameters(
            block,
            {name.removeprefix(prefix): v for name, v in views.items() if name.startswith(prefix)},
        )
    view_parameters(
        model, {name: view for name, view in views.items() if not name.startswith("layers.")}
    )
