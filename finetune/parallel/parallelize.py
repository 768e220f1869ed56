"""The one place where a network is changed from outside."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from types import MethodType
from typing import Any

import torch
from torch import nn

from finetune.backends.runtime import Runtime
from finetune.parallel import fsdp
from finetune.parallel.compiling import compiled, configure_compiler
from finetune.parallel.offloading import Offloader
from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.stage import Root, Stage
from finetune.parallel.views import Views, Wrapping, viewing
from model.backbone import Network
from model.parameters import ParameterInfo


def parallelize(
    stage: Stage,
    infos: dict[str, ParameterInfo],
    settings: Settings,
    runtime: Runtime,
    sharding: Sharding | None,
    blocks_are_apart: bool,
) -> Root:
    """Each of the six steps wraps what those before it made. `infos` is by held name."""
    blocks = stage.network.blocks()
    recomputed = [block for layer, block in blocks.items() if layer < settings.recomputed_blocks]

    # 1. Tensor parallelism. It splits the parameters, which FSDP then shards further.
    views: Views = {}
    if sharding:
        views, wrappings = sharding.split(stage, infos)
        _wrap(wrappings)

    # 2. Compilation. Blocks share their compiled code.
    in_graph: list[nn.Module] = []
    if settings.compile:
        configure_compiler()
        compilable = stage.network.compilable()
        if blocks_are_apart:  # a recomputed graph can't leave anything for a later block
            in_graph = [block for block in recomputed if block in compilable]
        for module in compilable:
            forward = compiled(module.forward, module in in_graph, settings.fixed_length)
            _set_forward(module, forward)

    # 3. Layers see this rank's parts of their parameters, and trained ones in the dtype they need.
    for own_views in (_casts(stage.network), views):
        if own_views:
            _wrap(viewing(stage, own_views, infos))

    # 4. Activation checkpointing, where the graph doesn't do it. It repeats collectives too.
    for block in recomputed:
        if block not in in_graph:
            _set_forward(block, runtime.checkpointed(block.forward))

    # 5. What checkpointing keeps may wait on the host.
    if settings.offload:
        offloader = Offloader(runtime.device)
        for block in recomputed:
            _set_forward(block, partial(offloader.run, block is recomputed[0], block.forward))

    # 6. FSDP. Its hooks lie outside all the rest, so a block is gathered once for both its runs.
    root = Root(stage)
    if sharding and sharding.fsdp_mesh:
        # A pipeline's schedule gathers once a step.
        keep_gathered = settings.keep_gathered or settings.layout.pipeline > 1
        fsdp.shard(root, sharding.fsdp_mesh, sharding.blueprint.dtype, keep_gathered)
    return root


def _casts(network: Network) -> Views:
    fixed = network.fixed_dtypes()
    if set(fixed.values()) <= {torch.float32}:
        return {}
    casts: Views = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad and name in fixed:
            casts[name] = methodcaller("to", fixed[name])
    return casts


def unwrap(stage: Stage) -> None:
    """Undoes `parallelize` on a single device, so that it can be called again."""
    for module in stage.modules():
        vars(module).pop("forward", None)


def _wrap(wrappings: list[Wrapping]) -> None:
    for module, wrapper in wrappings:
        _set_forward(module, partial(wrapper, module.forward))


def _set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Unlike a wrapping module, this keeps the parameters' names.

    It stays a method, because torch-xla's checkpoint finds the module's weights through that.
    """

    def method(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    module.forward = MethodType(method, module)
