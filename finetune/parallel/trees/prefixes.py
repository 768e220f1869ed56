"""What samples have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from model.batch import Sample, common_prefix


@dataclass(frozen=True)
class SortedSamples:
    """In an order in which each shares all that it can with the one before it."""

    numbers: np.ndarray  # in the step
    lengths: np.ndarray  # in computed tokens: a sample's last is only predicted
    shared: np.ndarray  # with the one before
    targets: np.ndarray

    @staticmethod
    def of(samples: Sequence[Sample], share: bool) -> "SortedSamples":
        inputs = [ids[:-1] for ids, _ in samples]
        numbers = list(range(len(samples)))
        shared = [0] * len(samples)
        if share:
            numbers.sort(key=lambda number: inputs[number].tobytes())
            for place in range(1, len(numbers)):
                shared[place] = common_prefix(inputs[numbers[place - 1]], inputs[numbers[place]])
        else:
            numbers.sort(key=lambda number: -len(inputs[number]))  # passes fill best that way
        lengths = [len(inputs[number]) for number in numbers]
        targets = [np.count_nonzero(samples[number][1][1:]) for number in numbers]
        columns = numbers, lengths, shared, targets
        return SortedSamples(*(np.array(column, dtype=np.int64) for column in columns))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def tokens(self) -> int:
        """In their tree."""
        return int((self.lengths - self.shared).sum())

    def take(self, places: Sequence[int]) -> "SortedSamples":
        """`places` must ascend."""
        index = np.array(places, dtype=np.int64)
        shared = np.zeros(len(index), dtype=np.int64)
        if len(index) > 1:  # two samples share the least that any neighbours between them do
            shared[1:] = np.minimum.reduceat(self.shared[: index[-1] + 1], index[:-1] + 1)
        return SortedSamples(self.numbers[index], self.lengths[index], shared, self.targets[index])


@dataclass(eq=False)
class Subtree:
    """An unbranched stretch of tokens, and all that follows it."""

    start: int  # the position of its first token
    stop: int  # and that after the stretch's last
    through: int  # the number of a sample that has the whole stretch
    ending: list[tuple[int, int]] = field(default_factory=list)  # samples, with their lengths
    branches: list["Subtree"] = field(default_factory=list)
    tokens: int = 0  # in all of it

    def samples(self) -> Iterator[tuple[int, int]]:
        unseen = [self]
        while unseen:
            subtree = unseen.pop()
            yield from subtree.ending
            unseen += subtree.branches


def subtrees(samples: SortedSamples) -> list[Subtree]:
    """The roots of their forest."""
    ground = Subtree(0, 0, through=0)
    path = [ground]  # to the end of the latest sample

    def close() -> None:
        last = path.pop()
        last.tokens = last.stop - last.start + sum(branch.tokens for branch in last.branches)

    columns = samples.numbers.tolist(), samples.lengths.tolist(), samples.shared.tolist()
    for number, length, shared in zip(*columns, strict=True):
        while len(path) > 1 and path[-1].start >= shared:
            close()
        if path[-1].stop > shared:
            lower = path[-1]
            close()
            path.append(_split(lower, shared))
            path[-2].branches[-1] = path[-1]
        last = path[-1]
        if length > shared and (last.branches or last is ground):
            path.append(Subtree(shared, length, number))
            last.branches.append(path[-1])
        elif length > shared:  # the stretch goes on
            last.stop = length
            last.through = number
        path[-1].ending.append((number, length))
    while len(path) > 1:
        close()
    return ground.branches


def _split(lower: Subtree, position: int) -> Subtree:
    """Returns the part of its stretch before that position, with the rest as a branch."""
    upper = Subtree(lower.start, position, lower.through, branches=[lower])
    # Sorted, the samples that end in one stretch come shortest first.
    while lower.ending and lower.ending[0][1] <= position:
        upper.ending.append(lower.ending.pop(0))
    lower.tokens -= position - lower.start
    lower.start = position
    return upper
