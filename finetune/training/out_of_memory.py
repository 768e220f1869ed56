"""What a run does when it runs out of memory although the plan said that it would fit."""

import gc
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from finetune.backends.runtime import GIB, Runtime
from finetune.config.schema import Config
from finetune.engine.engine import Engine
from finetune.engine.images import Images
from finetune.errors import OutOfMemory, log
from finetune.inference.sampler import Sampler
from finetune.planning.advice import about_images, advice
from finetune.planning.plan import Plan
from model.device import is_out_of_memory

T = TypeVar("T")
_FOR_SAMPLING = (
    "It was sampling answers. Lower objective.max_tokens, or sample fewer with a lower "
    "records_per_step or objective.group_size. If another program uses this device, stop that."
)


def recomputing_until_it_fits(config: Config, engine: Engine, work: Callable[[], T]) -> T:
    """Runs `work`, with more gradient checkpointing each time that it runs out of memory.

    `work` may leave gradients, and must change nothing else. Among several ranks there is no second
    try, since the others are inside a collective by then.
    """
    blocks = engine.blueprint.backbone.n_layers
    may_retry = config.checkpoint == "auto" and engine.layout.world == 1
    while True:
        recomputed = engine.settings.recomputed_blocks
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or not may_retry or recomputed >= blocks:
                raise
        # Outside the handler, since its traceback holds the activations.
        engine.clear_gradients()
        gc.collect()
        engine.runtime.free_cache()
        more = math.ceil((recomputed + blocks) / 2)
        log.warning(
            f"Out of memory with {recomputed} of {blocks} blocks recomputed. Retrying with {more}."
        )
        engine.recompute(more)


@contextmanager
def advice_if_out_of_memory(config: Config, plan: Plan, runtime: Runtime) -> Iterator[None]:
    """Turns an out-of-memory error into one that names settings that should fit."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if plan.images and _was_in(Images.__module__, error):
            remedy = f"It was working on an image. {about_images(plan)}"
        elif config.objective.generates and _was_in(Sampler.__module__, error):
            remedy = _FOR_SAMPLING
        else:  # since it did not fit, the device has less room than the estimate
            remedy = advice(config, plan, min(runtime.capacity(), plan.in_training))
        raise OutOfMemory(
            f"Out of memory, in a run estimated at {plan.total / GIB:.1f} GiB a rank. {remedy}"
        ) from error


def _was_in(module: str, error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == module for frame, _ in frames)
