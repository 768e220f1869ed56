"""Adapters of fused experts, as PEFT's `target_parameters` stores them.

PEFT wraps the module of experts once for each parameter, the first innermost. Its A is ours. Its B
is (out, rank x experts), with the expert changing fastest.
"""

from functools import partial

from torch import Tensor

from finetune.weights.tensors import Lazy, Tensors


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


def b_from_peft(b: Lazy, experts: int) -> Lazy:
    rows, columns = b.shape
    return b.map(partial(_our_b, experts), (experts * rows, columns // experts))
