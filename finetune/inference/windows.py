"""Divides many prompts into the groups that are answered together."""

from collections.abc import Iterator, Sequence

import numpy as np

from finetune.parallel.engine import Engine
from model.batch import common_prefix

_CACHE_SHARE = 0.2  # of a device
# Of a pass at full speed. More rows gain little, and are more to lose when a job is stopped.
_ROWS_A_TOKEN = 1 / 10


def _bytes_a_token(engine: Engine) -> int:
    blueprint = engine.blueprint
    shapes = map(blueprint.backbone.attention_shape, range(blueprint.backbone.n_layers))
    numbers = sum(2 * shape.n_kv_heads * shape.head_dim for shape in shapes if shape)
    return numbers * blueprint.dtype.itemsize


def windows(engine: Engine, prompts: Sequence[np.ndarray], limit: int) -> Iterator[range]:
    """In order. Each has a part for every rank, whose cache fits."""
    runtime = engine.runtime
    most_rows = round(_ROWS_A_TOKEN * runtime.backend.full_speed.tokens)
    most_tokens = _CACHE_SHARE * runtime.capacity() / max(_bytes_a_token(engine), 1)
    shares = engine.blueprint.backbone.keeps_trunks
    start = 0
    longest = 0
    shared = 0
    for number, prompt in enumerate(prompts):
        longest = max(longest, len(prompt))
        shared = min(shared, common_prefix(prompts[start], prompt))
        rows = (number - start) // runtime.world + 1
        is_full = rows > most_rows or shared + rows * (longest - shared + limit) > most_tokens
        if is_full and rows > 1:
            yield range(start, number)
            start = number
        if number == start:
            longest = len(prompt)
            shared = len(prompt) if shares else 0
    if start < len(prompts):
        yield range(start, len(prompts))
