"""Samples -> one sequence of packs, fixed by the data, the seed and the pack size alone.

A checkpoint holds only a position in this sequence, so a change here needs a new format version.
"""

import itertools
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from finetune.data.cache import TokenCache
from finetune.data.sources import Source

_LOOKAHEAD = 256


@dataclass(frozen=True)
class Part:
    """The samples of one source that are trained on, or evaluated on."""

    source: Source
    entry: TokenCache
    rows: np.ndarray

    def column(self, name: str) -> np.ndarray:
        return self.entry.index[name][self.rows]

    @property
    def tokens(self) -> int:
        return int(self.column("length").sum())

    @property
    def targets(self) -> int:
        return int(self.column("targets").sum())

    def samples(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.entry.sample(row) for row in self.rows]

    def places(self) -> list[str]:
        places = zip(self.column("file").tolist(), self.column("line").tolist(), strict=True)
        return [f"{self.source.files[file]}, line {line}" for file, line in sorted(set(places))]


Pack = Part  # a pack is a part that fits one microbatch


def scramble(values: np.ndarray, *salts: int) -> np.ndarray:
    """SplitMix64, which unlike a library's generator can never change under a saved run."""
    mixed = values.astype(np.uint64)
    for salt in salts:
        mixed = mixed + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
    return mixed


def fill(lengths: list[int], size: int) -> Iterator[list[int]]:
    """Takes samples in order while a typical one would still fit after them, then the best fits from just ahead."""
    typical = sorted(lengths)[len(lengths) // 2] if lengths else 0
    ahead: list[
        tuple[int, int]
    ] = []  # (length, -index), sorted: of equals, the earliest is taken first
    placed = bytearray(len(lengths))
    first = seen = 0
    while first < len(lengths):
        pack, room = list[int](), size
        while first < len(lengths):
            while seen < len(lengths) and len(ahead) < _LOOKAHEAD:
                insort(ahead, (lengths[seen], -seen))
                seen += 1
            if not pack or room - lengths[first] >= typical:
                slot = bisect_left(ahead, (lengths[first], -first))
            elif (slot := bisect_right(ahead, (room, 0)) - 1) < 0:
                break
            length, negated = ahead.pop(slot)
            pack.append(-negated)
            placed[-negated], room = True, room - length
            while first < len(lengths) and placed[first]:
                first += 1
        yield pack


def epoch_packs(part: Part, size: int, seed: int | None = None, *salts: int) -> Iterator[Pack]:
    rows = part.rows
    if seed is not None and part.source.shuffle:
        # By record, so that the samples of one conversation stay together and share their prefix.
        units = part.column("record") + (part.column("piece").astype(np.int64) << 40)
        rows = rows[scramble(units, seed, *salts).argsort(kind="stable")]
    for pack in fill(part.entry.index["length"][rows].tolist(), size):
        yield Part(part.source, part.entry, rows[pack])


def whole_epochs(parts: list[Part], size: int, seed: int, epochs: int) -> Iterator[Pack]:
    """Each sample once an epoch, with every source spread evenly over it."""
    for epoch in range(epochs):
        by_source = [
            list(epoch_packs(part, size, seed, number, epoch)) for number, part in enumerate(parts)
        ]
        timed = [
            ((index + 0.5) / len(packs), pack)
            for packs in by_source
            for index, pack in enumerate(packs)
        ]
        yield from (pack for _, pack in sorted(timed, key=lambda pair: pair[0]))


def weighted(parts: list[Part], size: int, seed: int) -> Iterator[Pack]:
    """Without end. The next pack comes from the source that is furthest behind its share of the tokens."""

    def endless(number: int) -> Iterator[Pack]:
        for epoch in itertools.count():
            yield from epoch_packs(parts[number], size, seed, number, epoch)

    streams, taken = [endless(number) for number in range(len(parts))], [0] * len(parts)
    while True:
        number = min(
            range(len(parts)), key=lambda n: (taken[n] + size / 2) / parts[n].source.weight
        )
        pack = next(streams[number])
        taken[number] += pack.tokens
        yield pack
