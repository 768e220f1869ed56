"""Adapters of fused experts, as PEFT's `target_parameters` stores them.

PEFT wraps the module of experts once for each parameter, the first innermost. Its A is ours. Its B
is (out, rank x experts), with the expert changing fastest.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.weights.base import BaseModel
from finetune.weights.formats.peft_config import scaling_of
from finetune.weights.formats.peft_names import SUFFIXES
from finetune.weights.tensors import Lazy, Tensors, times
from model.names import weight_name

# What each part of a fused projection is called in a model whose experts are modules.
_NAMES_APART = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj", "w2"),),
}


def wrappers(module: str, projections: list[str]) -> dict[str, str]:
    """PEFT's name for the wrapper of each of these adapted projections."""
    depths = range(len(projections) - 1, -1, -1)
    pairs = zip(projections, depths, strict=True)
    return {projection: module + ".base_layer" * depth for projection, depth in pairs}


def _their_b(experts: int, b: Tensor) -> Tensor:
    return b.unflatten(0, (experts, -1)).permute(1, 2, 0).flatten(1)


def _our_b(experts: int, b: Tensor) -> Tensor:
    return b.unflatten(1, (-1, experts)).permute(2, 0, 1).flatten(0, 1)


def to_peft(adapter: Tensors) -> Tensors:
    rows, rank = adapter["B"].shape
    experts = adapter["A"].shape[0] // rank
    b = adapter["B"].map(partial(_their_b, experts), (rows // experts, rank * experts))
    return {"A": adapter["A"], "B": b}


def from_peft(base: BaseModel, module: str, a: Lazy, b: Lazy, is_old: bool) -> Tensors:
    """Returns our A, (experts x rank, in), and our B, (experts x out, rank).

    `is_old` says that a PEFT before 0.19 wrote them.
    """
    experts = base.backbone.expert_counts[module]
    rows, columns = b.shape
    b = b.map(partial(_our_b, experts), (experts * rows, columns // experts))
    if not _has_factors_swapped(base, module, a, is_old):
        return {"A": a, "B": b}
    rank = b.shape[1]

    def transposed(factor: Tensor) -> Tensor:
        return factor.unflatten(0, (experts, -1)).mT.flatten(0, 1)

    return {
        "A": b.map(transposed, (experts * rank, rows)),
        "B": a.map(transposed, (experts * a.shape[1], rank)),
    }


def _has_factors_swapped(base: BaseModel, module: str, a: Lazy, is_old: bool) -> bool:
    """PEFT before 0.19 took every stack of experts for (experts, in, out), as gpt-oss's is."""
    rows, inputs = base.backbone.shapes[weight_name(module)]
    outputs = rows // base.backbone.expert_counts[module]
    if inputs != outputs:
        return a.shape[1] == outputs
    return is_old and weight_name(module) not in base.transposed


def adapts_gates_apart(stack: list[str], tensors: Tensors) -> bool:
    """Says whether the experts' gate and up projections have adapters that must be joined."""
    is_fused = any(module.endswith("gate_up_proj") for module in stack)
    return is_fused and any(".experts.0." in key for key in tensors)


def claim_each_expert(
    base: BaseModel, module: str, unclaimed: Tensors, config: dict[str, Any]
) -> Tensors:
    """Takes the adapters of a fused projection's separate experts, and returns them as one.

    The adapters of a gate and an up projection become the two blocks of one of twice the rank.
    """
    parent, _, kind = module.rpartition(".")
    experts = base.backbone.expert_counts[module]
    parts = _NAMES_APART.get(kind, ())
    found: dict[tuple[int, int], tuple[Lazy, Lazy]] = {}
    for expert in range(experts):
        for block, names in enumerate(parts):
            for own in (f"{parent}.{expert}.{name}" for name in names):
                keys = [f"{own}.{SUFFIXES[part]}" for part in "AB"]
                if all(key in unclaimed for key in keys):
                    a, b = map(unclaimed.pop, keys)
                    factor = scaling_of(config, own) / scaling_of(config, module)
                    found[expert, block] = a, times(b, factor)
    if not found:
        return {}
    rows, inputs = base.backbone.shapes[weight_name(module)]
    outputs = rows // experts // len(parts)
    rank = max(a.shape[0] for a, _ in found.values())
    if any((a.shape[1], *b.shape) != (inputs, outputs, a.shape[0]) for a, b in found.values()):
        raise UserError(
            f"The adapters of the experts in {brief(parent)} do not fit {base.files.name}. "
            "Give the model they were trained on."
        )

    def load_a() -> Tensor:
        joined = torch.zeros(experts, len(parts), rank, inputs)
        for (expert, block), (a, _) in found.items():
            joined[expert, block, : a.shape[0]] = a.load()
        return joined.flatten(0, 2)

    def load_b() -> Tensor:
        joined = torch.zeros(experts, len(parts), outputs, len(parts), rank)
        for (expert, block), (_, b) in found.items():
            joined[expert, block, :, block, : b.shape[1]] = b.load()
        return joined.view(rows, -1)

    joined_rank = len(parts) * rank
    return {
        "A": Lazy((experts * joined_rank, inputs), torch.float32, load_a),
        "B": Lazy((rows, joined_rank), torch.float32, load_b),
    }
