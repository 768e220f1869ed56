"""A step's samples as a prefix tree, and how one rank's part of it is split into micro-batches.

A *trunk* is a shared prefix that one micro-batch computes, and whose keys and values later ones
attend to. Forks may be nested thousands deep, so no function here is recursive.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np

from model.sample import Sample, common_prefix, sorted_by_prefix

_OPEN_MICROBATCHES = 8  # how many of the latest micro-batches a sample may still join


@dataclass(frozen=True)
class SortedSamples:
    """Samples in an order in which each shares all that it can with the one before it."""

    numbers: np.ndarray  # each sample's number in the step
    lengths: np.ndarray  # in computed tokens: a sample's last is only predicted
    shared: np.ndarray  # the length of the prefix that it shares with the one before
    targets: np.ndarray

    @staticmethod
    def of(samples: Sequence[Sample], share: bool) -> "SortedSamples":
        inputs = [sample.inputs for sample in samples]
        numbers = list(range(len(samples)))
        shared = [0] * len(samples)
        if share:
            numbers = sorted_by_prefix(inputs)
            for place in range(1, len(numbers)):
                shared[place] = common_prefix(inputs[numbers[place - 1]], inputs[numbers[place]])
        else:
            numbers.sort(key=lambda number: -len(inputs[number]))  # longest first packs best
        lengths = [len(inputs[number]) for number in numbers]
        targets = [np.count_nonzero(samples[number].loss_mask[1:]) for number in numbers]
        columns = numbers, lengths, shared, targets
        return SortedSamples(*(np.array(column, dtype=np.int64) for column in columns))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def tokens(self) -> int:
        """The number of tokens in their prefix tree."""
        return int((self.lengths - self.shared).sum())

    def take(self, places: Sequence[int]) -> "SortedSamples":
        """Returns the samples at these places, which must ascend."""
        index = np.array(places, dtype=np.int64)
        shared = np.zeros(len(index), dtype=np.int64)
        if len(index) > 1:  # two samples share the least that any neighbours between them do
            shared[1:] = np.minimum.reduceat(self.shared[: index[-1] + 1], index[:-1] + 1)
        return SortedSamples(self.numbers[index], self.lengths[index], shared, self.targets[index])


@dataclass(eq=False)
class Subtree:
    """An unbranched segment of tokens, and all that follows it."""

    start: int  # the position of the segment's first token
    stop: int  # the position after its last
    through: int  # the number of a sample that contains the whole segment
    ending: list[tuple[int, int]] = field(default_factory=list)  # (sample, length) that end in it
    branches: list["Subtree"] = field(default_factory=list)
    tokens: int = 0  # in the segment and all its branches

    def samples(self) -> Iterator[tuple[int, int]]:
        unseen = [self]
        while unseen:
            subtree = unseen.pop()
            yield from subtree.ending
            unseen += subtree.branches


def subtrees(samples: SortedSamples) -> list[Subtree]:
    """Builds the samples' prefix forest, and returns its roots."""
    sentinel = Subtree(0, 0, through=0)
    path = [sentinel]  # to the end of the latest sample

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
        if length > shared and (last.branches or last is sentinel):
            path.append(Subtree(shared, length, number))
            last.branches.append(path[-1])
        elif length > shared:  # the sample extends the segment
            last.stop = length
            last.through = number
        path[-1].ending.append((number, length))
    while len(path) > 1:
        close()
    return sentinel.branches


def _split(lower: Subtree, position: int) -> Subtree:
    """Splits a segment at a position. Returns the first part, with the rest as its branch."""
    upper = Subtree(lower.start, position, lower.through, branches=[lower])
    # Sorted, the samples that end in one segment come shortest first.
    while lower.ending and lower.ending[0][1] <= position:
        upper.ending.append(lower.ending.pop(0))
    lower.tokens -= position - lower.start
    lower.start = position
    return upper


@dataclass(frozen=True)
class Microbatch:
    """What one micro-batch computes. One with branches runs backward only after they have."""

    samples: list[tuple[int, int]] = field(default_factory=list)  # (number, prefix length)
    tokens: int = 0
    # Earlier micro-batches computed the first `depth` tokens of sample number `along`. This one
    # computes the next `trunk` tokens, and keeps their keys and values for its branches.
    along: int = 0
    depth: int = 0
    trunk: int = 0
    forks: Sequence[int] = ()  # the positions at which its branches start
    branches: list["Microbatch"] = field(default_factory=list)

    @property
    def numbers(self) -> list[int]:
        return [number for number, _ in self.samples]


def in_order(roots: list[Microbatch]) -> Iterator[Microbatch]:
    """Yields the micro-batches in the order in which they run: each before its branches."""
    unseen = roots[::-1]
    while unseen:
        microbatch = unseen.pop()
        yield microbatch
        unseen += reversed(microbatch.branches)


@dataclass(frozen=True)
class PeakTokens:
    """The most tokens that a rank holds at once. `a | b` is the peak over both."""

    running: int = 0  # in one micro-batch
    waiting: int = 0  # for their backward pass, beside the longest micro-batch
    kept_keys: int = 0  # of trunks, with their values and the gradients of both
    copied_keys: int = 0  # each micro-batch attends to a copy of the kept keys that it sees
    forks: int = 0  # in trunks: a recurrent layer keeps its state at each, and the state's gradient

    def __or__(self, other: "PeakTokens") -> "PeakTokens":
        running = max(self.running, other.running)
        at_once = max(self.running + self.waiting, other.running + other.waiting)
        kept_keys = max(self.kept_keys, other.kept_keys)
        copied_keys = max(self.copied_keys, other.copied_keys)
        forks = max(self.forks, other.forks)
        return PeakTokens(running, at_once - running, kept_keys, copied_keys, forks)


