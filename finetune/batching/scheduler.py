"""Schedules a step as micro-batches on the data-parallel ranks. All of it is host work."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from finetune.batching.prefix_tree import (
    Microbatch,
    PeakTokens,
    SortedSamples,
    in_lockstep,
    in_order,
    keeping_trunks,
    peak_tokens,
    repeating_trunks,
    subtrees,
)
from finetune.errors import UserError
from model.batch import Batch, forest
from model.sample import Sample, common_prefix

# At this length, a sample's attention is taken to cost as much as its projections.
_ATTENTION_BREAK_EVEN = 16384
_BISECTIONS = 16
_MAX_TREE_TO_PACKS_RATIO = 0.98  # in tokens: a tree that saves less only adds micro-batches
_MAX_SIZE_IN_PREFIXES = 8  # a longer micro-batch would save little more of a shared prefix


def _path_cost(lengths: np.ndarray) -> np.ndarray:
    return lengths + lengths.astype(float) ** 2 / _ATTENTION_BREAK_EVEN


def _added_costs(samples: SortedSamples) -> np.ndarray:
    """Returns what each sample costs a rank that already has the one before it."""
    return _path_cost(samples.lengths) - _path_cost(samples.shared)


def assign_tree(samples: SortedSamples, ranks: int) -> list[SortedSamples]:
    """Assigns samples to ranks in whichever of two ways gives the busiest rank least work.

    Neighbours share most, but a few long samples balance better apart.
    """
    if ranks == 1:
        return [samples]
    assignments = [
        [samples.take(places) for places in assign(samples, ranks)]
        for assign in (_assign_contiguous, _assign_costliest_first)
    ]
    return min(assignments, key=lambda trees: max(_added_costs(tree).sum() for tree in trees))


def _assign_contiguous(samples: SortedSamples, ranks: int) -> list[list[int]]:
    """Gives each rank consecutive samples, bisecting for the lowest cost limit that covers all."""
    alone = _path_cost(samples.lengths)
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
    for _ in range(_BISECTIONS):
        limit = (too_low + enough) / 2
        if bounds_within(limit)[-1] == len(samples):
            enough = limit
        else:
            too_low = limit
    return [list(range(first, stop)) for first, stop in itertools.pairwise(bounds_within(enough))]


def _assign_costliest_first(samples: SortedSamples, ranks: int) -> list[list[int]]:
    """Gives each sample to the least loaded rank. A prefix common to all of them costs nothing."""
    common = samples.shared[1:].min(initial=samples.lengths[0], keepdims=True)
    costs = _path_cost(samples.lengths) - _path_cost(common)
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for place in (-costs).argsort(kind="stable").tolist():
        load, rank = loads[0]
        by_rank[rank].append(place)
        heapq.heapreplace(loads, (load + costs[place], rank))
    return [sorted(places) for places in by_rank]


@dataclass(frozen=True)
class Trunk:
    """A micro-batch's shared prefix, which later micro-batches attend to."""

    tokens: int  # its length: it is the start of the micro-batch
    last_branch: int  # the number of the last micro-batch that runs before its backward pass
    forks: Sequence[int] = ()  # the positions at which those leave it


@dataclass(frozen=True)
class BatchSchedule:
    """One data-parallel rank's micro-batches of a step, in the order in which they run."""

    batches: list[Batch]
    trunks: dict[int, Trunk] = field(default_factory=dict)  # by the number of their batch
    # The samples' numbers in each micro-batch of the step: the first rank's, then the next's.
    samples: list[list[int]] = field(default_factory=list)
    first: int = 0  # where this rank's micro-batches begin among those
    # The work in this rank's batches. A token attends to its ancestors, and to itself.
    computed_tokens: int = 0
    attended_pairs: int = 0

    def trunk_of(self, number: int) -> Trunk:
        return self.trunks.get(number, Trunk(tokens=0, last_branch=number))

    @property
    def local_samples(self) -> list[list[int]]:
        return self.samples[self.first : self.first + len(self.batches)]


