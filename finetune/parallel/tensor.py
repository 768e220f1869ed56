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
    """Makes DTensors of the stage's parameters, and returns how to compute with their parts."""
    network = stage.network
    ranks = ProcessRanks(mesh.get_group())
    views: Views = {}
    for name, parameter in list(network.named_parameters()):
        info = infos[name]
        placement: Placement = Replicate()
        views[name] = _local
        if head_rows := _local_head_rows(info, ranks):
            views[name] = partial(_local_rows, head_rows)
        elif info.split_axis is not None:
            placement = Shard(info.split_axis)
        elif info.role is Role.BIAS and info.projection and info.projection.split is Split.ROW:
            views[name] = partial(_local_share, ranks.size)
        distributed = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
        set_parameter(network, name, nn.Parameter(distributed, parameter.requires_grad))

    regions = network.tensor_regions()
    wrappings: list[Wrapping] = []
    for mixer in regions.mixers:
        wrappings.append((mixer, partial(_on_all_tokens, ranks)))
    for embedding in embeddings(network):
        wrappings.append((embedding, partial(_embed, embedding, ranks)))
    if regions.final_norm is not None:
        wrappings.append((regions.final_norm, partial(_then_gather, ranks)))
    return views, wrappings


def _local_head_rows(info: ParameterInfo, ranks: ProcessRanks) -> slice | None:
    """Returns the rows of the KV head that this rank uses, if there are fewer heads than ranks."""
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
    """Returns a share of a row split's bias, since every rank adds it before the outputs' sum."""
    return _local(bias) / ranks


def _on_all_tokens(ranks: ProcessRanks, forward: Forward, x: Tensor, *rest: Any) -> Tensor:
    return ranks.reduce_scatter(forward(ranks.all_gather(x), *rest))


def _embed(embedding: Embedding, ranks: ProcessRanks, forward: Forward, tokens: Tensor) -> Tensor:
    """Looks up the tokens in this rank's share of the vocabulary, and sums. A collective."""
    rows = tokens - embedding.share.first
    nearest_local = rows.clamp(0, len(embedding.weight) - 1)
    return ranks.reduce_scatter(forward(nearest_local) * (nearest_local == rows)[:, None])


def _then_gather(ranks: ProcessRanks, forward: Forward, x: Tensor) -> Tensor:
    return ranks.all_gather(forward(x))
