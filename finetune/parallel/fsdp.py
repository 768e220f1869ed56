"""Divides a stage's parameters into FSDP's groups, and says when each is gathered and freed."""

from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.stage import Forward, Root, Wrapping
from model.layers.experts import routed_experts


class Group(nn.Module):
    """Holds some modules a second time, so that FSDP gathers them around another's forward.

    Their own hooks would fire inside a block that is compiled or recomputed.
    """

    def __init__(self, members: list[nn.Module], has_adapters: bool, lasts_a_step: bool) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.has_adapters = has_adapters
        self.lasts_a_step = lasts_a_step  # it stays gathered and unreduced, as the root's does

    def forward(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def around(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        """Runs another module's forward with the members gathered."""
        if not self.lasts_a_step:
            return self(forward, *args, **kwargs)
        # FSDP reduces a group once its inputs have gradients, or else last, after the root. Only
        # some ranks have images among a stage's inputs, and all must reduce in the same order.
        return self(partial(forward, *args, **kwargs))


def _fully_trained(module: nn.Module) -> list[nn.Module]:
    """Returns the largest modules within this one whose parameters all train."""
    found = []
    for child in module.children():
        flags = {parameter.requires_grad for parameter in child.parameters()}
        if flags == {True}:
            found.append(child)
        elif True in flags:
            found += _fully_trained(child)
    return found


def _parameters_of(modules: list[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}


def _within(modules: list[nn.Module], owners: list[nn.Module]) -> list[nn.Module]:
    inside = {module for owner in owners for module in owner.modules()}
    return [module for module in modules if module in inside]


def _without(modules: list[nn.Module], others: list[nn.Module]) -> list[nn.Module]:
    excluded = set(others)
    return [module for module in modules if module not in excluded]


def shard(root: Root, sharding: Sharding, settings: Settings) -> list[Wrapping]:
    """Applies FSDP, and returns the groups that must be put around modules' forwards.

    The base weights have a group for each block, and one for the rest. The adapters have one for
    the whole stage, or one for each block if they are resharded. Under the expert axis, the experts
    and their adapters have such groups of their own on a smaller mesh, or none if that is one rank.
    """
    stage = root.stage
    network = stage.network
    mesh, expert_mesh = sharding.fsdp_mesh, sharding.expert_fsdp_mesh
    assert mesh
    blocks = list(network.blocks().values())
    experts: list[nn.Module] = [*routed_experts(network)] if sharding.expert_ranks else []
    # Ranks have unequal numbers of images, so each holds all of a tower. See `sum_gradients`.
    tower = network.tower_modules()
    is_frozen = not all(parameter.requires_grad for parameter in stage.parameters())
    adapters = _fully_trained(stage) if is_frozen else []
    expert_adapters = _within(adapters, experts)
    dense_adapters = _without(adapters, expert_adapters + _within(adapters, tower))

    # A pipeline's schedule gathers once a step.
    reshards = not settings.keep_gathered and settings.layout.pipeline == 1
    # Where the weights themselves train, their fp32 masters travel in the compute dtype.
    policy = MixedPrecisionPolicy(
        param_dtype=None if is_frozen else sharding.blueprint.dtype,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,
    )
    around: dict[nn.Module, list[Group]] = {module: [] for module in [*blocks, stage]}

    def add_group(
        owner: nn.Module, members: list[nn.Module], mesh: DeviceMesh | None, has_adapters: bool
    ) -> None:
        if not members or mesh is None:
            return
        group = Group(members, has_adapters, lasts_a_step=owner is stage)
        fully_shard(
            group,
            mesh=mesh,
            mp_policy=policy,
            reshard_after_forward=not group.lasts_a_step if has_adapters else reshards,
            ignored_params=set() if has_adapters else _parameters_of(_within(adapters, members)),
        )
        around[owner].append(group)
        root.groups.append(group)

    for owner in blocks if settings.reshards_adapters else [stage]:
        add_group(owner, _within(expert_adapters, [owner]), expert_mesh, has_adapters=True)
    for block in blocks:
        add_group(block, _within(experts, [block]), expert_mesh, has_adapters=False)
        if settings.reshards_adapters:
            add_group(block, _within(dense_adapters, [block]), mesh, has_adapters=True)
    if settings.reshards_adapters:
        dense_adapters = _without(dense_adapters, _within(dense_adapters, blocks))
    root.adapters.extend(dense_adapters)

    if is_frozen and settings.layout.shard == 1:  # then the frozen weights need no group
        apart = set(stage.parameters()) - _parameters_of(dense_adapters)
    else:
        ignored = _parameters_of(adapters + experts + tower)
        options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "ignored_params": ignored}
        for block in blocks:
            fully_shard(block, reshard_after_forward=reshards, **options)
        fully_shard(stage, reshard_after_forward=False, **options)
        apart = set()
        if experts or settings.reshards_adapters:
            _prefetch([[block, *around[block]] for block in blocks])
    fully_shard(root, mesh=mesh, reshard_after_forward=False, ignored_params=apart)
    for module in _sharded(root):
        # Not every backend's collectives can average. FSDP then divides the sum itself.
        module.set_force_sum_reduction_for_comms(True)
    return [(owner, group.around) for owner, groups in around.items() for group in groups]


def _prefetch(by_block: list[list[Any]]) -> None:
    """Has each block start the next one's gathers, in both passes.

    By itself FSDP looks only one group ahead, and counts on a host that never waits for the device.
    """
    for earlier, later in pairwise(by_block):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)


def _sharded(root: Root) -> list[FSDPModule]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def _adapter_groups(root: Root) -> list[Group]:
    return [group for group in root.groups if isinstance(group, Group) and group.has_adapters]


def _trains_everything(root: Root) -> bool:
    return all(parameter.requires_grad for parameter in root.parameters())


def before_backward(root: Root, is_last: bool, keep_gathered: bool) -> None:
    """Tells FSDP to keep the adapters gathered and unreduced until a step's last backward pass."""
    if not isinstance(root, FSDPModule):
        return
    # Frozen weights may stay gathered for good. Trained ones are about to change.
    weights_will_change = is_last and _trains_everything(root)
    root.set_reshard_after_backward(weights_will_change or not keep_gathered)
    for group in [root, *_adapter_groups(root)]:
        is_done = is_last or (group is not root and not group.lasts_a_step)
        cast(FSDPModule, group).set_reshard_after_backward(is_done, recurse=False)
        cast(FSDPModule, group).set_requires_gradient_sync(is_done, recurse=False)


def gather(root: Root) -> None:
    """Gathers every group's weights, until `release`. A collective."""
    for module in _sharded(root):
        module.unshard()


def release(root: Root) -> None:
    """Reshards the groups that a forward pass with no backward pass left gathered."""
    for module in _sharded(root):
        module.reshard()


def release_trained(root: Root) -> None:
    """Reshards the trained weights, whose gathered copies an update would leave stale."""
    if _trains_everything(root):
        release(root)
    elif isinstance(root, FSDPModule):
        for group in [root, *_adapter_groups(root)]:
            cast(FSDPModule, group).reshard()
