"""Notices where a run left a fast path."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.gpu.models import has_experts
from finetune.engine.engine import Engine
from finetune.errors import brief, log
from finetune.inference.decode_step import LocalStep
from finetune.inference.sampler import Sampler
from finetune.report import verdict
from finetune.training import announcement, learning_signal

# These warn of a run's config, data or results, and never of a kernel.
_ADVISERS = {module.__file__ for module in (announcement, learning_signal, verdict)}


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        if record.pathname not in _ADVISERS:
            self.messages.append(record.getMessage())


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Collects the log's warnings, since a run warns of each kernel that it drops."""
    found: list[str] = []
    collector = _Collector(found)
    log.addHandler(collector)
    try:
        yield found
    finally:
        log.removeHandler(collector)


def graph_count() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def graph_breaks() -> list[str]:
    return list(torch._dynamo.utils.counters["graph_break"])


def count_waits(engine: Engine, work: Callable[[], object]) -> int | None:
    """Runs `work`, and returns how often the host waited for the GPU, if there is one."""
    if engine.runtime.device.torch_device.type != "cuda":
        work()
        return None
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("always")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def kernels_of(engine: Engine) -> str:
    settings = engine.settings
    return f"{settings.attention.__name__}, {'compiled' if settings.compile else 'eager'}"


def silent_fallbacks(engine: Engine, model: dict[str, Any], profiled: Iterable[str]) -> list[str]:
    """Names the fast paths that a step left. `profiled` names its operators and kernels."""
    backend, settings = engine.runtime.backend, engine.settings
    problems = []
    if not settings.compile:
        problems.append("The blocks were not compiled.")
    if settings.attention is backend.attention:
        if backend.compiles:  # any other attention kernel is kept out of graphs on purpose
            problems += [f"A graph broke: {brief(reason, 200)}" for reason in graph_breaks()]
    elif backend.attention.changes_scores:  # a T4's has no soft cap and no sinks
        problems.append(f"Attention fell back to {settings.attention.__name__}.")

    ran = " ".join(profiled).lower().replace("_", "")
    if has_experts(model) and "grouped" not in ran:
        problems.append("The experts ran without the grouped matmul.")
    is_on_a_gpu = engine.runtime.device.torch_device.type == "cuda"
    has_tuned_scan = is_on_a_gpu and "fla" in engine.blueprint.backbone.scan_packages()
    if has_tuned_scan and find_spec("fla") and "chunkgateddeltarule" not in ran:
        problems.append("flash-linear-attention is installed, and its scan did not run.")
    return problems


def decode_path(sampler: Sampler) -> str:
    step = sampler.step
    assert isinstance(step, LocalStep)
    parts = ["fused kernels" if step.fused else "plain kernels"]
    parts += ["CUDA graphs"] * bool(step.fused and step.captures)
    return ", ".join([*parts, "compiled" if step.replica.is_compiled else "eager"])


def of_generation(sampler: Sampler) -> list[str]:
    """Names the fast paths that a sampler left, once it has run long enough to compile."""
    if not sampler.runtime.backend.captures_graphs:
        return []
    problems = [f"A graph broke: {brief(reason, 200)}" for reason in graph_breaks()]
    if decode_path(sampler) != "fused kernels, CUDA graphs, compiled":
        problems.append(f"It decoded with {decode_path(sampler)}.")
    return problems
