"""Divides many prompts into the groups that are answered together."""

from collections.abc import Iterator, Sequence

import numpy as np

from finetune.backends.backend import Backend
from finetune.inference.generation import likeliest
from finetune.parallel.engine import Engine
from model.batch import common_prefix, forest
from model.kernels.cache import PromptCache

_CACHE_SHARE = 1 / 3  # of the memory that the weights leave
_PROBE_TOKENS = 32  # more than a convolution reaches back
# Of a pass at full speed. More rows gain little, and are more to lose when a job is stopped.
_ROWS_A_TOKEN = 1 / 10


def rows_at_once(backend: Backend) -> int:
    return round(_ROWS_A_TOKEN * backend.full_speed.tokens)


def _bytes_a_token(engine: Engine) -> int:
    blueprint = engine.blueprint
    shapes = map(blueprint.backbone.attention_shape, range(blueprint.backbone.n_layers))
    numbers = sum(2 * shape.n_kv_heads * shape.head_dim for shape in shapes if shape)
    return numbers * blueprint.dtype.itemsize


def state_bytes(engine: Engine) -> int:
    """Measures the recurrent state that one row keeps, with a short pass on every rank."""
    backbone = engine.blueprint.backbone
    if backbone.keeps_trunks or not backbone.caches:
        return 0
    tree = forest([(np.zeros(_PROBE_TOKENS, int), np.arange(_PROBE_TOKENS) == _PROBE_TOKENS - 1)])
    cache = PromptCache(tree, engine.runtime.device)
    batch, _ = cache.admit(0, len(tree))
    engine.next_tokens(batch, cache, likeliest)
    return sum(state.nbytes for state in cache.states.values())


def _cache_budget(engine: Engine) -> float:
    runtime = engine.runtime
    weights = sum(info.nbytes for info in engine.blueprint.parameters.values())
    held = weights / runtime.world + (weights if engine.settings.keep_gathered else 0)
    return _CACHE_SHARE * (runtime.capacity() - runtime.backend.memory.libraries - held)


def windows(
    engine: Engine,
    prompts: Sequence[np.ndarray],
    limits: Sequence[int],
    row_state: int,
    budget: float | None = None,
) -> Iterator[range]:
    """Yields the groups in order. Each has a part for every rank, whose cache fits.

    `row_state` is what `state_bytes` measured. With a `budget`, which is in bytes, every rank
    holds the whole group, as it does during training.
    """
    runtime = engine.runtime
    most_rows = rows_at_once(runtime.backend)
    ranks = 1 if budget else runtime.world
    budget = budget or _cache_budget(engine)
    bytes_a_token = _bytes_a_token(engine)
    shares = engine.blueprint.backbone.keeps_trunks
    start = 0
    longest = 0
    limit = 0
    shared = 0
    for number, prompt in enumerate(prompts):
        longest = max(longest, len(prompt))
        limit = max(limit, limits[number])
        shared = min(shared, common_prefix(prompts[start], prompt))
        rows = (number - start) // ranks + 1
        tokens = shared + rows * (longest - shared + limit)
        is_full = rows > most_rows or tokens * bytes_a_token + rows * row_state > budget
        if is_full and rows > 1:
            yield range(start, number)
            start = number
        if number == start:
            longest = len(prompt)
            limit = limits[number]
            shared = len(prompt) if shares else 0
    if start < len(prompts):
        yield range(start, len(prompts))
