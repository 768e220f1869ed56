"""A step's samples as a prefix tree, and how one rank's part of it is cut into micro-batches.

Forks may be nested thousands deep, so no function here is recursive.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np

from model.sample import Sample, common_prefix, sorted_by_prefix


@dataclass(frozen=True)
class SortedSamples:
    """In an order in which each shares all that it can with the one before it."""

    numbers: np.ndarray  # in the step
    lengths: np.ndarray  # in computed tokens: a sample's last is only predicted
    shared: np.ndarray  # with the one before
    targets: np.ndarray

    @staticmethod
    def of(samples: Sequence[Sample], share: bool) -> "SortedSamples":
        inputs = [sample.identities[:-1] for sample in samples]
        numbers = list(range(len(samples)))
        shared = [0] * len(samples)
        if share:
            numbers = sorted_by_prefix(inputs)
            for place in range(1, len(numbers)):
                shared[place] = common_prefix(inputs[numbers[place - 1]], inputs[numbers[place]])
        else:
            numbers.sort(key=lambda number: -len(inputs[number]))  # passes fill best that way
        lengths = [len(inputs[number]) for number in numbers]
        targets = [np.count_nonzero(samples[number].loss_mask[1:]) for number in numbers]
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


_OPEN_PASSES = 8  # that a sample may still join


@dataclass(frozen=True)
class Microbatch:
    """What one pass computes. A pass with branches runs backward only after them."""

    samples: list[tuple[int, int]] = field(default_factory=list)  # each up to a length
    tokens: int = 0
    # Along this sample, the first `depth` tokens are earlier passes', and the next `trunk` are
    # this one's, which it keeps for its branches.
    along: int = 0
    depth: int = 0
    trunk: int = 0
    branches: list["Microbatch"] = field(default_factory=list)

    @property
    def numbers(self) -> list[int]:
        return [number for number, _ in self.samples]


def in_order(cuts: list[Microbatch]) -> Iterator[Microbatch]:
    """Yields each pass, and then the passes that branch from it."""
    unseen = cuts[::-1]
    while unseen:
        cut = unseen.pop()
        yield cut
        unseen += reversed(cut.branches)


@dataclass(frozen=True)
class Load:
    """The most tokens that a rank has at once."""

    in_a_microbatch: int = 0
    waiting: int = 0  # for their backward pass, beside the longest pass
    kept_keys: int = 0  # with their values, and the gradients of both
    copied_keys: int = 0  # each pass attends to a copy of those that it sees

    def __or__(self, other: "Load") -> "Load":
        in_a_microbatch = max(self.in_a_microbatch, other.in_a_microbatch)
        at_once = max(self.in_a_microbatch + self.waiting, other.in_a_microbatch + other.waiting)
        return Load(
            in_a_microbatch,
            at_once - in_a_microbatch,
            max(self.kept_keys, other.kept_keys),
            max(self.copied_keys, other.copied_keys),
        )


def load_of(cuts: list[Microbatch]) -> Load:
    most = Load()
    unseen = [(cut, Load()) for cut in cuts]  # each with the load of the trunks above it
    while unseen:
        cut, held = unseen.pop()
        own = Load(
            cut.tokens,
            held.waiting + held.in_a_microbatch,
            held.kept_keys + cut.trunk,
            held.copied_keys + cut.depth,
        )
        most |= own
        unseen += [(branch, own) for branch in cut.branches]
    return most


def keeping_trunks(subtrees: list[Subtree], size: int) -> list[Microbatch]:
    """Every token once, in passes of about `size`. An unbranched stretch is never cut."""
    cuts: list[Microbatch] = []
    # Each entry is a list of passes to fill, with the subtrees that it is to cover.
    unfilled = [(cuts, *_large_and_small(subtrees, size, taken=0))]
    while unfilled:
        siblings, large, groups = unfilled.pop()
        for subtree in large:
            if subtree.branches:
                trunk, large_below, groups_below = _trunk_pass(subtree, size)
                siblings.append(trunk)
                unfilled.append((trunk.branches, large_below, groups_below))
            else:
                siblings.append(_whole([subtree]))
        siblings += [_whole(group) for group in groups if group]
    return cuts


def _large_and_small(
    subtrees: list[Subtree], size: int, taken: int
) -> tuple[list[Subtree], list[list[Subtree]]]:
    """Returns the large subtrees, and even groups of the others. The first has `taken` less."""
    largest_first = sorted(subtrees, key=lambda subtree: -subtree.tokens)
    large = [subtree for subtree in largest_first if subtree.tokens > size]
    small = largest_first[len(large) :]
    taken = min(taken, size)
    count = max(math.ceil((taken + sum(subtree.tokens for subtree in small)) / size), 1)
    groups: list[list[Subtree]] = [[] for _ in range(count)]
    loads = sorted((0 if number else taken, number) for number in range(count))
    for subtree in small:
        load, number = loads[0]
        groups[number].append(subtree)
        heapq.heapreplace(loads, (load + subtree.tokens, number))
    return large, groups


def _whole(subtrees: list[Subtree]) -> Microbatch:
    """They all branch from one trunk, so the deepest sees all of it that any does."""
    deepest = max(subtrees, key=lambda subtree: subtree.start)
    return Microbatch(
        samples=[sample for subtree in subtrees for sample in subtree.samples()],
        tokens=sum(subtree.tokens for subtree in subtrees),
        along=deepest.through,
        depth=deepest.start,
    )


def _trunk_pass(root: Subtree, size: int) -> tuple[Microbatch, list[Subtree], list[list[Subtree]]]:
    """Returns a trunk's pass, and the large subtrees and the groups that are left to branch off.

    The trunk runs on past a fork as long as only one branch there needs a trunk of its own.
    """
    samples = []
    branches = []
    last = root
    while True:
        samples += last.ending
        large = [branch for branch in last.branches if branch.tokens > size and branch.branches]
        if len(large) != 1:
            branches += last.branches
            break
        branches += [branch for branch in last.branches if branch is not large[0]]
        last = large[0]
    trunk = last.stop - root.start
    large, (beside, *groups) = _large_and_small(branches, size, taken=trunk)
    for branch in branches:
        if branch in beside:
            samples += branch.samples()
        else:  # for their targets in the trunk
            samples += [(number, branch.start) for number, _ in branch.samples()]
    cut = Microbatch(
        samples,
        tokens=trunk + sum(branch.tokens for branch in beside),
        along=last.through,
        depth=root.start,
        trunk=trunk,
    )
    return cut, large, groups


@dataclass
class _Filling:
    samples: list[tuple[int, int]] = field(default_factory=list)
    tokens: int = 0
    targets: int = 0
    shared: int = 0  # by its last sample and the one at hand


def repeating_trunks(samples: SortedSamples, room: int, most_targets: float) -> list[Microbatch]:
    """Whole samples in each pass, up to `room` tokens. One that is longer is alone."""
    passes: list[_Filling] = []
    columns = samples.numbers, samples.lengths, samples.shared, samples.targets
    for number, length, shared, targets in zip(*(own.tolist() for own in columns), strict=True):
        fitting = []
        for filling in passes[-_OPEN_PASSES:]:
            filling.shared = min(filling.shared, shared)
            has_room = filling.tokens + length - filling.shared <= room
            if has_room and filling.targets + targets <= most_targets:
                fitting.append(filling)
        if not fitting:
            passes.append(_Filling())
        chosen = max(fitting or passes[-1:], key=lambda filling: filling.shared)
        chosen.samples.append((number, length))
        chosen.tokens += length - chosen.shared
        chosen.targets += targets
        chosen.shared = length
    passes.sort(key=lambda filling: -filling.tokens)
    return [Microbatch(filling.samples, filling.tokens) for filling in passes]


def in_lockstep(by_rank: list[list[Microbatch]]) -> list[list[Microbatch]]:
    """Adds empty passes until every rank runs forward and backward in the same order."""
    padded: list[list[Microbatch]] = [[] for _ in by_rank]
    unfilled = [(padded, by_rank)]  # for each rank, a list to fill and the passes that go in it
    while unfilled:
        siblings, originals = unfilled.pop()
        for together in zip_longest(*originals, fillvalue=Microbatch()):
            copies = [replace(cut, branches=[]) for cut in together]
            for own, copy in zip(siblings, copies, strict=True):
                own.append(copy)
            unfilled.append(([cut.branches for cut in copies], [cut.branches for cut in together]))
    return padded
