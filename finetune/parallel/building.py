"""Builds the engine that suits a backend and a layout."""

from typing import cast

from finetune.backends.runtime import Runtime
from finetune.backends.xla import XlaRuntime
from finetune.errors import brief, log
from finetune.parallel.engine import Engine
from finetune.parallel.mesh import MeshSharding
from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.xla import XlaSharding
from model.blueprint import Blueprint


def build_engine(blueprint: Blueprint, runtime: Runtime, settings: Settings) -> Engine:
    for problem in blueprint.backbone.drop_wrong_kernels(runtime.device.place, blueprint.dtype):
        log.warning(f"A tuned kernel failed its check ({brief(problem)}). Using a slower one.")
    sharding: Sharding
    if runtime.backend.has_fsdp:
        sharding = MeshSharding(blueprint, runtime, settings.layout)
    else:
        sharding = XlaSharding(blueprint, cast(XlaRuntime, runtime), settings.layout)
    if settings.layout.pipeline > 1:
        from finetune.parallel.pipeline import PipelineEngine  # PyTorch's part is slow to import

        return PipelineEngine(blueprint, runtime, settings, sharding)
    return Engine(blueprint, runtime, settings, sharding)
