"""Packs samples into one sequence that depends only on the data, the seed and the pack size.

A checkpoint holds only a position in this sequence, so a change here needs a new format version.
"""

import itertools
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from finetune.data.cache import TokenCache
from finetune.data.sources.source import Source
from model.sample import Sample

Item = TypeVar("Item")

_LOOKAHEAD = 256
_PACKS_PER_RANK = 128  # in one tree of an evaluation


@dataclass(frozen=True)
class Part:
    """The samples of one source that are trained on, or evaluated on."""

    source: Source
    cache: TokenCache
    rows: np.ndarray

    def column(self, name: str) -> np.ndarray:
        return self.cache.index[name][self.rows]

    @property
    def tokens(self) -> int:
        return int(self.column("length").sum())

    @property
    def targets(self) -> int:
        return int(self.column("targets").sum())

    @property
    def has_groups(self) -> bool:
        """Says whether a record's samples are compared with each other, as in a preference pair."""
        return bool(self.cache.index["side"][self.rows[:1]].any())

    def records(self) -> list[range]:
        """Returns the range of `rows` that each record, or each piece of a long text, takes."""
        owners = units(self)
        sides = self.column("side")
        # In a step that spans two epochs, a preference pair may follow itself.
        begins = (owners[1:] != owners[:-1]) | (sides[1:] < sides[:-1])
        bounds = [0, *(np.flatnonzero(begins) + 1).tolist(), len(owners)]
        return [range(start, stop) for start, stop in itertools.pairwise(bounds)]

    def samples(self) -> list[Sample]:
        return [self.cache.sample(row) for row in self.rows]

    def places(self) -> list[str]:
        places = zip(self.column("file").tolist(), self.column("line").tolist(), strict=True)
        return [f"{self.source.files[file]}, line {line}" for file, line in sorted(set(places))]


class Pack(Part):
    """Samples of one step: up to batch_size x seq_len tokens, or a source's records in it."""


def by_source(packs: list[Pack]) -> dict[str, list[Pack]]:
    sources: dict[str, list[Pack]] = {}
    for pack in packs:
        sources.setdefault(pack.source.name, []).append(pack)
    return sources


def evaluation_chunks(packs: list[Pack], ranks: int) -> list[list[Pack]]:
    """Divides an evaluation's packs into the groups that are each scheduled as one tree."""
    size = _PACKS_PER_RANK * ranks
    return [packs[start : start + size] for start in range(0, len(packs), size)]


def scramble(values: np.ndarray, *salts: int) -> np.ndarray:
    """Hashes with SplitMix64, which unlike a library's RNG can never change under a saved run."""
    mixed = values.astype(np.uint64)
    for salt in salts:
        mixed = mixed + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
    return mixed


