"""FSDP2 under the or-policy: a module is a shard group if it is a block, or if all its parameters train."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from model.native.transformer import Transformer


def _trainable_modules(module: nn.Module) -> list[nn.Module]:
    flags = {parameter.requires_grad for parameter in module.parameters()}
    if flags == {True}:
        return [module]
    return (
        [match for child in module.children() for match in _trainable_modules(child)]
        if True in flags
        else []
    )


class Root(nn.Module):
    """Holds the trainable modules a second time, which makes them one group, gathered once before the model runs.

    So a step reduces gradients once, and no FSDP hook fires inside a compiled block.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model
        self.trainable = nn.ModuleList(
            match for match in _trainable_modules(model) if match is not model
        )

    def forward(self, *args: Any) -> Tensor:
        return self.model(*args)


def shard(root: Root, mesh: DeviceMesh, keep_gathered: bool) -> None:
    model, joined = root.model, set(root.trainable.parameters())
    frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
    # Where the weights themselves train, their fp32 masters travel in the arithmetic's width.
    policy = MixedPrecisionPolicy(
        None if frozen else model.dtype, torch.float32, cast_forward_inputs=False
    )
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "ignored_params": joined}
    if frozen and mesh.size(mesh.ndim - 1) == 1:  # only replicated: frozen weights need no group
        fully_shard(root, mesh=mesh, reshard_after_forward=False, ignored_params=frozen)
    else:
        for block in model.layers.values():
            fully_shard(block, reshard_after_forward=not keep_gathered, **options)
        fully_shard(model, reshard_after_forward=False, **options)
        fully_shard(root, mesh=mesh, reshard_after_forward=False)
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(
                True
            )  # not every backend's collectives can average


def before_microbatch(root: Root, is_last: bool, keep_gathered: bool) -> None:
    """Adapters stay gathered and unreduced until a step's last microbatch. Frozen weights may stay for good."""
    if not isinstance(root, FSDPModule):
        return
    has_adapters = len(root.trainable) > 0
    root.set_reshard_after_backward(not keep_gathered or (is_last and not has_adapters))
    root.set_reshard_after_backward(is_last, recurse=False)
    root.set_requires_gradient_sync(is_last, recurse=False)


def release(root: Root) -> None:
    """A forward pass with no backward leaves groups gathered."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
