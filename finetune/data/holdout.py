"""Splits off the validation set (data.eval_fraction) by content, so duplicates stay together."""

from collections import Counter

import numpy as np

from finetune.data.cache import TokenCache
from finetune.data.packing import scramble
from finetune.data.samples import are_classes
from finetune.data.sources.source import Source

_RECORDS_OF_AN_EXAMPLE = 20  # at least, for an image to count as a few-shot example

Links = dict[int, int]  # from a record's digest to the group that its images put it in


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


def links_by_image(entries: list[TokenCache], fraction: float) -> Links:
    """Groups the records that share an image, or that are joined by such records or a prompt.

    An image that very many records show beside their own is an example, and joins none.
    """
    images: dict[int, set[int]] = {}
    for entry in entries:
        for row, ids in entry.images_by_row().items():
            images.setdefault(int(entry.index["digest"][row]), set()).update(ids)
    if not images:
        return {}
    index = np.concatenate([entry.index for entry in entries])
    digests, first_rows = np.unique(index["digest"], return_index=True)
    uses = Counter(image for ids in images.values() if len(ids) > 1 for image in ids)
    most = max(2 * _wanted(fraction, len(digests)), _RECORDS_OF_AN_EXAMPLE)
    most = min(most, max(len(images) // 2, 2))
    # An image's id is negative, so it is never taken for a prompt's digest.
    keys = {
        digest: {each for each in ids if uses[each] <= most} or set(ids)
        for digest, ids in images.items()
    }
    prompts = index["prompt"][first_rows]
    joins = np.isin(prompts, prompts[np.isin(digests, np.array(list(images), np.uint64))])
    joins &= _sizes(prompts) <= len(digests) // 2
    for digest, prompt in zip(digests[joins].tolist(), prompts[joins].tolist(), strict=True):
        keys.setdefault(digest, set()).add(prompt)
    return _connected({digest: own for digest, own in keys.items() if own})


def _connected(keys: dict[int, set[int]]) -> Links:
    """Returns, for each digest, the smallest of those that it reaches through shared keys."""
    holders: dict[int, list[int]] = {}
    for digest, own in keys.items():
        for key in own:
            holders.setdefault(key, []).append(digest)
    links: Links = {}
    for smallest in sorted(keys):
        waiting = [smallest]
        while waiting:
            digest = waiting.pop()
            if digest not in links:
                links[digest] = smallest
                waiting += [other for key in keys[digest] for other in holders.pop(key, ())]
    return links


def _linked(digests: np.ndarray, links: Links, wanted: int) -> np.ndarray:
    """Returns each digest's group, or 0 without one. A group of nearly all must be split too."""
    groups = np.array([links.get(digest, 0) for digest in digests.tolist()], np.uint64)
    sizes = _sizes(groups)
    return np.where((len(groups) - sizes < wanted) & (2 * sizes > len(groups)), 0, groups)


def held_out_by_prompt(
    index: np.ndarray, fraction: float, seed: int, links: Links | None = None
) -> np.ndarray:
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
    if links:
        linked = _linked(digests, links, wanted)
        groups = np.where(linked != 0, linked, groups)
    labels = index["label"][first_rows] if are_classes(index["label"]) else None
    return digests[_in_first_groups(groups, wanted, seed, large_ones_last=True, labels=labels)]


def held_out(
    index: np.ndarray, fraction: float, seed: int, version: int, links: Links
) -> np.ndarray:
    """Returns the digests of the samples to hold out, by the rule of a run's data version."""
    if version > 2:
        return held_out_by_prompt(index, fraction, seed, links)
    digests, first_rows = np.unique(index["digest"], return_index=True)
    wanted = _wanted(fraction, len(digests))
    if version == 1 or not len(digests):  # each sample is chosen by itself
        return digests[scramble(digests, seed).argsort()[:wanted]]
    groups = _by_origin(digests, index["origin"][first_rows], wanted)
    return digests[_in_first_groups(groups, wanted, seed, large_ones_last=False)]


def held_out_of_mixture(
    indices: list[tuple[Source, np.ndarray]], fraction: float, seed: int, version: int, links: Links
) -> np.ndarray:
    """Holds out `fraction` of what an epoch takes of each source, so a huge one can't dominate."""
    leader, leaders_index = max(indices, key=lambda pair: pair[0].weight)
    tokens_per_weight = leaders_index["length"].sum() / leader.weight
    digests = []
    split: set[int] = set()  # the groups that are nearly all of a source
    for source, index in indices:
        taken = min(tokens_per_weight * source.weight / max(index["length"].sum(), 1), 1)
        digests.append(held_out(index, fraction * taken, seed, max(version, 2), links))
        if links:
            own = np.unique(index["digest"])
            unlinked = own[_linked(own, links, _wanted(fraction * taken, len(own))) == 0]
            split.update(links[digest] for digest in unlinked.tolist() if digest in links)
    if version > 2:  # another source may have the same prompts
        combined = np.concatenate([index for _, index in indices])
        is_held_out = np.isin(combined["digest"], np.concatenate(digests))
        prompts = combined["prompt"]
        is_split = np.isin(prompts, prompts[is_held_out]) & (prompts != 0)
        is_common = _sizes(prompts) > min(len(index) for _, index in indices) // 2
        digests.append(combined["digest"][is_split & ~is_common])
    if links:  # or the same images
        held = {links.get(digest) for digest in np.concatenate(digests).tolist()} - split
        digests.append(np.array([each for each in links if links[each] in held], np.uint64))
    return np.concatenate(digests)