@dataclass(frozen=True)
class Scheduler:
    """Splits a step's samples across the data-parallel ranks, and into micro-batches."""

    ranks: int
    size: int  # the tokens to aim for: enough for a micro-batch to run at full speed
    room: int  # the limit on the tokens of a micro-batch that repeats its prefix
    packs_per_rank: int | None = None  # a rank takes whole packs. With None, a part of the tree.
    keeps_packs: bool = False  # each pack is a micro-batch, even where a tree would compute less
    shares: bool = True  # a common prefix is computed once
    keeps_trunks: bool = False  # also across micro-batches, which otherwise repeat it
    one_sample_each: bool = False  # for a model that is not exact on packed samples
    most_targets: float = math.inf  # in a micro-batch
    lockstep: bool = True  # ranks share collectives within a micro-batch
    multiple: int = 1  # a rank's number of micro-batches is a multiple of this
    fits: Callable[[PeakTokens], bool] | None = None  # a rank whose trunks do not fit repeats them

    def schedule(
        self, samples: list[Sample], rank: int, pack_sizes: Sequence[int] = ()
    ) -> BatchSchedule:
        """Builds one rank's batches. `pack_sizes` counts the samples of each pack, if any."""
        by_rank = [list(in_order(roots)) for roots in self.microbatches(samples, pack_sizes)]
        numbers = [microbatch.numbers for microbatches in by_rank for microbatch in microbatches]
        schedule = schedule_of(by_rank[rank], samples, self.shares)
        return replace(schedule, samples=numbers, first=sum(map(len, by_rank[:rank])))

    def microbatches(
        self, samples: list[Sample], pack_sizes: Sequence[int] = ()
    ) -> list[list[Microbatch]]:
        """Returns each rank's micro-batches, with empty ones where a rank has too few."""
        by_rank: list[list[Microbatch]]
        if not samples:
            by_rank = [[] for _ in range(self.ranks)]
        elif self.packs_per_rank and pack_sizes and not self.one_sample_each:
            assigned = self._assign_packs(samples, pack_sizes)
            by_rank = [self._split_packs(packs, samples) for packs in assigned]
        elif samples[0].group is not None:
            if self.one_sample_each:
                raise UserError(
                    "This objective needs several samples in one micro-batch, and this model is "
                    "exact only a sample at a time. Use another model."
                )
            by_rank = self._split_groups(samples)
        else:
            trees = assign_tree(SortedSamples.of(samples, self.shares), self.ranks)
            by_rank = [self._split_tree(tree) for tree in trees]
        for microbatches in by_rank:
            count = max(math.ceil(len(microbatches) / self.multiple), 1) * self.multiple
            microbatches += [Microbatch()] * (count - len(microbatches))
        return in_lockstep(by_rank) if self.lockstep else by_rank

    def _split_tree(self, samples: SortedSamples) -> list[Microbatch]:
        if self.one_sample_each:
            return repeating_trunks(samples, room=0, most_targets=0)
        if self.keeps_trunks:
            microbatches = keeping_trunks(subtrees(samples), self.size)
            if self.fits is None or self.fits(peak_tokens(microbatches)):
                return microbatches
        room = self.room
        if not samples.shared.any() and self.most_targets == math.inf:
            room = min(room, self.size)  # a longer micro-batch would save nothing
        return repeating_trunks(samples, room, self.most_targets)

    # Steps of packs

    def _assign_packs(self, samples: list[Sample], pack_sizes: Sequence[int]) -> list[list[range]]:
        """Assigns packs to ranks by falling cost, so that those that run together are alike."""
        assert self.packs_per_rank
        bounds = itertools.accumulate(pack_sizes, initial=0)
        packs = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        costs = _path_cost(np.array([len(sample) for sample in samples]))
        packs.sort(key=lambda pack: -costs[pack.start : pack.stop].sum())
        by_rank: list[list[range]] = [[] for _ in range(self.ranks)]
        for slot in range(self.packs_per_rank):
            for rank, assigned in enumerate(by_rank):
                # Back and forth, so that no rank always gets the largest of a round.
                turn = rank if slot % 2 == 0 else self.ranks - 1 - rank
                pick = slot * self.ranks + turn
                assigned.append(packs[pick] if pick < len(packs) else range(0))
        return by_rank

    def _split_packs(self, packs: list[range], samples: list[Sample]) -> list[Microbatch]:
        """Returns a micro-batch for each pack, unless one tree of them all computes less."""
        as_packs = [self._microbatch_of(pack, samples) for pack in packs]
        if self.keeps_packs or len(packs) == 1 or samples[0].group is not None:
            return as_packs
        numbers = [number for pack in packs for number in pack]
        as_tree = self._split_tree(self._sorted(numbers, samples))
        if computed_tokens(as_tree) < _MAX_TREE_TO_PACKS_RATIO * computed_tokens(as_packs):
            return as_tree
        return as_packs

    def _microbatch_of(self, numbers: Sequence[int], samples: list[Sample]) -> Microbatch:
        lengths = [(number, len(samples[number]) - 1) for number in numbers]
        return Microbatch(lengths, self._sorted(numbers, samples).tokens)

    def _sorted(self, numbers: Sequence[int], samples: list[Sample]) -> SortedSamples:
        chosen = SortedSamples.of([samples[number] for number in numbers], self.shares)
        return replace(chosen, numbers=np.array(numbers, dtype=np.int64)[chosen.numbers])

    # Steps of groups

    def _split_groups(self, samples: list[Sample]) -> list[list[Microbatch]]:
        """Returns each rank's micro-batches, none of which splits a group."""
        members: dict[int | None, list[int]] = {}
        for number, sample in enumerate(samples):
            members.setdefault(sample.group, []).append(number)
        groups = list(members.values())
        by_rank = []
        for tree in assign_tree(self._groups_as_samples(groups, samples), self.ranks):
            room = min(
                self.room, max(self.size, _MAX_SIZE_IN_PREFIXES * tree.shared.max(initial=0))
            )
            microbatches = []
            for of_groups in replace(self, room=room, keeps_trunks=False)._split_tree(tree):
                numbers = [number for group in of_groups.numbers for number in groups[group]]
                microbatches.append(self._microbatch_of(numbers, samples))
            by_rank.append(microbatches)
        return by_rank

    def _groups_as_samples(self, groups: list[list[int]], samples: list[Sample]) -> SortedSamples:
        """Treats each group as one sample, as long as its tree, that can share only its prompt."""
        prompts = []
        lengths = []
        targets = []
        for group in groups:
            members = [samples[number] for number in group]
            inputs = [member.inputs for member in members]
            shared = min(common_prefix(inputs[0], other) for other in inputs)
            prompts.append(members[0].prefix(shared + 1))
            tree = SortedSamples.of(members, self.shares)
            lengths.append(tree.tokens)
            targets.append(tree.targets.sum())
        ordered = SortedSamples.of(prompts, self.shares)
        order = ordered.numbers
        return replace(ordered, lengths=np.array(lengths)[order], targets=np.array(targets)[order])


