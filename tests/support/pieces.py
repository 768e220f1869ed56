"""Tiny models whose largest tensors are their stacks of experts, and a watch on what is read."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune.engine.loading import build_engine
from finetune.parallel.layout import Layout
from finetune.parallel.mesh import local
from finetune.parallel.settings import Settings
from model.blueprint import Blueprint
from model.lora import LoraArgs
from tests.support import stock

EXPERTS = 4
_WIDTH = 192


class LargestTensor(TorchDispatchMode):
    """Counts the numbers in the largest tensor that is mapped, made or received.

    A file's mapped bytes count as the type that they are then viewed as.
    """

    def __init__(self, ignored=()):
        super().__init__()
        self.ignored = {local(tensor).untyped_storage().data_ptr() for tensor in ignored}
        self.numbers = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket is torch.ops.aten.set_:
            return result
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            values = local(tensor)
            if not values.is_meta and values.untyped_storage().data_ptr() not in self.ignored:
                self.numbers = max(self.numbers, values.numel())
        return result


def wide_model(zoo, kind, **more):
    settings = stock.MODELS[kind][1]
    text = settings.get("text_config", settings)
    key = "moe_intermediate_size" if "moe_intermediate_size" in text else "intermediate_size"
    changes = {key: _WIDTH} if text is settings else {"text_config": text | {key: _WIDTH}}
    return stock.saved(zoo, kind, torch.bfloat16, **changes, **more)


def stacks_of(base):
    return [f"{module}.weight" for stack in base.stacks.values() for module in stack]


def dora_engine(base, runtime, quantize=None, layout=None):
    lora = LoraArgs(3, 1.5, dora=True, targets=("all-linear",))
    blueprint = Blueprint(base.backbone, torch.float32, lora, quantize=quantize)
    settings = Settings(layout or Layout(), runtime.backend.attention, max_tokens=64)
    return build_engine(blueprint, runtime, settings)
