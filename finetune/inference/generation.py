"""Generates tokens with a key-value cache, for several prompts at once."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.errors import UserError
from finetune.parallel.engine import Engine
from model.batch import Batch, Sample, forest, unlabelled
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
    share_prefixes: bool = True,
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
    share = share_prefixes and backbone.keeps_trunks
    batch, owners = _admit_prompts(cache, prompts, share, multiple)
    positions = torch.tensor([len(prompt) for prompt in prompts])
    for _ in range(limit):
        chosen = engine.next_tokens(batch, cache, pick)
        for number, token in enumerate(chosen):
            if token in stop:
                unfinished.discard(number)
            if number in unfinished:
                answers[number].append(token)
        padding = (0, -len(prompts) % multiple)
        tokens = F.pad(torch.tensor(chosen), padding)
        batch = unlabelled(tokens, F.pad(positions, padding), torch.arange(len(prompts)))
        cache.admit(F.pad(owners, padding, value=PADDING), batch.positions)
        positions = positions + 1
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
            batch = forest([_asking_what_follows(prompt + answer)])
            (token,) = engine.next_tokens(batch, None, pick)
            if token in stop:
                yield answers
                break
            answer.append(token)
            yield answers


def _admit_prompts(
    cache: KeyValueCache, prompts: list[list[int]], share: bool, multiple: int
) -> tuple[Batch, Tensor]:
    """Their pass, and each one's number in the cache. Those that share a token are neighbours."""
    tree = forest([_asking_what_follows(prompt) for prompt in prompts], share)
    ends = tree.target_index  # these ascend
    first_owners = torch.searchsorted(ends, torch.arange(len(tree)))
    last_owners = torch.searchsorted(ends, tree.end) - 1
    padding = (0, -len(tree) % multiple)
    owners = tree.target_sample.argsort()
    batch = unlabelled(F.pad(tree.tokens, padding), F.pad(tree.positions, padding), ends[owners])
    cache.admit(
        F.pad(first_owners, padding, value=PADDING),
        batch.positions,
        F.pad(last_owners, padding, value=PADDING),
    )
    return batch, owners


def _asking_what_follows(tokens: list[int]) -> Sample:
    ids = np.array([*tokens, 0])  # the last stands for the one to come
    return ids, np.arange(len(ids)) == len(tokens)
