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
from finetune.parallel.settings import LENGTH_BUCKETS, Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.stage import Root, Stage
from finetune.parallel.views import Views, viewing
from model.backbone import Network
from model.parameters import describe


def parallelize(
    stage: Stage, settings: Settings, runtime: Runtime, sharding: Sharding | None
) -> Root:
    """Each of the five steps wraps what those before it made."""
    # 1. Tensor parallelism. It splits the parameters, which FSDP then shards further.
    if sharding:
        for module, wrapper in sharding.split(stage):
            _set_forward(module, partial(wrapper, module.forward))

    # 2. Compilation. Blocks share their compiled code.
    if settings.compile:
        allow_every_length()
        for module in stage.network.compilable():
            _set_forward(module, torch.compile(module.forward, dynamic=False))

    # 3. Trained weights are held in float32, which some layers can't take.
    if casts := _casts(stage.network):
        for module, wrapper in viewing(
            stage, casts, describe(stage.network, stage.network.blocks())
        ):
            _set_forward(module, partial(wrapper, module.forward))

    # 4. Activation checkpointing. It runs the compiled block again, collectives and all.
    for layer, block in stage.network.blocks().items():
        if layer < settings.recomputed_blocks:
            _set_forward(block, runtime.checkpointed(block.forward))

    # 5. FSDP. Its hooks lie outside all the rest, so a block is gathered once for both its runs.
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


def allow_every_length() -> None:
    """Training and evaluation each compile every length bucket, for every kind of block."""
    torch._dynamo.config.recompile_limit = 16 * LENGTH_BUCKETS


def _set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Unlike a wrapping module, this keeps the parameters' names.

    It stays a method, because torch-xla's checkpoint finds the module's weights through that.
    """

    def method(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    module.forward = MethodType(method, module)
