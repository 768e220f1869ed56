"""Reads a native family's experts from files that hold them fused, as transformers 5 can save."""

from functools import partial

from torch import Tensor

from finetune.weights.layout import HfLayout
from finetune.weights.tensors import Lazy, Tensors


def _part(expert: int, rows: slice, stack: Tensor) -> Tensor:
    return stack[expert, rows]


def with_experts_apart(found: Tensors, layout: HfLayout) -> Tensors:
    """Under the names that the family's own files have. Other tensors are left as they are."""
    args = layout.args
    tensors = dict(found)
    for layer in range(args.n_layers):
        experts = args.experts_of(layer)
        if not experts:
            continue
        ours = f"layers.{layer}.feed_forward"
        fused = layout.name(f"layers.{layer}") + ".mlp"
        gate_up = found.get(f"{fused}.experts.gate_up_proj")
        down = found.get(f"{fused}.experts.down_proj")
        width = experts.hidden_dim
        if not gate_up or gate_up.shape != (experts.count, 2 * width, args.dim):
            continue
        if not down or down.shape != (experts.count, args.dim, width):
            continue
        del tensors[f"{fused}.experts.gate_up_proj"], tensors[f"{fused}.experts.down_proj"]
        if router := tensors.pop(f"{fused}.gate.weight", None):
            tensors[layout.name(f"{ours}.gate.weight")] = router
        parts: dict[str, tuple[Lazy, slice, tuple[int, int]]] = {
            "w1": (gate_up, slice(None, width), (width, args.dim)),
            "w3": (gate_up, slice(width, None), (width, args.dim)),
            "w2": (down, slice(None), (args.dim, width)),
        }
        for expert in range(experts.count):
            for kind, (stack, rows, shape) in parts.items():
                name = layout.name(f"{ours}.experts.{expert}.{kind}.weight")
                tensors[name] = stack.map(partial(_part, expert, rows), shape)
    return tensors