def fill(lengths: list[int], size: int) -> Iterator[list[int]]:
    """Yields the indices of each pack's samples.

    Takes samples in order while a typical one would still fit after them, and then the best fits
    from just ahead.
    """
    count = len(lengths)
    if not count:
        return
    typical = sorted(lengths)[count // 2]
    # Sorted pairs of (length, -index), so that the best fit among equals is the earliest.
    ahead: list[tuple[int, int]] = []
    is_placed = bytearray(count)
    first_unplaced = 0
    first_unseen = 0
    while first_unplaced < count:
        pack: list[int] = []
        room = size
        while first_unplaced < count:
            while first_unseen < count and len(ahead) < _LOOKAHEAD:
                insort(ahead, (lengths[first_unseen], -first_unseen))
                first_unseen += 1
            next_length = lengths[first_unplaced]
            if not pack or room - next_length >= typical:
                slot = bisect_left(ahead, (next_length, -first_unplaced))
            else:
                slot = bisect_right(ahead, (room, 0)) - 1
                if slot < 0:  # nothing fits
                    break
            length, negated_index = ahead.pop(slot)
            index = -negated_index
            pack.append(index)
            is_placed[index] = True
            room -= length
            while first_unplaced < count and is_placed[first_unplaced]:
                first_unplaced += 1
        yield pack


def units(part: Part) -> np.ndarray:
    """Returns an id for each sample, which samples that must stay together have in common.

    A conversation's samples share their prefix. A long text's pieces go apart: their numbers lie in
    bits above any record's.
    """
    return part.column("record") + (part.column("piece").astype(np.int64) << 40)


def ordered_rows(part: Part, seed: int | None, *salts: int) -> np.ndarray:
    rows = part.rows
    if seed is not None and part.source.shuffle:
        rows = rows[scramble(units(part), seed, *salts).argsort(kind="stable")]
    return rows


def epoch_packs(part: Part, size: int, seed: int | None = None, *salts: int) -> Iterator[Pack]:
    rows = ordered_rows(part, seed, *salts)
    for pack in _filled(Part(part.source, part.cache, rows), size):
        yield Pack(part.source, part.cache, rows[pack])


def _filled(part: Part, size: int) -> Iterator[list[int]]:
    """Yields each pack's indices into `part.rows`, never splitting a preference pair."""
    lengths = part.column("length")
    if not part.has_groups:
        return fill(lengths.tolist(), size)
    pairs = part.records()
    totals = np.add.reduceat(lengths, [pair.start for pair in pairs]).tolist()
    return ([index for pair in pack for index in pairs[pair]] for pack in fill(totals, size))


def count_packs(parts: list[Part], size: int, seed: int, epochs: int, orders: int) -> int:
    """Returns how many packs `whole_epochs` yields."""
    count = 0
    for number, part in enumerate(parts):
        distinct = min(epochs, orders) if part.source.shuffle else 1
        for order in range(distinct):
            ordered = Part(part.source, part.cache, ordered_rows(part, seed, number, order))
            repeats = len(range(order, epochs, distinct))
            count += repeats * sum(1 for _ in _filled(ordered, size))
    return count


def whole_epochs(
    parts: list[Part], size: int, seed: int, epochs: int, orders: int
) -> Iterator[Pack]:
    """Yields each sample once per epoch, with every source spread evenly over the epoch.

    After `orders` epochs the shuffles repeat, so that the packs can be counted without making all.
    """
    for epoch in range(epochs):
        packs = [
            list(epoch_packs(part, size, seed, number, epoch % orders))
            for number, part in enumerate(parts)
        ]
        for _, pack in interleaved(packs, counts=list(map(len, packs))):
            yield pack


def interleaved(streams: Sequence[Iterable[Item]], counts: list[int]) -> Iterator[tuple[int, Item]]:
    """Yields each item with its stream's number, spreading every stream evenly over the result."""
    iterators = list(map(iter, streams))
    progress = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    for number in np.repeat(np.arange(len(counts)), counts)[progress.argsort(kind="stable")]:
        yield int(number), next(iterators[number])


def leading(parts: list[Part]) -> int:
    """Returns the number of the first source with the top weight, in which epochs are counted."""
    return max(range(len(parts)), key=lambda number: parts[number].source.weight)


def weighted_epochs(parts: list[Part], size: int, seed: int, epochs: int) -> Iterator[Pack]:
    """Yields the weighted mixture until the leading source has been through `epochs` epochs."""
    leader = parts[leading(parts)]
    rows_left = epochs * len(leader.rows)
    for pack in weighted(parts, size, seed):
        yield pack
        if pack.source is leader.source:
            rows_left -= len(pack.rows)
        if not rows_left:
            return


def weighted(parts: list[Part], size: int, seed: int) -> Iterator[Pack]:
    """Yields packs endlessly, each from the source that is furthest behind its token share."""
    numbers = range(len(parts))
    tokens_taken = [0] * len(parts)

    def endless(number: int) -> Iterator[Pack]:
        for epoch in itertools.count():
            yield from epoch_packs(parts[number], size, seed, number, epoch)

    def progress(number: int) -> float:
        return (tokens_taken[number] + size / 2) / parts[number].source.weight

    streams = [endless(number) for number in numbers]
    while True:
        number = min(numbers, key=progress)
        pack = next(streams[number])
        tokens_taken[number] += pack.tokens
        yield pack
