"""Tensor parallelism: column and row splits, with the tokens split between them.

Parameters are DTensors, so that FSDP, loading and saving know their layout. The model computes on
their local parts, and the collectives are explicit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from finetune.parallel.collectives import all_gather, reduce_scatter
from finetune.parallel.views import Views, view_by_block, wrap_forward
from model.kernels.log_probs import VocabularyShare
from model.layers.linear import projections
from model.native.transformer import Table, Transformer

ROW_SPLIT = ("wo", "w2")
_COLUMN_SPLIT = ("wq", "wk", "wv", "w1", "w3")


def split_axis(name: str, shape: tuple[int, ...]) -> int | None:
    """The axis on which a projection's parameter is split, or None if every rank holds it whole."""
    *path, part = name.replace(".lora.", ".").split(".")
    if path[-1] in _COLUMN_SPLIT:
        return None if part == "A" else 0
    return (
        1 if path[-1] in ROW_SPLIT and part in ("weight", "scales", "A") and shape[1] > 1 else None
    )


class _Share(VocabularyShare):
    def __init__(self, size: int, group: dist.ProcessGroup) -> None:
        largest = -(-size // group.size())
        super().__init__(largest, largest * group.rank())
        self.size, self.group = size, group

    def stack(self, values: Tensor) -> Tensor:
        return all_gather(values[None], self.group)

    def join(self, logits: Tensor) -> Tensor:
        return all_gather(F.pad(logits, (0, self.largest - logits.shape[1])).T, self.group).T[
            :, : self.size
        ]


def _embed(
    table: Table, group: dist.ProcessGroup, forward: Callable[..., Tensor], tokens: Tensor
) -> Tensor:
    rows = tokens - table.share.first
    held = rows.clamp(0, len(table.weight) - 1)
    return reduce_scatter(forward(held) * (held == rows)[:, None], group)


def _on_all_tokens(
    group: dist.ProcessGroup, forward: Callable[..., Tensor], x: Tensor, *rest: Any
) -> Tensor:
    return reduce_scatter(forward(all_gather(x, group), *rest), group)


def _summed(group: dist.ProcessGroup, values: Tensor) -> Tensor:
    dist.all_reduce(values, group=group)
    return values


def _local(rows: slice | None, divisor: int, parameter: Any) -> Tensor:
    """Each rank uses a whole parameter on its own tokens or heads, so its gradient there is a partial sum."""
    local = parameter.to_local(
        grad_placements=[Partial()] if parameter.placements[0].is_replicate() else None
    )
    return local[rows] if rows else local / divisor if divisor > 1 else local


def split(model: Transformer, mesh: DeviceMesh) -> None:
    group, size, args = mesh.get_group(), mesh.size(), model.args
    # With fewer key heads than ranks, every rank holds them all and uses the one that its queries need.
    head = mesh.get_local_rank() * args.n_kv_heads // size
    key_rows = (
        slice(head * args.head_dim, (head + 1) * args.head_dim) if args.n_kv_heads < size else None
    )
    views: Views = {}
    for name, parameter in list(model.named_parameters()):
        owner, _, part = name.rpartition(".")
        axis = (
            0 if owner in ("tok_embeddings", "output") else split_axis(name, tuple(parameter.shape))
        )
        rows = key_rows if axis == 0 and (".wk." in name or ".wv." in name) else None
        placement = Replicate() if axis is None or rows else Shard(axis)
        spread: DTensor = distribute_tensor(
            parameter.detach(), mesh, [placement], src_data_rank=None
        )
        setattr(model.get_submodule(owner), part, nn.Parameter(spread, parameter.requires_grad))
        # A row split's bias is added on every rank, before their outputs are summed.
        views[name] = partial(
            _local, rows, size if part == "bias" and owner.endswith(ROW_SPLIT) else 1
        )
    for linear in projections(model, ROW_SPLIT).values():
        if linear.lora:
            linear.lora.sum_over_columns = partial(_summed, group)  # type: ignore[method-assign, assignment]
    block: Any
    for block in model.layers.values():
        wrap_forward(block.attention, partial(_on_all_tokens, group))
        wrap_forward(block.feed_forward, partial(_on_all_tokens, group))
    for table in filter(None, (model.tok_embeddings, model.output)):
        table.share = _Share(args.vocab_size, group)
        wrap_forward(table, partial(_embed, table, group))
    if model.norm:
        wrap_forward(model.norm, lambda forward, x: all_gather(forward(x), group))
    view_by_block(model, views)
