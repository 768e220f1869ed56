"""The device meshes, and the part of each parameter that a rank holds on them."""

import logging
import math
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import DTensor, distribute_tensor

from finetune.backends.runtime import Runtime
from finetune.parallel import tensor
from finetune.parallel.layout import AXES, Layout
from finetune.parallel.sharding import ProcessRanks, Sharding
from finetune.parallel.stage import Stage, Views, Wrapping
from model.blueprint import Blueprint
from model.layers.experts import routed_experts
from model.parameters import ParameterInfo

# It warns that gathering along two dimensions takes two collectives, which only saving does.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def local(values: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or a plain tensor as it is."""
    return values._local_tensor if isinstance(values, DTensor) else values


def gathered_bytes(blueprint: Blueprint, layout: Layout) -> int:
    """Returns the bytes that a rank holds beside its shards while all weights stay gathered."""
    infos = blueprint.parameters.values()
    dense = sum(info.nbytes for info in infos if not info.of_experts)
    if layout.expert_shard == 1:  # a rank's experts are its shard
        return dense
    return dense + sum(info.nbytes for info in infos if info.of_experts) // layout.expert


def _device_mesh(runtime: Runtime, layout: Layout) -> DeviceMesh:
    """Returns the mesh of all but the experts. Its context ranks are among those that shard."""
    sizes = {}
    for axis in sorted(AXES, key=lambda axis: -AXES[axis].nesting):
        if axis in ("context", "expert"):
            sizes["shard"] = layout.shard
        else:
            sizes[axis] = layout.sizes[axis]
    return _mesh_of(runtime, sizes)


def _mesh_of(runtime: Runtime, sizes: dict[str, int]) -> DeviceMesh:
    """Returns a mesh with these dimensions, outermost first. It always has "shard"."""
    used = {axis: size for axis, size in sizes.items() if size > 1 or axis == "shard"}
    kind = runtime.device.torch_device.type
    mesh = init_device_mesh(kind, tuple(used.values()), mesh_dim_names=tuple(used))
    # A mesh's groups don't inherit the world's timeout. PyTorch can set it only for these two.
    if runtime.collectives in ("nccl", "gloo"):
        for group in mesh.get_all_groups():
            _set_pg_timeout(runtime.timeout, group)
    return mesh


