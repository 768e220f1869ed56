"""Byte-pair encoding that goes on from words which a tokenizer has already cut into pieces."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

_FEWEST_USES = 2  # a pair that was seen once is an accident
_NONE = -1


@dataclass(frozen=True)
class Merge:
    left: str
    right: str
    uses: int


class _Words:
    """Every distinct word as a linked list of pieces, all in the same flat arrays."""

    def __init__(self, words: Iterable[tuple[list[str], int]]) -> None:
        numbers: dict[str, int] = {}
        lengths = []
        counts = []

        def numbered() -> Iterator[int]:
            for pieces, count in words:
                lengths.append(len(pieces))
                counts.append(count)
                yield from (numbers.setdefault(piece, len(numbers)) for piece in pieces)

        self.piece = np.fromiter(numbered(), np.int32)
        self.texts = list(numbers)
        self.count = np.repeat(np.array(counts, np.int64), lengths)
        places = np.arange(len(self.piece), dtype=np.int32)
        self.following = places + 1
        self.preceding = places - 1
        stops = np.cumsum(lengths, dtype=np.int64)
        self.following[stops - 1] = _NONE
        self.preceding[stops - np.array(lengths, np.int64)] = _NONE

    def pairs_at(self, places: np.ndarray) -> Iterator[tuple[int, int, int, np.ndarray]]:
        """Each frequent pair that starts at any of them: its uses, its two pieces, and where."""
        places = places[self.following[places] != _NONE]
        if not len(places):
            return
        keys = self.piece[places].astype(np.int64) << 32 | self.piece[self.following[places]]
        order = keys.argsort(kind="stable")
        places = places[order]
        keys, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        uses = np.add.reduceat(self.count[places], starts)
        columns = (column[uses >= _FEWEST_USES].tolist() for column in (uses, keys, starts, sizes))
        for own_uses, key, start, size in zip(*columns, strict=True):
            yield own_uses, key >> 32, key & 0xFFFFFFFF, places[start : start + size]

    def still_at(self, left: int, right: int, places: np.ndarray) -> np.ndarray:
        following = self.following[places]
        is_there = (self.piece[places] == left) & (self.piece[following] == right)
        return places[is_there & (following != _NONE)]

    def without_overlaps(self, places: np.ndarray) -> np.ndarray:
        """In a run such as "aaaa", every other pair is joined, from the left."""
        index = np.arange(len(places))
        opens_run = self.preceding[places] != np.roll(places, 1)
        run_start = np.maximum.accumulate(np.where(opens_run, index, 0))
        return places[(index - run_start) % 2 == 0]

    def join(self, places: np.ndarray, text: str) -> np.ndarray:
        """Gives the places where a pair with the new piece may start."""
        absorbed = self.following[places]
        after = self.following[absorbed]
        self.piece[places] = len(self.texts)
        self.texts.append(text)
        self.piece[absorbed] = _NONE
        self.following[places] = after
        self.preceding[after[after != _NONE]] = places[after != _NONE]
        before = self.preceding[places]
        return np.union1d(before[before != _NONE], places)


def learn_merges(
    words: Iterable[tuple[list[str], int]], may_add: Callable[[str], bool]
) -> Iterator[Merge]:
    """The most used pair first. `words` has each one's pieces, and how often it was seen."""
    state = _Words(words)
    heap: list[tuple[int, int, int, np.ndarray]] = []

    def consider(places: np.ndarray) -> None:
        for uses, left, right, own_places in state.pairs_at(places):
            heapq.heappush(heap, (-uses, left, right, own_places))

    consider(np.arange(len(state.piece), dtype=np.int32))
    # A pair's uses only fall, so it is counted again when it reaches the top, and not at each join.
    while heap:
        negated_uses, left, right, places = heapq.heappop(heap)
        places = state.still_at(left, right, places)
        joinable = state.without_overlaps(places) if left == right else places
        uses = int(state.count[joinable].sum())
        text = state.texts[left] + state.texts[right]
        if uses < _FEWEST_USES or not may_add(text):
            continue
        if uses < -negated_uses:
            heapq.heappush(heap, (-uses, left, right, places))
            continue
        consider(state.join(joinable, text))
        yield Merge(state.texts[left], state.texts[right], uses)
