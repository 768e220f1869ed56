"""Generates tokens with a key-value cache, for several prompts at once."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.parallel.engine import Engine
from model.batch import Batch, forest, unlabelled
from model.kernels.cache import PADDING, KeyValueCache


def likeliest(logits: Tensor) -> Tensor:
    return logits.max(-1).indices


def sample(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> Tensor:
    """On the host, so that a seed gives the same answer on any device."""
    logits = logits.cpu()
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature
    probabilities, order = scaled.softmax(-1).sort(descending=True)
    mass_before = probabilities.cumsum(-1) - probabilities
    nucleus = probabilities * (mass_before < top_p)
    return order.gather(1, torch.multinomial(nucleus, 1, generator=generator))[:, 0]


def generate(
    engine: Engine,
    prompts: list[list[int]],
    stop: Collection[int],
    limit: int,
    pick: Callable[[Tensor], Tensor] = likeliest,
) -> Iterator[list[list[int]]]:
    """Yields the answers so far after each token. Every rank must call it, and alike.

    Prompts that are answered ride along, so that shapes never change.
    """
    backbone = engine.blueprint.backbone
    longest = max(len(prompt) for prompt in prompts)
    if backbone.max_positions:
        if longest > backbone.max_positions:
            raise UserError(
                f"A prompt has {longest:,} tokens, and the model has positions for "
                f"{backbone.max_positions:,}. Shorten it."
            )
        limit = min(limit, backbone.max_positions - longest + 1)
    if not backbone.for_length(longest + limit - 1).caches:
        yield from _without_cache(engine, prompts, stop, limit, pick)
        return
    multiple = engine.sharding.token_ranks
    capacity = sum(len(prompt) for prompt in prompts) + (limit + 1) * (len(prompts) + multiple)
    cache = KeyValueCache(capacity, engine.runtime.device, engine.settings.static_shapes)
    answers: list[list[int]] = [[] for _ in prompts]
    unfinished = set(range(len(prompts)))
    cached = [0] * len(prompts)  # how many tokens of each sequence
    fresh = prompts
    for _ in range(limit):
        batch, owners = _next_batch(fresh, cached, multiple)
        cache.admit(owners, batch.positions)
        chosen = engine.next_tokens(batch, cache, pick)
        for number, token in enumerate(chosen):
            cached[number] += len(fresh[number])
            if token in stop:
                unfinished.discard(number)
            if number in unfinished:
                answers[number].append(token)
        fresh = [[token] for token in chosen]
        yield answers
        if not unfinished:
            return


def _without_cache(
    engine: Engine,
    prompts: list[list[int]],
    stop: Collection[int],
    limit: int,
    pick: Callable[[Tensor], Tensor],
) -> Iterator[list[list[int]]]:
    """Each token takes a pass over all that came before it."""
    answers: list[list[int]] = [[] for _ in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        for _ in range(limit):
            tokens = np.array([*prompt, *answer, 0])  # the last stands for the one to come
            is_last = np.arange(len(tokens)) == len(tokens) - 1
            (token,) = engine.next_tokens(forest([(tokens, is_last)]), None, pick)
            if token in stop:
                yield answers
                break
            answer.append(token)
            yield answers


def _next_batch(fresh: list[list[int]], cached: list[int], multiple: int) -> tuple[Batch, Tensor]:
    """Each sequence's fresh tokens, padded to a multiple; and which sequence each belongs to."""
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    last_rows = []
    for number, own in enumerate(fresh):
        tokens += own
        positions += range(cached[number], cached[number] + len(own))
        owners += [number] * len(own)
        last_rows.append(len(tokens) - 1)
    while len(tokens) % multiple:
        tokens.append(0)
        positions.append(0)
        owners.append(PADDING)
    batch = unlabelled(torch.tensor(tokens), torch.tensor(positions), torch.tensor(last_rows))
    return batch, torch.tensor(owners)
