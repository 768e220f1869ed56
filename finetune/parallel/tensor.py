"""Tensor parallelism: column and row splits, with the tokens split between them.

Parameters are DTensors, so that FSDP, loading and saving know their layout. The model computes on
their local parts, and the collectives are explicit.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor

from finetune.parallel.sharding import ProcessRanks
from finetune.parallel.stage import Forward, Stage, Views, Wrapping, set_parameter
from model.layers.embedding import Embedding, embeddings
from model.layers.linear import Split
from model.parameters import ParameterInfo, Role


def split(
    stage: Stage, mesh: DeviceMesh, infos: dict[str, ParameterInfo]
) -> tuple[Views, list[Wrapping]]:
    network = stage.network
    ranks = ProcessRanks(mesh.get_group())
    views: Views = {}
    for name, parameter in list(network.named_parameters()):
        info = infos[name]
        placement: Placement = Replicate()
        views[name] = _local
        if own_head := _rows_of_own_head(info, ranks):
            views[name] = partial(_local_rows, own_head)
        elif info.split_axis is not None:
            placement = Shard(info.split_axis)
        elif info.role is Role.BIAS and info.projection and info.projection.split is Split.ROW:
            views[name] = partial(_local_share, ranks.size)
        spread = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
        set_parameter(network, name, nn.Parameter(spread, parameter.requires_grad))

    regions = network.tensor_regions()
    wrappings: list[Wrapping] = []
    for mixer in regions.mixers:
        wrappings.append((mixer, partial(_on_all_tokens, ranks)))
    for table in embeddings(network):
        wrappings.append((table, partial(_embed, table, ranks)))
    if regions.final_norm is not None:
        wrappings.append((regions.final_norm, partial(_then_gather, ranks)))
    return views, wrappings


def _rows_of_own_head(info: ParameterInfo, ranks: ProcessRanks) -> slice | None:
    """With fewer key heads than ranks, each rank holds all, and uses the one its queries need."""
    heads = info.projection.heads if info.projection else None
    if heads is None or heads >= ranks.size or info.split_axis != 0:
        return None
    head = ranks.rank * heads // ranks.size
    head_dim = info.shape[0] // heads
    return slice(head * head_dim, (head + 1) * head_dim)


def _local(parameter: Any) -> Tensor:
    if parameter.placements[0].is_replicate():
        # Each rank uses it on its own tokens or heads, so the gradient there is a partial sum.
        return parameter.to_local(grad_placements=[Partial()])
    return parameter.to_local()


def _local_rows(rows: slice, parameter: Tensor) -> Tensor:
    return _local(parameter)[rows]


def _local_share(ranks: int, bias: Tensor) -> Tensor:
    """A row split's bias is added on every rank, before their outputs are summed."""
    return _local(bias) / ranks


def _on_all_tokens(ranks: ProcessRanks, forward: Forward, x: Tensor, *rest: Any) -> Tensor:
    return ranks.reduce_scatter(forward(ranks.all_gather(x), *rest))


def _embed(table: Embedding, ranks: ProcessRanks, forward: Forward, tokens: Tensor) -> Tensor:
    """Each rank looks up the tokens in its share of the vocabulary, and zeroes the rest."""
    rows = tokens - table.share.first
    nearest_held = rows.clamp(0, len(table.weight) - 1)
    return ranks.reduce_scatter(forward(nearest_held) * (nearest_held == rows)[:, None])


def _then_gather(ranks: ProcessRanks, forward: Forward, x: Tensor) -> Tensor:
    return ranks.all_gather(forward(x))