def _context_group(layout: Layout, timeout: timedelta) -> dist.ProcessGroup:
    """Returns this rank's context group. The mesh has none, as FSDP shards over those ranks too."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in range(layout.world):
        elsewhere = layout.coordinates(rank) | {"context": 0}
        groups.setdefault(tuple(elsewhere.values()), []).append(rank)
    local_group, _ = dist.new_subgroups_by_enumeration(list(groups.values()), timeout)
    return local_group


class MeshSharding(Sharding):
    def __init__(self, blueprint: Blueprint, runtime: Runtime, layout: Layout) -> None:
        self.blueprint = blueprint
        self.layout = layout
        self.runtime = runtime
        self.shard_rank = 0
        self.infos: dict[str, ParameterInfo] = {}  # by held name
        if layout.world == 1:
            return
        place = layout.coordinates(runtime.rank)
        self.tensor_rank, self.context_rank = place["tensor"], place["context"]
        self.pipeline_rank, self.data_rank = place["pipeline"], place["data"]
        # Tensor ranks each have a copy of a column split's input, so they draw the same masks.
        self.dropout_rank = runtime.rank // layout.tensor
        self.token_ranks = layout.token_ranks
        self.averaged_ranks = layout.data * layout.context

        self.mesh = _device_mesh(runtime, layout)
        fsdp_axes = ("replicate", "shard") if layout.replicate > 1 else ("shard",)
        self.fsdp_mesh = self.mesh[fsdp_axes]
        self.shard_rank = self.mesh.get_local_rank("shard")
        if layout.tensor > 1:
            self.tensor_ranks = ProcessRanks(self.mesh.get_group("tensor"))
        if layout.context > 1:
            self.context_ranks = ProcessRanks(_context_group(layout, runtime.timeout))
        if layout.expert > 1:
            # The same ranks once more. Tokens travel most, so they go between neighbours.
            sizes = {"shard": layout.expert_shard, "expert": layout.expert}
            self.expert_mesh = _mesh_of(runtime, {"replicate": layout.replicate} | sizes)
            self.expert_ranks = ProcessRanks(self.expert_mesh.get_group("expert"))
            if layout.expert_shard > 1:
                self.expert_fsdp_mesh = self.expert_mesh[fsdp_axes]

    def _is_split_by_expert(self, info: ParameterInfo) -> bool:
        return info.of_experts and self.layout.expert > 1

    def split(self, stage: Stage, infos: dict[str, ParameterInfo]) -> tuple[Views, list[Wrapping]]:
        self.infos = infos
        if self.expert_ranks:
            for experts in routed_experts(stage):
                experts.split_over(self.expert_ranks)
        if self.layout.tensor == 1:
            return {}, []
        return tensor.split(stage, self.mesh["tensor"], infos)

    def copy_local_part(self, name: str, full: Tensor, into: Tensor) -> None:
        if self._is_split_by_expert(self.infos[name]):
            self.copy_local_rows(self.infos[name], slice(0, len(full)), full, into)
            return
        if isinstance(into, DTensor):
            full = distribute_tensor(full, into.device_mesh, into.placements, src_data_rank=None)
        local(into).copy_(local(full))

    def copy_local_rows(self, info: ParameterInfo, rows: slice, full: Tensor, into: Tensor) -> None:
        first = rows.start
        if info.split_axis is not None:
            full = full.chunk(self.layout.tensor, info.split_axis)[self.tensor_rank]
        if info.split_axis == 0:
            first //= self.layout.tensor
        held = self._held_rows(info, self.shard_rank, isinstance(into, DTensor))
        start = max(first, held.start)
        stop = min(first + len(full), held.stop)
        if start < stop:
            target = local(into)[start - held.start : stop - held.start]
            target.copy_(full[start - first : stop - first])

    def _held_rows(self, info: ParameterInfo, shard_rank: int, is_sharded: bool) -> range:
        """Returns a rank's rows, counted within its tensor rank's part.

        Tensor or expert ranks split a parameter first, and then FSDP does if `is_sharded`.
        """
        rows = range(info.shape[0] // (self.layout.tensor if info.split_axis == 0 else 1))
        shard_ranks = self.layout.shard
        if self._is_split_by_expert(info):
            shard_rank, expert_rank = divmod(shard_rank, self.layout.expert)
            shard_ranks = self.layout.expert_shard
            height = len(rows) // self.layout.expert
            rows = rows[expert_rank * height :][:height]
        if not is_sharded:
            return rows
        height = math.ceil(len(rows) / shard_ranks)  # the last ranks may have fewer, or none
        return rows[shard_rank * height :][:height]

    def kept_rows(self, info: ParameterInfo, parameter: Tensor) -> range:
        held = self._held_rows(info, self.shard_rank, isinstance(parameter, DTensor))
        ranks = self.layout.tensor if info.split_axis == 0 else 1
        return range(held.start * ranks, held.stop * ranks)

    def gather(self, name: str, part: Tensor) -> Tensor | None:
        layout = self.layout
        if layout.shard > 1 and layout.tensor == layout.pipeline == 1:
            info = self.infos[name]
            if info.of_experts or (info.projection and info.projection.experts > 1):
                return self._gather_on_host(info, part)
        full = part.full_tensor() if isinstance(part, DTensor) else part
        is_first = self.runtime.rank % (layout.world // layout.pipeline) == 0
        return full.to("cpu", copy=True) if is_first else None

    def _gather_on_host(self, info: ParameterInfo, part: Tensor) -> Tensor | None:
        """Sends the shards to rank 0's host memory, so that no device holds a block's experts."""
        rank, group = self.runtime.rank, self.runtime.host_group
        shard = local(part).detach()
        if rank > 0:
            if rank < self.layout.shard and len(shard):
                dist.send(shard.cpu().contiguous(), 0, group)
            return None
        full = torch.empty(info.shape, dtype=shard.dtype)
        full[: len(shard)] = shard
        for sender in range(1, self.layout.shard):
            if rows := self._held_rows(info, sender, isinstance(part, DTensor)):
                dist.recv(full[rows.start : rows.stop], sender, group)
        return full

    def copies(self, name: str, parameter: Tensor) -> int:
        if self._is_split_by_expert(self.infos[name]):
            return self.layout.replicate
        if not isinstance(parameter, DTensor):
            return self.layout.world
        count = 1
        for axis, placement in enumerate(parameter.placements):
            if placement.is_replicate():
                count *= parameter.device_mesh.size(axis)
        return count

    def sum_gradients(self, trained: Mapping[str, Tensor]) -> None:
        """Completes the gradients that FSDP has not averaged over all ranks."""
        of_experts = []
        of_tower = []
        for name, parameter in trained.items():
            assert parameter.grad is not None
            if self._is_split_by_expert(self.infos[name]):
                of_experts.append(local(parameter.grad))
            elif self.layout.world > 1 and not isinstance(parameter, DTensor):
                of_tower.append(parameter.grad)
        if of_experts:
            self._sum_expert_gradients(of_experts)
        if of_tower:
            self._sum_tower_gradients(of_tower)

    def _sum_expert_gradients(self, gradients: list[Tensor]) -> None:
        """An expert has had the tokens of all its expert ranks, which FSDP's average leaves out."""
        if self.expert_fsdp_mesh:
            torch._foreach_div_(gradients, self.layout.expert)
            return
        if self.layout.replicate > 1:
            for gradient in gradients:  # in place, since they may be most of the memory
                dist.all_reduce(gradient, group=self.expert_mesh.get_group("replicate"))
        torch._foreach_div_(gradients, self.averaged_ranks)

    def _sum_tower_gradients(self, gradients: list[Tensor]) -> None:
        total = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(total)
        total /= self.averaged_ranks
        parts = total.split([gradient.numel() for gradient in gradients])
        shaped = [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]
        torch._foreach_copy_(gradients, shaped)
