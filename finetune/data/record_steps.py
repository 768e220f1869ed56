"""Groups records into global batches (records_per_step), in an order set by the data and seed.

A checkpoint holds only a position in this sequence, so a change here needs a new format version.
Each piece of a long text counts as a record.
"""

import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from finetune.data.packing import Pack, Part, interleaved, leading, ordered_rows, units

_Record = tuple[int, np.ndarray]  # the number of its part, and its samples' rows


def count_records(part: Part) -> int:
    return len(np.unique(units(part)))


def _epoch(part: Part, seed: int, number: int, epoch: int) -> Iterator[np.ndarray]:
    rows = ordered_rows(part, seed, number, epoch)
    for record in Part(part.source, part.cache, rows).records():
        yield rows[record.start : record.stop]


def _steps(parts: list[Part], records: Iterator[_Record], size: int) -> Iterator[list[Pack]]:
    """Yields steps of `size` records, each as one pack per source that it draws on."""
    while taken := list(itertools.islice(records, size)):
        rows_by_part: dict[int, list[np.ndarray]] = {}
        for number, rows in taken:
            rows_by_part.setdefault(number, []).append(rows)
        yield [
            Pack(parts[number].source, parts[number].cache, np.concatenate(rows))
            for number, rows in rows_by_part.items()
        ]


def whole_epochs(parts: list[Part], size: int, seed: int, epochs: int) -> Iterator[list[Pack]]:
    """Yields each record once per epoch, with sources spread evenly. A last step may be short."""
    counts = [count_records(part) for part in parts]
    for epoch in range(epochs):
        streams = [_epoch(part, seed, number, epoch) for number, part in enumerate(parts)]
        yield from _steps(parts, interleaved(streams, counts), size)


def weighted(parts: list[Part], size: int, seed: int) -> Iterator[list[Pack]]:
    """Yields steps of the weighted mixture endlessly."""
    return _steps(parts, _mixed(parts, seed), size)


def weighted_epochs(parts: list[Part], size: int, seed: int, epochs: int) -> Iterator[list[Pack]]:
    """Yields steps of the weighted mixture. An epoch ends when the leading source's does."""
    leader = leading(parts)
    records = _mixed(parts, seed)

    def epoch() -> Iterator[_Record]:
        left = count_records(parts[leader])
        while left:
            number, rows = next(records)
            if number == leader:
                left -= 1
            yield number, rows

    for _ in range(epochs):
        yield from _steps(parts, epoch(), size)


def _mixed(parts: list[Part], seed: int) -> Iterator[_Record]:
    """Yields records endlessly, each from the source furthest behind its share of tokens."""

    def timed(number: int) -> Iterator[tuple[float, _Record]]:
        part = parts[number]
        lengths = part.cache.index["length"]
        taken = 0
        for epoch in itertools.count():
            for rows in _epoch(part, seed, number, epoch):
                tokens = int(lengths[rows].sum())
                yield (taken + tokens / 2) / part.source.weight, (number, rows)
                taken += tokens

    merged = heapq.merge(*map(timed, range(len(parts))), key=lambda pair: pair[0])
    return (record for _, record in merged)
