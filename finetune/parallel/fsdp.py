"""FSDP2, with a group for each block, one for the rest of a stage, and one for all its adapters."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from finetune.parallel.stage import Root


def shard(root: Root, mesh: DeviceMesh, dtype: torch.dtype, keep_gathered: bool) -> None:
    stage = root.stage
    frozen = {parameter for parameter in stage.parameters() if not parameter.requires_grad}
    only_replicates = mesh.size(mesh.ndim - 1) == 1
    if frozen and only_replicates:  # then the frozen weights need no group
        fully_shard(root, mesh=mesh, reshard_after_forward=False, ignored_params=frozen)
    else:
        # Where the weights themselves train, their fp32 masters travel in the arithmetic's dtype.
        policy = MixedPrecisionPolicy(
            param_dtype=None if frozen else dtype,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        adapters = set(root.adapters.parameters())
        options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "ignored_params": adapters}
        for block in stage.network.blocks().values():
            fully_shard(block, reshard_after_forward=not keep_gathered, **options)
        fully_shard(stage, reshard_after_forward=False, **options)
        fully_shard(root, mesh=mesh, reshard_after_forward=False)
    for module in root.modules():
        if isinstance(module, FSDPModule):
            # Not every backend's collectives can average. FSDP then divides the sum itself.
            module.set_force_sum_reduction_for_comms(True)


def before_backward(root: Root, is_last: bool, keep_gathered: bool) -> None:
    """Adapters stay gathered and unreduced until a step's last pass."""
    if not isinstance(root, FSDPModule):
        return
    # Frozen weights may stay gathered for good. Trained ones are about to change.
    weights_will_change = is_last and len(root.adapters) == 0
    root.set_reshard_after_backward(weights_will_change or not keep_gathered)
    root.set_reshard_after_backward(is_last, recurse=False)
    root.set_requires_gradient_sync(is_last, recurse=False)


def release(root: Root) -> None:
    """A forward pass with no backward leaves groups gathered."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