def schedule_of(
    microbatches: list[Microbatch], samples: list[Sample], share: bool
) -> BatchSchedule:
    """Builds the batches of one rank's micro-batches, which are given in the order they run in."""
    batches = []
    trunks = {}
    tokens = 0
    attended_pairs = 0
    for number, microbatch in enumerate(microbatches):
        batch = _batch(microbatch, samples, share)
        batches.append(batch)
        if microbatch.branches:
            branches = sum(1 for _ in in_order(microbatch.branches))
            trunks[number] = Trunk(microbatch.trunk, number + branches, microbatch.forks)
        if microbatch.samples:
            tokens += len(batch)
            attended_pairs += int((batch.positions.numpy() + 1).sum())
    numbers = [microbatch.numbers for microbatch in microbatches]
    return BatchSchedule(batches, trunks, numbers, 0, tokens, attended_pairs)


def _batch(microbatch: Microbatch, samples: list[Sample], share: bool) -> Batch:
    pieces = [samples[number].prefix(length + 1) for number, length in microbatch.samples]
    depth, trunk = microbatch.depth, microbatch.trunk
    if not depth and not trunk:
        return forest(pieces, share)
    stem = samples[microbatch.along].inputs[: depth + trunk]
    # The backward pass starts from the targets, and must reach every block of a trunk.
    return forest(pieces, share, stem).without_trunk(depth).with_blank_target(max(trunk - 1, 0))


def computed_tokens(microbatches: list[Microbatch]) -> int:
    return sum(microbatch.tokens for microbatch in in_order(microbatches))
