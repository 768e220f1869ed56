"""Cuts a step into passes, and deals them to the data-parallel ranks. All of it is host work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from finetune.data.packing import Pack
from finetune.parallel.trees.cutting import (
    Cut,
    Load,
    in_lockstep,
    in_order,
    keeping_trunks,
    load_of,
    repeating_trunks,
)
from finetune.parallel.trees.dealing import deal_tree, path_cost
from finetune.parallel.trees.prefixes import SortedSamples, subtrees
from model.batch import Batch, Sample, forest
from model.objective import Counts

_WORTH_LEAVING_PACKS = 0.98  # of their tokens: a tree that saves less only makes more passes


@dataclass(frozen=True)
class Trunk:
    """A pass that later ones branch from."""

    tokens: int  # its first so many
    last_branch: int  # the number of the last pass before its own backward pass


@dataclass(frozen=True)
class Passes:
    batches: list[Batch]  # this rank's
    trunks: dict[int, Trunk] = field(default_factory=dict)  # by the number of their batch
    # What each pass holds: the first data rank's passes, then the next's.
    packs: list[list[Pack]] = field(default_factory=list)
    first: int = 0  # where this rank's are among those
    # The work in this rank's batches. A token attends to its ancestors, and to itself.
    computed_tokens: int = 0
    attended_pairs: int = 0
    # In each of this rank's batches: the samples' numbers in the step, and any pairs' digests.
    samples: list[list[int]] = field(default_factory=list)
    pairs: list[list[int]] = field(default_factory=list)


def _always(load: Load) -> bool:
    return True


@dataclass(frozen=True)
class Cutter:
    ranks: int
    size: int  # of a pass that runs at full speed
    room: int  # for a pass that repeats its trunk
    packs_a_rank: int | None = None  # a rank keeps whole packs. None deals the step's tree.
    keeps_packs: bool = False  # and each of them is a pass
    shares: bool = True
    keeps_trunks: bool = False
    one_sample_each: bool = False
    most_targets: float = math.inf  # in a pass
    lockstep: bool = True  # ranks share collectives within a pass
    multiple: int = 1  # of a rank's passes
    fits: Callable[[Load], bool] = _always  # a rank whose trunks don't, repeats them

    def cuts(self, packs: list[Pack], samples: list[Sample]) -> list[list[Cut]]:
        """For each rank. `samples` are those of `packs`."""
        by_rank = self._by_rank(packs, samples)
        for cuts in by_rank:
            count = max(math.ceil(len(cuts) / self.multiple), 1) * self.multiple
            cuts += [Cut()] * (count - len(cuts))
        if self.lockstep:
            return in_lockstep(by_rank)
        return by_rank

    def _by_rank(self, packs: list[Pack], samples: list[Sample]) -> list[list[Cut]]:
        if self.packs_a_rank is None or self.one_sample_each:
            hands = deal_tree(SortedSamples.of(samples, self.shares), self.ranks)
            return [self._cut_tree(hand) for hand in hands]
        return [self._cut_packs(hand, samples) for hand in self._deal_packs(packs)]

    def _deal_packs(self, packs: list[Pack]) -> list[list[range]]:
        """Ranks may wait for each other at each pass, so like goes with like."""
        assert self.packs_a_rank
        stops = np.cumsum([len(pack.rows) for pack in packs]).tolist()
        costs = [path_cost(pack.column("length")).sum() for pack in packs]
        order = sorted(range(len(packs)), key=lambda index: -costs[index])
        hands: list[list[range]] = [[] for _ in range(self.ranks)]
        for slot in range(self.packs_a_rank):
            for rank, hand in enumerate(hands):
                # Back and forth, so that no rank always gets the largest of a round.
                turn = rank if slot % 2 == 0 else self.ranks - 1 - rank
                pick = slot * self.ranks + turn
                numbers = range(0)
                if pick < len(order):
                    index = order[pick]
                    numbers = range(stops[index] - len(packs[index].rows), stops[index])
                hand.append(numbers)
        return hands

    def _as_packs(self, hand: Sequence[Sequence[int]], samples: list[Sample]) -> list[Cut]:
        """A pass for each group of samples."""
        cuts = []
        for numbers in hand:
            whole = [(number, len(samples[number][0]) - 1) for number in numbers]
            cuts.append(Cut(whole, self._sorted(list(numbers), samples).tokens))
        return cuts

    def _cut_packs(self, hand: list[range], samples: list[Sample]) -> list[Cut]:
        as_packs = self._as_packs(hand, samples)
        if self.keeps_packs or len(hand) == 1:
            return as_packs
        as_tree = self._cut_tree(self._sorted([n for numbers in hand for n in numbers], samples))
        if computed_tokens(as_tree) < _WORTH_LEAVING_PACKS * computed_tokens(as_packs):
            return as_tree
        return as_packs

    def _sorted(self, numbers: list[int], samples: list[Sample]) -> SortedSamples:
        own = SortedSamples.of([samples[number] for number in numbers], self.shares)
        return replace(own, numbers=np.array(numbers, dtype=np.int64)[own.numbers])

    def _cut_tree(self, samples: SortedSamples) -> list[Cut]:
        if self.one_sample_each:
            return repeating_trunks(samples, room=0, most_targets=0)
        if self.keeps_trunks:
            cuts = keeping_trunks(subtrees(samples), self.size)
            if self.fits(load_of(cuts)):
                return cuts
        room = self.room
        if not samples.shared.any() and self.most_targets == math.inf:
            room = min(room, self.size)  # a longer pass would save nothing
        return repeating_trunks(samples, room, self.most_targets)

    def passes(self, packs: list[Pack], rank: int) -> Passes:
        return self._passes(packs, samples_of(packs), rank)

    def _passes(self, packs: list[Pack], samples: list[Sample], rank: int) -> Passes:
        by_rank = [list(in_order(cuts)) for cuts in self.cuts(packs, samples)]
        own = passes_of(by_rank[rank], samples, self.shares)
        owners = np.repeat(np.arange(len(packs)), [len(pack.rows) for pack in packs])
        rows = np.concatenate([pack.rows for pack in packs])
        held = []
        for cut in (cut for cuts in by_rank for cut in cuts):
            numbers = np.array([number for number, _ in cut.samples], dtype=np.int64)
            parts = []
            for owner in np.unique(owners[numbers]).tolist():
                parts.append(replace(packs[owner], rows=rows[numbers[owners[numbers] == owner]]))
            held.append(parts)
        return replace(own, packs=held, first=sum(len(cuts) for cuts in by_rank[:rank]))


def passes_of(cuts: list[Cut], samples: list[Sample], share: bool) -> Passes:
    """`cuts` are one rank's, in order."""
    batches = [_batch(cut, samples, share) for cut in cuts]
    trunks = {}
    for number, cut in enumerate(cuts):
        if cut.branches:
            trunks[number] = Trunk(cut.trunk, number + sum(1 for _ in in_order(cut.branches)))
    real = [batch for batch, cut in zip(batches, cuts, strict=True) if cut.samples]
    return Passes(
        batches,
        trunks,
        computed_tokens=sum(len(batch) for batch in real),
        attended_pairs=sum(int((batch.positions.numpy() + 1).sum()) for batch in real),
        samples=[[number for number, _ in cut.samples] for cut in cuts],
    )


def _batch(cut: Cut, samples: list[Sample], share: bool) -> Batch:
    pieces = []
    for number, length in cut.samples:
        ids, is_target = samples[number]
        pieces.append((ids[: length + 1], is_target[: length + 1]))
    if not cut.depth and not cut.trunk:
        return forest(pieces, share)
    stem = samples[cut.along][0][: cut.depth + cut.trunk]
    # The backward pass starts from the targets, and must reach every block of a trunk.
    return forest(pieces, share, stem).behind(cut.depth).with_blank_target(max(cut.trunk - 1, 0))


def computed_tokens(cuts: list[Cut]) -> int:
    return sum(cut.tokens for cut in in_order(cuts))


def samples_of(packs: list[Pack]) -> list[Sample]:
    return [sample for pack in packs for sample in pack.samples()]


def counts_of(packs: list[Pack]) -> Counts:
    samples = sum(len(pack.rows) for pack in packs)
    targets = sum(pack.targets for pack in packs)
    pairs = sum(len(pack.records()) for pack in packs if pack.has_pairs)
    return Counts(samples, targets, pairs)
