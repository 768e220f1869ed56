"""Splits off the validation set (data.eval_fraction) by content, so duplicates stay together."""

import numpy as np

from finetune.data.packing import scramble
from finetune.data.samples import are_classes
from finetune.data.sources.source import Source


def _wanted(fraction: float, count: int) -> int:
    return max(round(fraction * count), 1)


def _sizes(groups: np.ndarray) -> np.ndarray:
    """Returns, for each element, how many are in its group."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return sizes[group_of]


def _by_origin(digests: np.ndarray, origins: np.ndarray, wanted: int) -> np.ndarray:
    """Returns each sample's group. An origin far over `wanted`, such as the only book, is split."""
    return np.where(_sizes(origins) > min(2 * wanted, len(digests) // 2), digests, origins)


def _places_within(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns how far through its class each element lies, from 0 to 1, in the order of `keys`."""
    order = np.lexsort((keys, labels))
    ranks = np.empty(len(labels))
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return (ranks + 0.5) / _sizes(labels)


def _in_first_groups(
    groups: np.ndarray,
    wanted: int,
    seed: int,
    large_ones_last: bool,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Returns which samples are in the groups that come nearest to `wanted`, in a random order.

    With `labels`, the order is stratified: any start of it has each class in its proportion.
    """
    candidates, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    keys = scramble(candidates, seed)
    places = np.zeros(len(keys)) if labels is None else _places_within(labels[firsts], keys)
    lateness = np.where(large_ones_last & (sizes > 2 * wanted), sizes, 0)
    order = np.lexsort((keys, places, lateness))
    misses = np.abs(np.cumsum(sizes[order]) - wanted)
    return np.isin(groups, candidates[order[: misses.argmin() + 1]])


def held_out_by_prompt(index: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Returns the digests to hold out, keeping conversations with the same prompt together.

    Texts go by their origins, and so does a prompt that most records have, such as a greeting.
    """
    digests, first_rows = np.unique(index["digest"], return_index=True)
    if not len(digests):
        return digests
    prompts, origins = index["prompt"][first_rows], index["origin"][first_rows]
    wanted = _wanted(fraction, len(digests))
    groups_by_prompt = (prompts != 0) & (_sizes(prompts) <= len(digests) // 2)
    groups = np.where(groups_by_prompt, prompts, _by_origin(digests, origins, wanted))
    labels = index["label"][first_rows] if are_classes(index["label"]) else None
    return digests[_in_first_groups(groups, wanted, seed, large_ones_last=True, labels=labels)]


def held_out(index: np.ndarray, fraction: float, seed: int, version: int) -> np.ndarray:
    """Returns the digests of the samples to hold out, by the rule of a run's data version."""
    if version > 2:
        return held_out_by_prompt(index, fraction, seed)
    digests, first_rows = np.unique(index["digest"], return_index=True)
    wanted = _wanted(fraction, len(digests))
    if version == 1 or not len(digests):  # each sample is chosen by itself
        return digests[scramble(digests, seed).argsort()[:wanted]]
    groups = _by_origin(digests, index["origin"][first_rows], wanted)
    return digests[_in_first_groups(groups, wanted, seed, large_ones_last=False)]


def held_out_of_mixture(
    indices: list[tuple[Source, np.ndarray]], fraction: float, seed: int, version: int
) -> np.ndarray:
    """Holds out `fraction` of what an epoch takes of each source, so a huge one can't dominate."""
    leader, leaders_index = max(indices, key=lambda pair: pair[0].weight)
    tokens_per_weight = leaders_index["length"].sum() / leader.weight
    digests = []
    for source, index in indices:
        taken = min(tokens_per_weight * source.weight / max(index["length"].sum(), 1), 1)
        digests.append(held_out(index, fraction * taken, seed, max(version, 2)))
    if version > 2:  # another source may have the same prompts
        combined = np.concatenate([index for _, index in indices])
        is_held_out = np.isin(combined["digest"], np.concatenate(digests))
        prompts = combined["prompt"]
        is_split = np.isin(prompts, prompts[is_held_out]) & (prompts != 0)
        is_common = _sizes(prompts) > min(len(index) for _, index in indices) // 2
        digests.append(combined["digest"][is_split & ~is_common])
    return np.concatenate(digests)
