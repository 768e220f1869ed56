"""Chooses what data.eval_fraction holds out: by content, so that copies stay on one side."""

import numpy as np

from finetune.data.packing import scramble
from finetune.data.sources import Source


def _wanted(fraction: float, count: int) -> int:
    return max(round(fraction * count), 1)


def single_samples(digests: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """The digests to hold out, each chosen by itself."""
    digests = np.unique(digests)
    order = scramble(digests, seed).argsort()
    return digests[order[: _wanted(fraction, len(digests))]]


def whole_origins(
    digests: np.ndarray, origins: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """The digests to hold out, with those of one origin kept together.

    An origin that is far more than is wanted, such as the only book, is split all the same.
    """
    digests, first_rows = np.unique(digests, return_index=True)
    if not len(digests):
        return digests
    origins = origins[first_rows]
    wanted = _wanted(fraction, len(digests))
    _, origin_of, sizes = np.unique(origins, return_inverse=True, return_counts=True)
    is_too_large = sizes[origin_of] > min(2 * wanted, len(digests) // 2)
    groups = np.where(is_too_large, digests, origins)

    candidates, sizes = np.unique(groups, return_counts=True)
    order = scramble(candidates, seed).argsort()
    misses = np.abs(np.cumsum(sizes[order]) - wanted)
    chosen = candidates[order[: misses.argmin() + 1]]
    return digests[np.isin(groups, chosen)]


def as_mixed(indices: list[tuple[Source, np.ndarray]], fraction: float, seed: int) -> np.ndarray:
    """That share of what an epoch takes of each source, so that a vast one drowns no other."""
    leader, leaders_index = max(indices, key=lambda pair: pair[0].weight)
    tokens_a_weight = leaders_index["length"].sum() / leader.weight
    held_out = []
    for source, index in indices:
        taken = min(tokens_a_weight * source.weight / max(index["length"].sum(), 1), 1)
        held_out.append(whole_origins(index["digest"], index["origin"], fraction * taken, seed))
    return np.concatenate(held_out)
