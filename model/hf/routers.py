"""A transformers model's routers, and the load-balancing loss that its forward would add."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import load_balancing_loss_func
from transformers.utils.output_capturing import OutputRecorder

from model.hf.stock import blocks_of, has_same_code
from model.layers.balance import Balanced, BalancingLoss, Counted, add_to_loads, with_balancing

_LOSS = load_balancing_loss_func.__name__
# These run their experts themselves, and choose those with the highest logits.
_CHOOSE_BY_LOGITS = ("DbrxRouter", "JetMoeTopKGating", "Llama4Router")


class Router(Balanced):
    """A first base class for a module whose logits transformers can record."""

    logits_index: int  # among its outputs, if it has several

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*args, **kwargs)
        if not self.balances:
            return outputs
        if isinstance(outputs, Tensor):
            return with_balancing(outputs, outputs)
        # Most blocks drop the logits, so the gradient comes by way of the experts' weights.
        results = list(outputs)
        for index, output in enumerate(results):
            is_float = isinstance(output, Tensor) and output.is_floating_point()
            if is_float and index != self.logits_index:
                results[index] = with_balancing(output, outputs[self.logits_index])
                return tuple(results)
        raise TypeError(f"{type(self).__name__} returns no weights beside its logits")


class CountingRouter(Router, Counted):
    """The same for a router whose experts don't take our routing, and so can't count."""

    per_token: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*args, **kwargs)
        if self.load_slot is not None:
            logits = outputs if isinstance(outputs, Tensor) else outputs[self.logits_index]
            count = add_to_loads
            if torch.compiler.is_compiling():  # such experts break the graph anyway
                count = torch.compiler.disable(add_to_loads)
            count(logits.detach().topk(self.per_token).indices, self.load_slot.number)
        return outputs


def recorded_routers(model: nn.Module) -> dict[nn.Module, int]:
    """Returns the modules that `output_router_logits` records, each with its logits' index."""
    recorders = []
    for module in model.modules():
        given = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits", [])
        for each in given if isinstance(given, list) else [given]:
            recorders.append(each if isinstance(each, OutputRecorder) else OutputRecorder(each, 1))
    recorders = [each for each in recorders if isinstance(each.target_class, type)]
    routers = {}
    for block_name, block in blocks_of(model).items() if recorders else ():
        for name, module in block.named_modules(prefix=block_name):
            for recorder in recorders:
                place = (recorder.layer_name or name).strip(".")
                if isinstance(module, recorder.target_class) and f".{place}." in f".{name}.":
                    routers[module] = recorder.index
    return routers


def chooses_by_logits(router: nn.Module) -> bool:
    return type(router).__name__ in _CHOOSE_BY_LOGITS


def _setting(model: Any, *names: str) -> Any:
    """Returns the first of these that the model's forward would find, on it or in its config."""
    for owner in (model, model.config.get_text_config()):
        for name in names:
            if (value := getattr(owner, name, None)) is not None:
                return value
    return None


def expert_choices(model: Any) -> tuple[int, int]:
    """Returns how many experts a router chooses from, and how many it chooses."""
    experts = _setting(model, "num_experts", "num_local_experts")
    return experts, _setting(model, "num_experts_per_tok")


def own_loss_function(model: nn.Module) -> Any:
    """Returns the balancing loss that the model's forward calls, or None."""
    for kind in type(model).__mro__:  # ours may stand before the model's own class
        if forward := vars(kind).get("forward"):
            if _LOSS not in inspect.unwrap(forward).__code__.co_names:
                return None
            return getattr(sys.modules[kind.__module__], _LOSS)
    return None


def balancing_loss(model: Any) -> BalancingLoss | None:
    """Describes the loss that `output_router_logits` would add, or returns None if it adds none."""
    function = own_loss_function(model)
    if function is None or not recorded_routers(model):
        return None
    obstacle = None
    if not has_same_code(function, load_balancing_loss_func):
        obstacle = f"{model.config.model_type}'s {_LOSS} differs from the one that shardtune has"
    coefficient = _setting(model, "router_aux_loss_coef", "aux_loss_coef")
    return BalancingLoss(coefficient or 0.0, *expert_choices(model), obstacle)
