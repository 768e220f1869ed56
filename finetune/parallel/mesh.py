"""Sharding on a device mesh, with DTensor and FSDP."""

import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from finetune.backends.runtime import Runtime
from finetune.parallel import tensor
from finetune.parallel.layout import AXES, Layout
from finetune.parallel.sharding import ProcessRanks, Sharding
from finetune.parallel.stage import Root, Stage, Views, Wrapping
from model.blueprint import Blueprint
from model.parameters import ParameterInfo


def shard(root: Root, mesh: DeviceMesh, dtype: torch.dtype, keep_gathered: bool) -> None:
    """Applies FSDP, with a group for each block, one for the rest, and one for the adapters."""
    stage = root.stage
    frozen = {parameter for parameter in stage.parameters() if not parameter.requires_grad}
    # Ranks have unequal numbers of images, so each holds all of a tower. See `sum_gradients`.
    tower = {own for module in stage.network.tower_modules() for own in module.parameters()}
    only_replicates = mesh.size(mesh.ndim - 1) == 1
    if frozen and only_replicates:  # then the frozen weights need no group
        fully_shard(root, mesh=mesh, reshard_after_forward=False, ignored_params=frozen | tower)
    else:
        # Where the weights themselves train, their fp32 masters travel in the compute dtype.
        policy = MixedPrecisionPolicy(
            param_dtype=None if frozen else dtype,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        apart = set(root.adapters.parameters()) | tower
        options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "ignored_params": apart}
        for block in stage.network.blocks().values():
            fully_shard(block, reshard_after_forward=not keep_gathered, **options)
        fully_shard(stage, reshard_after_forward=False, **options)
        fully_shard(root, mesh=mesh, reshard_after_forward=False, ignored_params=tower)
    for module in root.modules():
        if isinstance(module, FSDPModule):
            # Not every backend's collectives can average. FSDP then divides the sum itself.
            module.set_force_sum_reduction_for_comms(True)


def before_backward(root: Root, is_last: bool, keep_gathered: bool) -> None:
    """Tells FSDP to keep the adapters gathered and unreduced until a step's last backward pass."""
    if not isinstance(root, FSDPModule):
        return
    # Frozen weights may stay gathered for good. Trained ones are about to change.
    weights_will_change = is_last and len(root.adapters) == 0
    root.set_reshard_after_backward(weights_will_change or not keep_gathered)
    root.set_reshard_after_backward(is_last, recurse=False)
    root.set_requires_gradient_sync(is_last, recurse=False)


def gather(root: Root) -> None:
    """Gathers every group's weights, until `release`. A collective."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.unshard()


def release(root: Root) -> None:
    """Reshards the groups that a forward pass with no backward pass left gathered."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def release_trained(root: Root) -> None:
    """Reshards the trained weights, whose gathered copies an update would leave stale."""
    if all(parameter.requires_grad for parameter in root.parameters()):
        release(root)
    elif isinstance(root, FSDPModule):
        root.reshard()


def local(values: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or a plain tensor as it is."""
    return values._local_tensor if isinstance(values, DTensor) else values


def _device_mesh(runtime: Runtime, layout: Layout) -> DeviceMesh:
    outermost_first = sorted(AXES, key=lambda axis: -AXES[axis].nesting)
    # FSDP shards over the context ranks and the data ranks around them, as one dimension.
    dimensions = ["shard" if axis == "context" else axis for axis in outermost_first]
    sizes = {axis: getattr(layout, axis) for axis in dimensions}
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
        self.shard_rank = 0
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

    def split(self, stage: Stage, infos: dict[str, ParameterInfo]) -> tuple[Views, list[Wrapping]]:
        if self.layout.tensor == 1:
            return {}, []
        return tensor.split(stage, self.mesh["tensor"], infos)

    def copy_local_part(self, name: str, full: Tensor, into: Tensor) -> None:
        if isinstance(into, DTensor):
            full = distribute_tensor(full, into.device_mesh, into.placements, src_data_rank=None)
        local(into).copy_(local(full))

    def copy_local_rows(self, info: ParameterInfo, rows: slice, full: Tensor, into: Tensor) -> None:
        """Copies this rank's rows of a fused part, which is split by tensor rank, then by FSDP."""
        first = rows.start
        height = info.shape[0]
        if info.split_axis is not None:
            full = full.chunk(self.layout.tensor, info.split_axis)[self.tensor_rank]
        if info.split_axis == 0:
            first //= self.layout.tensor
            height //= self.layout.tensor
        local_rows = local(into)
        offset = self.shard_rank * math.ceil(height / self.layout.shard)
        start = max(first, offset)
        stop = min(first + len(full), offset + len(local_rows))
        if start < stop:
            local_rows[start - offset : stop - offset].copy_(full[start - first : stop - first])

    def gather(self, name: str, part: Tensor) -> Tensor:
        return part.full_tensor() if isinstance(part, DTensor) else part

    def copies(self, name: str, parameter: Tensor) -> int:
        if not isinstance(parameter, DTensor):
            return self.layout.world
        count = 1
        for axis, placement in enumerate(parameter.placements):
            if placement.is_replicate():
                count *= parameter.device_mesh.size(axis)
        return count

    def sum_gradients(self, parameters: list[Tensor]) -> None:
        """Sums the gradients that FSDP leaves alone, which are those of a tower's adapters."""
        unsharded = [own.grad for own in parameters if not isinstance(own, DTensor)]
        gradients = [gradient for gradient in unsharded if gradient is not None]
        if self.layout.world == 1 or not gradients:
            return
        total = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(total)
        total /= self.averaged_ranks
        parts = total.split([gradient.numel() for gradient in gradients])
        shaped = [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]
        torch._foreach_copy_(gradients, shaped)
