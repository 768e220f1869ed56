"""Gives the data-parallel ranks parts of a step's tree that cost the same."""

import heapq

import numpy as np

from finetune.parallel.trees.prefixes import SortedSamples

# At this length, a sample's attention is taken to cost as much as its projections.
_ATTENTION_BREAK_EVEN = 16384
_HALVINGS = 16


def path_cost(lengths: np.ndarray) -> np.ndarray:
    return lengths + lengths.astype(float) ** 2 / _ATTENTION_BREAK_EVEN


def _added_costs(samples: SortedSamples) -> np.ndarray:
    """Of each sample, to a rank that has the one before it."""
    return path_cost(samples.lengths) - path_cost(samples.shared)


def deal_tree(samples: SortedSamples, ranks: int) -> list[SortedSamples]:
    """Neighbours share most, but a few long samples balance better apart. So both are tried."""
    if ranks == 1:
        return [samples]
    deals = []
    for hands in (_in_stretches(samples, ranks), _dearest_first(samples, ranks)):
        deals.append([samples.take(places) for places in hands])
    return min(deals, key=lambda deal: max(_added_costs(hand).sum() for hand in deal))


def _in_stretches(samples: SortedSamples, ranks: int) -> list[list[int]]:
    alone = path_cost(samples.lengths)
    running = _added_costs(samples).cumsum()

    def bounds_within(limit: float) -> list[int]:
        bounds = [0]
        for _ in range(ranks):
            first = bounds[-1]
            stop = first
            if first < len(samples) and alone[first] <= limit:
                stop = int(np.searchsorted(running, running[first] + limit - alone[first], "right"))
            bounds.append(stop)
        return bounds

    too_low = 0.0
    enough = float(running[-1]) + 1
    for _ in range(_HALVINGS):
        limit = (too_low + enough) / 2
        if bounds_within(limit)[-1] == len(samples):
            enough = limit
        else:
            too_low = limit
    bounds = bounds_within(enough)
    return [list(range(first, stop)) for first, stop in zip(bounds, bounds[1:], strict=False)]


def _dearest_first(samples: SortedSamples, ranks: int) -> list[list[int]]:
    """Each to the rank with least so far. What all samples share, every rank computes anyway."""
    common = samples.shared[1:].min(initial=samples.lengths[0], keepdims=True)
    costs = path_cost(samples.lengths) - path_cost(common)
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for place in (-costs).argsort(kind="stable").tolist():
        load, rank = loads[0]
        hands[rank].append(place)
        heapq.heapreplace(loads, (load + costs[place], rank))
    return [sorted(hand) for hand in hands]
