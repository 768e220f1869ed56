"""Sharding on torch-xla, with only all-gather and all-reduce.

Frozen matrices are split by rows and gathered for each block. Adapters are replicated on every
data-parallel rank, and their gradients are summed. Tensor ranks each keep all the tokens, and the
full embedding and head.
"""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.backends.xla import XlaRuntime
from finetune.parallel.layout import Layout
from finetune.parallel.sharding import Sharding
from finetune.parallel.stage import Forward, Stage, Views, Wrapping, set_parameter
from model.backbone import Network
from model.blueprint import Blueprint
from model.layers.linear import Linear, Split, projections
from model.parameters import ParameterInfo, Role


def split(network: Network, dtype: torch.dtype) -> list[Wrapping]:
    """Routes projections through neuronx_distributed's layers, which borrow our split weights."""
    layers = import_module("neuronx_distributed.parallel_layers.layers")
    mappings = import_module("neuronx_distributed.parallel_layers.mappings")
    options = {"bias": False, "dtype": dtype, "device": torch.device("meta")}
    wrappings: list[Wrapping] = []
    for linear in projections(network).values():
        assert linear.projection
        sizes = linear.in_features, linear.out_features
        if linear.projection.split is Split.ROW:
            layer = layers.RowParallelLinear(*sizes, input_is_parallel=True, **options)
            across_ranks = mappings.reduce_from_tensor_model_parallel_region
        elif linear.projection.split is Split.COLUMN:
            # With another reduce_dtype, the library sums a converted copy of the input's
            # gradient, and drops it.
            layer = layers.ColumnParallelLinear(
                *sizes, gather_output=False, reduce_dtype=dtype, **options
            )
            across_ranks = mappings.copy_to_tensor_model_parallel_region
        else:
            continue
        wrappings.append((linear, partial(_through_library, linear, layer, across_ranks)))
    return wrappings


def _through_library(
    linear: Linear, layer: Any, across_ranks: Callable[[Tensor], Tensor], _: Forward, x: Tensor
) -> Tensor:
    layer.__dict__["weight"] = linear.weight.to(x.dtype)
    out = layer(x)
    del layer.__dict__["weight"]
    if (lora := linear.lora) and lora.enabled:
        # Unlike `Update.linear`, this crosses ranks between A and B, which moves few numbers and
        # leaves both with full gradients.
        dropped = F.dropout(x, lora.args.dropout, lora.training)
        low = across_ranks(F.linear(dropped, lora.A.to(x.dtype)))
        out = out + F.linear(low * lora.args.scaling, lora.B.to(x.dtype))
    return out if linear.bias is None else out + linear.bias.to(out.dtype)


class XlaSharding(Sharding):
    def __init__(self, blueprint: Blueprint, runtime: XlaRuntime, layout: Layout) -> None:
        self.blueprint = blueprint
        self.runtime = runtime
        self.layout = layout
        self.tensor_groups = [[rank] for rank in range(layout.world)]
        self.data_groups = [list(range(layout.world))]
        if layout.tensor > 1:
            self.tensor_groups, self.data_groups = runtime.tensor_parallel_groups(layout.tensor)
        self.shard_groups = torch.tensor(self.data_groups).view(-1, layout.shard).tolist()
        self.tensor_rank = runtime.own_group(self.tensor_groups).index(runtime.rank)
        self.data_rank = runtime.own_group(self.data_groups).index(runtime.rank)
        self.shard_rank = runtime.own_group(self.shard_groups).index(runtime.rank)
        self.dropout_rank = self.data_rank

    def _tensor_axis(self, name: str) -> int | None:
        info = self.blueprint.parameters[name]
        if self.layout.tensor == 1 or info.projection is None:
            return None
        return info.split_axis

    def _is_sharded(self, name: str) -> bool:
        info = self.blueprint.parameters[name]
        is_frozen_matrix = len(info.shape) == 2 and not info.trains and info.role is not Role.BUFFER
        return self.layout.shard > 1 and is_frozen_matrix

    def _tensor_part(self, name: str, full: Tensor) -> Tensor:
        axis = self._tensor_axis(name)
        if axis is None:
            return full
        return full.chunk(self.layout.tensor, axis)[self.tensor_rank]

    def _local_part(self, name: str, full: Tensor) -> Tensor:
        part = self._tensor_part(name, full)
        if not self._is_sharded(name):
            return part
        ranks = self.layout.shard
        missing_rows = -len(part) % ranks
        return F.pad(part, (0, 0, 0, missing_rows)).chunk(ranks)[self.shard_rank]

    def _gathered(self, rows: int, shard: Tensor) -> Tensor:
        return self.runtime.gather(shard, self.shard_groups)[:rows]

    def split(self, stage: Stage, infos: dict[str, ParameterInfo]) -> tuple[Views, list[Wrapping]]:
        network = stage.network
        views: Views = {}
        for name, parameter in list(network.named_parameters()):
            local = self._local_part(name, parameter.detach()).clone()
            set_parameter(network, name, nn.Parameter(local, parameter.requires_grad))
            if self._is_sharded(name):
                views[name] = partial(self._gathered, len(self._tensor_part(name, parameter)))
        if self.layout.tensor == 1:
            return views, []
        return views, split(network, self.blueprint.dtype)

    def copy_local_part(self, name: str, full: Tensor, into: Tensor) -> None:
        # Slice and cast on the host, and replace the data: a copy on the device would be compiled.
        local = self._local_part(name, full).to(into.dtype).contiguous()
        into.data = local.to(self.runtime.device.torch_device, copy=True)

    def gather(self, name: str, part: Tensor) -> Tensor:
        local = part.detach().to("cpu", copy=True)
        axis = self._tensor_axis(name)
        if axis is None:
            return local
        parts = [torch.empty_like(local) for _ in range(self.layout.world)]
        dist.all_gather(parts, local, self.runtime.host_group)
        return torch.cat([parts[rank] for rank in self.tensor_groups[0]], axis)

    def copies(self, name: str, parameter: Tensor) -> int:
        if self._tensor_axis(name) is None:
            return self.layout.world
        return self.layout.data

    def sum_gradients(self, trained: Mapping[str, Tensor]) -> None:
        if self.layout.data == 1:
            return
        parameters = list(trained.values())
        flat = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
        summed = self.runtime.sum_over_ranks(flat, self.data_groups)
        grads = summed.split([parameter.numel() for parameter in parameters])
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad.view_as(parameter)
