"""The cache of generation, which is a tree. Each node's keys, values and states are stored once.

Keys and values lie in pages, and the states of recurrent layers in slots. All the bookkeeping is on
the host, and none of it depends on a token's value, so the host can plan steps ahead of the device.
"""

import heapq
import math
from array import array
from collections.abc import Hashable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.device import Device

PAGE = 16  # tokens
LEVELS = 5  # the most nodes on the path from a root to a leaf
TILE = 16  # the most queries that read a node together
SCRATCH = 0  # the page, and the state slot, to which padding writes
ZERO_STATE = 1  # the slot from which every root starts
GROWTH = 1.5  # of a pool that is full
_FIRST_SIZE = 8


class Pool:
    """Numbered slots, each of which is some rows of every layer's tensor. It grows on demand."""

    def __init__(self, rows_per_slot: int, kept: int) -> None:
        """The first `kept` slots hold zeros, and are never handed out."""
        self.rows_per_slot = rows_per_slot
        self.kept = kept
        self.tensors: dict[Hashable, Tensor] = {}
        self.size = _FIRST_SIZE  # the slots that the tensors have
        self.limit = math.inf
        self._next = kept  # no slot from here on has been handed out
        self._free: list[int] = []

    @property
    def slot_bytes(self) -> list[int]:
        """The bytes of one slot in each tensor."""
        return [tensor.nbytes // self.size for tensor in self.tensors.values()]

    def has_room(self, count: int) -> bool:
        return count == 0 or self._next - len(self._free) + count <= self.limit

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._next += 1
        return self._next - 1

    def give_back(self, slots: MutableSequence[int]) -> None:
        while slots:
            heapq.heappush(self._free, slots.pop())

    def grow(self, expected: int = 0) -> None:
        """Makes the tensors hold the slots that were taken or are `expected`, one at a time."""
        needed = max(self._next, int(min(expected, self.limit)))
        if needed <= self.size:
            return
        wanted = max(needed, round(GROWTH * self.size))
        self.size = wanted if needed > self.limit else int(min(wanted, self.limit))
        for key, old in self.tensors.items():
            self.tensors[key] = old.new_empty(self.size * self.rows_per_slot, *old.shape[1:])
            self.tensors[key][: len(old)] = old

    def tensor(self, key: Hashable, like: Tensor) -> Tensor:
        """Returns a layer's tensor. Its first use makes it, with rows like those of `like`."""
        if key not in self.tensors:
            self.tensors[key] = like.new_empty(self.size * self.rows_per_slot, *like.shape[1:])
            self.tensors[key][: self.kept * self.rows_per_slot] = 0
        return self.tensors[key]


class Node:
    """A run of tokens that follows its parent's."""

    def __init__(self, parent: "Node | None", start: int) -> None:
        self.parent = parent
        self.ancestors: tuple[Node, ...] = (*parent.ancestors, parent) if parent else ()
        assert len(self.ancestors) < LEVELS
        self.start = start  # the position of its first token
        self.length = 0  # how many of its tokens are in the cache
        self.pages = array("q")
        self.states: list[int] = []  # the state after those tokens, and perhaps a snapshot
        self.snapshot: int | None = None  # the length at which that was taken

    def slots(self, first: int, stop: int) -> list[int]:
        """Returns the rows of the key and value tensors that hold these of its tokens."""
        return [self.pages[at // PAGE] * PAGE + at % PAGE for at in range(first, stop)]


class Need(NamedTuple):
    """The room that a node must have."""

    node: Node
    tokens: int
    states: int

    @property
    def missing_pages(self) -> int:
        return max(-(-self.tokens // PAGE) - len(self.node.pages), 0)

    @property
    def missing_states(self) -> int:
        return max(self.states - len(self.node.states), 0)


@dataclass(frozen=True)
class StepPlan:
    """Where one step's tokens go in the cache, and what each reads."""

    # These go to the device, and are all int64:
    #   positions, slots (tokens,): each token's position, and its row in the keys and values
    #   tiles (count, 6): first query, queries, first entry of `pages`, keys, their first position,
    #       and the node's level. A query is in at most one tile of each level, and sees the keys up
    #       to its own position. A tile of padding has no queries.
    #   pages (entries,): the pages of each node that is read, in order
    #   sources, targets (segments,): the state slots that the scans read and write
    tables: dict[str, np.ndarray]
    queries: dict[Node, range]  # for each node that is read, the tokens that read it
    lengths: list[int]  # of the segments
    # For each segment, the state that it starts from, numbered as in recurrence.py's `Segments`.
    parents: list[int]
    is_decoding: bool  # each segment is one token, and has an entry of its own in `sources`


class TreeCache:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.pages = Pool(PAGE, kept=1)
        self.states = Pool(1, kept=2)
        self.decoding_segments: dict[int, Any] = {}  # by their number: see recurrence.py

    def has_room(self, needs: Sequence[Need], spare_pages: int = 0) -> bool:
        pages = sum(need.missing_pages for need in needs) + spare_pages
        states = sum(need.missing_states for need in needs)
        return self.pages.has_room(pages) and self.states.has_room(states)

    def reserve(self, needs: Iterable[Need]) -> None:
        for need in needs:
            need.node.pages.extend(self.pages.take() for _ in range(need.missing_pages))
            need.node.states += [self.states.take() for _ in range(need.missing_states)]

    def drop(self, node: Node) -> None:
        """Frees the node's room. Its children stay valid, but can't be read until it is back."""
        self.pages.give_back(node.pages)
        self.states.give_back(node.states)
        node.length = 0
        node.snapshot = None

    def take_snapshot(self, node: Node) -> None:
        """Keeps the node's state as it is now. The next step reads it, and writes another slot."""
        node.states.reverse()
        node.snapshot = node.length

    def truncate(self, node: Node, length: int) -> None:
        """Forgets the node's tokens after `length`, or with states, all since the snapshot."""
        if node.length <= length:
            return
        if node.states:
            assert node.snapshot is not None and node.snapshot <= length
            node.states.reverse()
            length = node.snapshot
            node.snapshot = None
        node.length = length

    def plan(self, pieces: Sequence[tuple[Node, int]], tokens: int, is_fixed: bool) -> StepPlan:
        """Adds so many tokens to each node, and pads the step to `tokens`.

        The pieces must be in depth-first order, and their room reserved. With `is_fixed`, the
        shapes of a decoding step's tables depend only on `tokens` and on the pools' sizes.
        """
        self.pages.grow()
        self.states.grow()
        tables, lengths, parents = _plan_states(pieces, tokens)
        positions: list[int] = []
        slots: list[int] = []
        queries: dict[Node, range] = {}
        for node, count in pieces:
            first = len(positions)
            positions += range(node.start + node.length, node.start + node.length + count)
            slots += node.slots(node.length, node.length + count)
            node.length += count
            for read in (*node.ancestors, node):
                start = queries[read].start if read in queries else first
                queries[read] = range(start, first + count)

        tiles = []
        pages = array("q")
        for node, readers in queries.items():
            for first in readers[::TILE]:
                count = min(TILE, readers.stop - first)
                keys = min(node.length, positions[first + count - 1] - node.start + 1)
                tiles.append((first, count, len(pages), keys, node.start, len(node.ancestors)))
            pages += node.pages
        tables |= {
            "positions": padded(positions, tokens),
            "slots": padded(slots, tokens, SCRATCH),
            "tiles": padded(tiles, LEVELS * tokens if is_fixed else len(tiles)).reshape(-1, 6),
            "pages": padded(pages, self.pages.size if is_fixed else len(pages)),
        }
        return StepPlan(tables, queries, lengths, parents, is_decoding(pieces))

    def upload(
        self, tables: dict[str, np.ndarray], into: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Sends the tables to the device in one copy, and returns views of it."""
        flat = self.device.upload(torch.from_numpy(np.concatenate([*tables.values()], axis=None)))
        if into is not None:
            flat = into.copy_(flat)
        parts = flat.split([table.size for table in tables.values()])
        return {
            name: part.view(table.shape)
            for (name, table), part in zip(tables.items(), parts, strict=True)
        }


def padded(values: Sequence[Any], length: int, fill: int = 0) -> np.ndarray:
    """Returns the values as an int64 array of `length` rows."""
    table = np.array(values, np.int64)
    padding = np.full((length - len(table), *table.shape[1:]), fill, np.int64)
    return np.concatenate([table, padding])


def is_decoding(pieces: Sequence[tuple[Node, int]]) -> bool:
    """Returns whether each piece is one token, and follows none of the others."""
    nodes = {node for node, _ in pieces}
    return all(count == 1 and node.parent not in nodes for node, count in pieces)


def _plan_states(
    pieces: Sequence[tuple[Node, int]], tokens: int
) -> tuple[dict[str, np.ndarray], list[int], list[int]]:
    """Returns the tables of state slots, and the segments' lengths and parents."""
    lengths = [count for _, count in pieces]
    segment_of = {node: segment for segment, (node, _) in enumerate(pieces)}
    targets = [node.states[0] if node.states else SCRATCH for node, _ in pieces]
    source_of = {}  # for each segment that starts from a slot
    for node, segment in segment_of.items():
        if node.states and node.length:
            source_of[segment] = node.states[1 if node.snapshot == node.length else 0]
        elif node.states and node.parent and node.parent not in segment_of:
            source_of[segment] = node.parent.states[0]

    padding = tokens - sum(lengths)
    if is_decoding(pieces):
        lengths += [1] * padding
        source_of = {segment: source_of.get(segment, ZERO_STATE) for segment in range(tokens)}
    elif padding:
        lengths.append(padding)
    parents = [0] * len(lengths)
    for node, segment in segment_of.items():
        if node.parent in segment_of:
            parents[segment] = 1 + len(source_of) + segment_of[node.parent]
    for state, segment in enumerate(source_of, 1):
        parents[segment] = state
    tables = {
        "sources": np.array(list(source_of.values()), np.int64),
        "targets": padded(targets, len(lengths), SCRATCH),
    }
    return tables, lengths, parents