def peak_tokens(roots: list[Microbatch]) -> PeakTokens:
    peak = PeakTokens()
    unseen = [(root, PeakTokens()) for root in roots]  # each with what the trunks above it hold
    while unseen:
        microbatch, above = unseen.pop()
        here = PeakTokens(
            running=microbatch.tokens,
            waiting=above.waiting + above.running,
            kept_keys=above.kept_keys + microbatch.trunk,
            copied_keys=above.copied_keys + microbatch.depth,
            forks=above.forks + len(microbatch.forks),
        )
        peak |= here
        unseen += [(branch, here) for branch in microbatch.branches]
    return peak


def keeping_trunks(subtrees: list[Subtree], size: int) -> list[Microbatch]:
    """Covers each token once, in micro-batches of about `size`. A segment is never split."""
    roots: list[Microbatch] = []
    # Each entry is a list of micro-batches to fill, with the subtrees that it is to cover.
    unfilled = [(roots, *_large_and_small(subtrees, size, taken=0))]
    while unfilled:
        siblings, large, groups = unfilled.pop()
        for subtree in large:
            if subtree.branches:
                trunk, large_below, groups_below = _trunk_microbatch(subtree, size)
                siblings.append(trunk)
                unfilled.append((trunk.branches, large_below, groups_below))
            else:
                siblings.append(_leaf_microbatch([subtree]))
        siblings += [_leaf_microbatch(group) for group in groups if group]
    return roots


def _large_and_small(
    subtrees: list[Subtree], size: int, taken: int
) -> tuple[list[Subtree], list[list[Subtree]]]:
    """Returns the large subtrees, and even groups of the rest. Group 0 starts at `taken` tokens."""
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


def _leaf_microbatch(subtrees: list[Subtree]) -> Microbatch:
    """Returns one micro-batch of entire subtrees. The deepest sees most of their common trunk."""
    deepest = max(subtrees, key=lambda subtree: subtree.start)
    return Microbatch(
        samples=[sample for subtree in subtrees for sample in subtree.samples()],
        tokens=sum(subtree.tokens for subtree in subtrees),
        along=deepest.through,
        depth=deepest.start,
    )


def _trunk_microbatch(
    root: Subtree, size: int
) -> tuple[Microbatch, list[Subtree], list[list[Subtree]]]:
    """Returns a trunk's micro-batch, and the large subtrees and groups that branch off it.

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
    forks = set()
    for branch in branches:
        if branch in beside:
            samples += branch.samples()
        else:  # for their targets in the trunk
            samples += [(number, branch.start) for number, _ in branch.samples()]
            forks.add(branch.start)
    tokens = trunk + sum(branch.tokens for branch in beside)
    microbatch = Microbatch(samples, tokens, last.through, root.start, trunk, sorted(forks))
    return microbatch, large, groups


@dataclass
class _Bin:
    samples: list[tuple[int, int]] = field(default_factory=list)
    tokens: int = 0
    targets: int = 0
    shared: int = 0  # the prefix that its last sample shares with the one being placed


def repeating_trunks(samples: SortedSamples, room: int, most_targets: float) -> list[Microbatch]:
    """Packs whole samples into micro-batches of up to `room` tokens. A longer sample runs alone."""
    bins: list[_Bin] = []
    columns = samples.numbers, samples.lengths, samples.shared, samples.targets
    for number, length, shared, targets in np.stack(columns, axis=1).tolist():
        fitting = []
        for candidate in bins[-_OPEN_MICROBATCHES:]:
            candidate.shared = min(candidate.shared, shared)
            has_room = candidate.tokens + length - candidate.shared <= room
            if has_room and candidate.targets + targets <= most_targets:
                fitting.append(candidate)
        if not fitting:
            bins.append(_Bin())
        chosen = max(fitting or bins[-1:], key=lambda candidate: candidate.shared)
        chosen.samples.append((number, length))
        chosen.tokens += length - chosen.shared
        chosen.targets += targets
        chosen.shared = length
    bins.sort(key=lambda candidate: -candidate.tokens)
    return [Microbatch(candidate.samples, candidate.tokens) for candidate in bins]


def in_lockstep(by_rank: list[list[Microbatch]]) -> list[list[Microbatch]]:
    """Adds empty micro-batches until every rank runs forward and backward in the same order."""
    padded: list[list[Microbatch]] = [[] for _ in by_rank]
    unfilled = [(padded, by_rank)]  # for each rank, a list to fill and what goes in it
    while unfilled:
        siblings, originals = unfilled.pop()
        for together in zip_longest(*originals, fillvalue=Microbatch()):
            copies = [replace(each, branches=[]) for each in together]
            for of_rank, copy in zip(siblings, copies, strict=True):
                of_rank.append(copy)
            unfilled.append(
                ([each.branches for each in copies], [each.branches for each in together])
            )
    return padded
