"""This rank's part of the model, behind the few calls that the loop, loading and saving make."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from finetune.backends.runtime import Runtime
from finetune.parallel import context, fsdp, kernels, tensor
from finetune.parallel.layout import Layout
from model.batch import Batch
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention, Mask, TiledAttention
from model.native.feed_forward import MixtureOfExperts
from model.native.transformer import Transformer


@dataclass(frozen=True)
class Settings:
    pack_size: int
    microbatches: int = 1
    recomputed_blocks: int = 0
    keep_gathered: bool = False
    static_shapes: bool = False
    compile: bool | str = False
    check_compiled: bool = False


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Engine:
    def __init__(
        self, blueprint: Blueprint, runtime: Runtime, layout: Layout, settings: Settings
    ) -> None:
        self.blueprint, self.runtime, self.layout, self.settings = (
            blueprint,
            runtime,
            layout,
            settings,
        )
        self.static_shapes = settings.static_shapes or runtime.static_shapes
        self.fixed_batches = self.static_shapes or layout.pipeline > 1
        self.token_ranks = layout.tensor * layout.context
        self.stage_rank, within_stage = divmod(runtime.rank, layout.world // layout.pipeline)
        self.data_rank, self.tensor_rank = (
            within_stage // self.token_ranks,
            within_stage % layout.tensor,
        )
        self.mask = (
            DenseAttention
            if self.static_shapes
            else kernels.choose_mask(runtime, blueprint.args, blueprint.dtype)
        )
        pays = runtime.compiles and self.mask is not TiledAttention and self.token_ranks == 1
        self.compiled = pays if settings.compile == "auto" else bool(settings.compile)
        if self.compiled and settings.check_compiled:
            self.compiled = kernels.compiles_correctly(
                blueprint, runtime, self.mask, self.padded_length(1)
            )
        self.context_group: dist.ProcessGroup | None = None
        self.connect()
        layers = layout.stage_layers(blueprint.args.n_layers)[self.stage_rank :: layout.pipeline]
        self.roots = [self._assemble(blueprint.build(own)) for own in layers]
        self.parameters = {
            name: p for root in self.roots for name, p in root.model.named_parameters()
        }
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}

    def connect(self) -> None:
        layout = self.layout
        self.mesh: DeviceMesh | None = None
        if layout.world > 1:
            sizes = {
                "pipeline": layout.pipeline,
                "replicate": layout.replicate,
                "shard": layout.shard,
                "tensor": layout.tensor,
            }
            sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
            self.mesh = init_device_mesh(
                self.runtime.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
            )
        if layout.context > 1:
            ranks = (
                torch.arange(layout.world).view(-1, layout.context, layout.tensor).mT.flatten(0, 1)
            )
            self.context_group = dist.new_subgroups_by_enumeration(ranks.tolist())[0]

    def _assemble(self, model: Transformer) -> fsdp.Root:
        model.last_block_on_targets = not (
            self.fixed_batches or self.compiled or self.layout.tensor > 1
        )
        for module in model.modules():
            if isinstance(module, MixtureOfExperts):
                module.static_shapes = self.static_shapes
        if self.compiled:
            kernels.compile_blocks(model)
        self.split(model)
        for index, block in model.layers.items():
            if int(index) < self.settings.recomputed_blocks:
                block.forward = self.runtime.recomputed(block.forward)
        root = fsdp.Root(model)
        if self.mesh:
            axes = ("replicate", "shard") if self.layout.replicate > 1 else ("shard",)
            # A pipeline's schedule gathers once a step.
            fsdp.shard(
                root, self.mesh[axes], self.settings.keep_gathered or self.layout.pipeline > 1
            )
        self.allocate(root)
        return root

    def split(self, model: Transformer) -> None:
        if self.mesh and self.layout.tensor > 1:
            tensor.split(model, self.mesh["tensor"])

    def allocate(self, root: nn.Module) -> None:
        root.to_empty(device=self.runtime.device)

    @torch.no_grad()
    def put(self, name: str, whole: Tensor, into: Tensor | None = None) -> None:
        """Copies this rank's part of `whole` to the parameter, or to a tensor laid out like it."""
        into = self.parameters.get(name) if into is None else into
        if isinstance(into, DTensor):
            whole = distribute_tensor(whole, into.device_mesh, into.placements, src_data_rank=None)
        if into is not None:
            local(into).copy_(local(whole))

    @torch.no_grad()
    def whole(self, name: str, part: Tensor | None) -> Tensor | None:
        """A host copy on rank 0 of a tensor laid out like parameter `name`. Every rank must call this."""
        part = part.full_tensor() if isinstance(part, DTensor) else part
        return part.to("cpu", copy=True) if part is not None and self.runtime.rank == 0 else None

    def norm_weight(self, name: str) -> float:
        """The share of this parameter's local squares that belongs in a sum over all ranks."""
        parameter = self.trainable[name]
        if not isinstance(parameter, DTensor):
            return 1.0
        return 1 / math.prod(
            parameter.device_mesh.size(i)
            for i, p in enumerate(parameter.placements)
            if p.is_replicate()
        )

    @cached_property
    def reports_loss(self) -> bool:
        return self.tensor_rank == 0 and self.roots[-1].model.is_last

    def padded_length(self, length: int) -> int:
        multiple = math.lcm(self.token_ranks, self.mask.multiple)
        if self.fixed_batches:
            return _round_up(self.settings.pack_size, multiple)
        if self.compiled or self.mask.multiple > 1:
            multiple = _round_up(-(-self.settings.pack_size // kernels.LENGTH_BUCKETS), multiple)
        return _round_up(length, multiple)

    def inputs(self, batch: Batch, cache: Mask | None = None) -> tuple[Batch, Mask]:
        """A host batch as this rank's model takes it."""
        mask = cache
        if mask is None:
            batch = batch.padded(self.padded_length(len(batch)))
            batch = batch.with_a_target_per_token() if self.fixed_batches else batch
            mask = self.mask(batch, self.runtime.device)
        if self.context_group:
            batch = context.own_stretch(
                batch, self.context_group, keep_all_targets=cache is not None
            )
            mask = context.AcrossRanks(mask, self.context_group)
        return batch.to(self.runtime.device), mask

    def train(self, batches: list[Batch], scale: Tensor) -> Tensor:
        """Leaves the gradients of scale x the loss summed over all ranks. Returns each microbatch's own loss."""
        (root,), losses = self.roots, []
        root.train()
        for number, batch in enumerate(batches, 1):
            fsdp.before_microbatch(root, number == len(batches), self.settings.keep_gathered)
            loss = root(*self.inputs(batch))
            (loss * scale * self.averaged_ranks).backward()
            losses.append(loss.detach())
        return torch.stack(losses) * self.reports_loss

    @property
    def averaged_ranks(self) -> int:
        """FSDP divides gradients by this."""
        return self.layout.data * self.layout.context

    def forward(self, batch: Batch, mask: Mask, logits: bool) -> Tensor | None:
        """None on a rank that doesn't hold the head."""
        return self.roots[0].eval()(batch, mask, None, logits)

    @torch.no_grad()
    def loss(self, batch: Batch) -> Tensor:
        """This rank's share of the summed loss."""
        loss = self.forward(*self.inputs(batch), logits=False)
        return (
            loss
            if loss is not None and self.reports_loss
            else torch.zeros((), device=self.runtime.device)
        )

    @torch.no_grad()
    def likeliest(self, batch: Batch, cache: Any) -> list[int]:
        """The likeliest token after each target position, on every rank."""
        own, mask = self.inputs(batch, cache)
        # Compiled blocks would compile again for every length of the cache.
        with torch.compiler.set_stance("force_eager") if self.compiled else torch.no_grad():
            logits = self.forward(own, mask, logits=True)
        speaks = self.reports_loss and self.data_rank == 0
        tokens = own.target_weight * (0 if logits is None else logits.max(-1).indices * speaks)
        tokens = self.runtime.sum(tokens)
        self.runtime.end_graph()
        return [int(token) for token in tokens.tolist()]

    def release(self) -> None:
        for root in self.roots if not self.settings.keep_gathered else ():
            fsdp.release(root)
