"""Recurrent layers over a forest: each unbranched segment starts from its parent's final state.

Tensors here are (1, tokens, ...), as the scans take them.
"""

import itertools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from model.kernels.cache import KeyValueCache

# (the state before a segment or None, the segment of each input) -> (output, the state after it)
Step = Callable[..., tuple[Tensor, Any]]


class Recurrence(Protocol):
    def follow(self, step: Step, *inputs: Tensor) -> Tensor: ...


def _pieces(inputs: tuple[Tensor, ...], lengths: list[int]) -> list[tuple[Tensor, ...]]:
    # Slices would each take a gradient of the full tensor's size.
    return list(zip(*(tensor.split(lengths, 1) for tensor in inputs), strict=True))


class ForestRecurrence:
    def __init__(self, end: Tensor, positions: Tensor) -> None:
        """Finds the segments and their parents, from a micro-batch's tensors on the host."""
        # The tokens of an unbranched segment have the same subtree after them.
        self.lengths: list[int] = end.unique_consecutive(return_counts=True)[1].tolist()
        self.parents: list[int | None] = []
        ending_at_depth: dict[int, int] = {}  # the latest such segment
        depths = positions.tolist()
        start = 0
        for number, length in enumerate(self.lengths):
            self.parents.append(ending_at_depth.get(depths[start]))
            ending_at_depth[depths[start] + length] = number
            start += length

    def follow(self, step: Step, *inputs: Tensor) -> Tensor:
        outputs = []
        states: dict[int | None, Any] = {None: None}
        forks = set(self.parents)
        for number, pieces in enumerate(_pieces(inputs, self.lengths)):
            output, state = step(states[self.parents[number]], *pieces)
            outputs.append(output)
            if number in forks:
                states[number] = state
        return torch.cat(outputs, 1)


class CachedRecurrence:
    """Carries states through generation. Layers are told apart by the order in which they call."""

    def __init__(self, cache: KeyValueCache) -> None:
        owners, lengths = cache.owners.unique_consecutive(return_counts=True)
        self.owners: list[int] = owners.tolist()
        self.lengths: list[int] = lengths.tolist()
        self.states = cache.states
        self.calls = itertools.count()

    def follow(self, step: Step, *inputs: Tensor) -> Tensor:
        call = next(self.calls)
        outputs = []
        for owner, pieces in zip(self.owners, _pieces(inputs, self.lengths), strict=True):
            output, state = step(self.states.get((call, owner)), *pieces)
            # A state may be a view, which would keep the whole micro-batch's tensor alive.
            self.states[call, owner] = state.clone()
            outputs.append(output)
        return torch.cat(outputs, 1)
