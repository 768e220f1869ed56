"""Sharding on torch-xla, with only all-gather and all-reduce.

Frozen matrices are split by rows and gathered for each block. Adapters are whole on every
data-parallel rank, and their gradients are summed.
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.backends.neuron import XlaRuntime
from finetune.parallel import nxd
from finetune.parallel.engine import Engine
from finetune.parallel.tensor import split_axis
from finetune.parallel.views import Views, view_by_block
from model.batch import Batch
from model.native.transformer import Transformer


class XlaEngine(Engine):
    runtime: XlaRuntime

    def connect(self) -> None:
        self.mesh, self.token_ranks = None, 1  # tensor ranks each keep all the tokens here
        self.tensor_groups, self.data_groups = nxd.groups(self.layout, self.runtime)
        self.shard_groups = torch.tensor(self.data_groups).view(-1, self.layout.shard).tolist()
        self.tensor_rank, self.data_rank, self.shard_rank = (
            next(group.index(self.runtime.rank) for group in groups if self.runtime.rank in group)
            for groups in (self.tensor_groups, self.data_groups, self.shard_groups)
        )

    def _tensor_axis(self, name: str) -> int | None:
        return (
            split_axis(name, tuple(self.blueprint.parameters[name].shape))
            if self.layout.tensor > 1
            else None
        )

    def _is_sharded(self, name: str) -> bool:
        parameter = self.blueprint.parameters[name]
        return self.layout.shard > 1 and parameter.ndim == 2 and not parameter.requires_grad

    def _tensor_part(self, name: str, whole: Tensor) -> Tensor:
        axis = self._tensor_axis(name)
        return whole if axis is None else whole.chunk(self.layout.tensor, axis)[self.tensor_rank]

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        part, ranks = self._tensor_part(name, whole), self.layout.shard
        return (
            F.pad(part, (0, 0, 0, -len(part) % ranks)).chunk(ranks)[self.shard_rank]
            if self._is_sharded(name)
            else part
        )

    def _gathered(self, rows: int, shard: Tensor) -> Tensor:
        return self.runtime.gather(shard, self.shard_groups)[:rows]

    def split(self, model: Transformer) -> None:
        views: Views = {}
        for name, parameter in list(model.named_parameters()):
            owner, _, part = name.rpartition(".")
            own = nn.Parameter(
                self._own_part(name, parameter.detach()).clone(), parameter.requires_grad
            )
            setattr(model.get_submodule(owner), part, own)
            if self._is_sharded(name):
                views[name] = partial(self._gathered, len(self._tensor_part(name, parameter)))
        if self.layout.tensor > 1:
            nxd.split(model)
        view_by_block(model, views)

    @torch.no_grad()
    def put(self, name: str, whole: Tensor, into: Tensor | None = None) -> None:
        into = self.parameters[name] if into is None else into
        # Cut and cast on the host, and replace the tensor's data: a copy on the device would be compiled.
        into.data = (
            self._own_part(name, whole)
            .to(into.dtype)
            .contiguous()
            .to(self.runtime.device, copy=True)
        )

    def whole(self, name: str, part: Tensor | None) -> Tensor | None:
        assert part is not None
        own, axis = part.detach().to("cpu", copy=True), self._tensor_axis(name)
        if axis is not None:
            parts = [torch.empty_like(own) for _ in range(self.layout.world)]
            dist.all_gather(parts, own, self.runtime.host_group)
            own = torch.cat([parts[rank] for rank in self.tensor_groups[0]], axis)
        return own if self.runtime.rank == 0 else None

    def norm_weight(self, name: str) -> float:
        return 1 / (self.layout.world if self._tensor_axis(name) is None else self.layout.data)

    @property
    def averaged_ranks(self) -> int:
        return 1

    def train(self, batches: list[Batch], scale: Tensor) -> Tensor:
        losses = super().train(batches, scale)
        if self.layout.data > 1:
            parameters = list(self.trainable.values())
            flat = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
            summed = self.runtime.sum(flat, self.data_groups).split([p.numel() for p in parameters])
            for parameter, grad in zip(parameters, summed, strict=True):
                parameter.grad = grad.view_as(parameter)
        return losses
