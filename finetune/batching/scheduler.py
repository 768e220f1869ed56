"""Schedules a step as micro-batches on the data-parallel ranks. All of it is host work."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from finetune.batching.prefix_tree import (
    Cut,
    Load,
    SortedSamples,
    in_lockstep,
    in_order,
    keeping_trunks,
    load_of,
    repeating_trunks,
    subtrees,
)
from finetune.data.encoding import REJECTED
from finetune.data.packing import Pack
from model.batch import Batch, Sample, common_prefix, forest
from model.objective import Counts

# At this length, a sample's attention is taken to cost as much as its projections.
_ATTENTION_BREAK_EVEN = 16384
_HALVINGS = 16


def path_cost(lengths: np.ndarray) -> np.ndarray:
    return lengths + lengths.astype(float) ** 2 / _ATTENTION_BREAK_EVEN


def _added_costs(samples: SortedSamples) -> np.ndarray:
    """Of each sample, to a rank that has the one before it."""
    return path_cost(samples.lengths) - path_cost(samples.shared)


def deal_tree(samples: SortedSamples, ranks: int) -> list[SortedSamples]:
    """Neighbours share most, but a few long samples balance better apart. So both are tried."""
    if ranks == 1:
        return [samples]
    deals = []
    for hands in (_in_stretches(samples, ranks), _dearest_first(samples, ranks)):
        deals.append([samples.take(places) for places in hands])
    return min(deals, key=lambda deal: max(_added_costs(hand).sum() for hand in deal))


def _in_stretches(samples: SortedSamples, ranks: int) -> list[list[int]]:
    alone = path_cost(samples.lengths)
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
    for _ in range(_HALVINGS):
        limit = (too_low + enough) / 2
        if bounds_within(limit)[-1] == len(samples):
            enough = limit
        else:
            too_low = limit
    bounds = bounds_within(enough)
    return [list(range(first, stop)) for first, stop in zip(bounds, bounds[1:], strict=False)]


def _dearest_first(samples: SortedSamples, ranks: int) -> list[list[int]]:
    """Each to the rank with least so far. What all samples share, every rank computes anyway."""
    common = samples.shared[1:].min(initial=samples.lengths[0], keepdims=True)
    costs = path_cost(samples.lengths) - path_cost(common)
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for place in (-costs).argsort(kind="stable").tolist():
        load, rank = loads[0]
        hands[rank].append(place)
        heapq.heapreplace(loads, (load + costs[place], rank))
    return [sorted(hand) for hand in hands]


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


# By a pair's digest, the summed log-probabilities of its chosen and its rejected answer.
Reference = Mapping[int, tuple[float, float]]

_PASS_OVER_PREFIX = 8  # a longer pass repeats less of a prefix, but little is left to save


def _pairs_in(packs: list[Pack]) -> list[range]:
    """Returns the numbers of each pair's samples in the step. The chosen side's come first."""
    pairs = []
    first = 0
    for pack in packs:
        pairs += [range(first + own.start, first + own.stop) for own in pack.records()]
        first += len(pack.rows)
    return pairs


@dataclass(frozen=True)
class PairCutter(Cutter):
    reference: Reference = field(default_factory=dict)
    trains_prompts: bool = False  # each pair's prompt is a target too, on its chosen side

    def _by_rank(self, packs: list[Pack], samples: list[Sample]) -> list[list[Cut]]:
        if self.packs_a_rank is not None:
            return [self._as_packs(hand, samples) for hand in self._deal_packs(packs)]
        pairs = _pairs_in(packs)
        by_rank = []
        for hand in deal_tree(self._as_samples(pairs, samples), self.ranks):
            worthwhile = max(self.size, _PASS_OVER_PREFIX * hand.shared.max(initial=0))
            cuts = replace(self, room=min(self.room, worthwhile))._cut_tree(hand)
            numbers = [[n for pair, _ in cut.samples for n in pairs[pair]] for cut in cuts]
            by_rank.append(self._as_packs(numbers, samples))
        return by_rank

    def _as_samples(self, pairs: list[range], samples: list[Sample]) -> SortedSamples:
        """Each pair as one sample, as long as its tree, that can share only its own prompt."""
        prompts = []
        lengths = []
        targets = []
        for pair in pairs:
            own = [samples[number] for number in pair]
            ids, is_target = own[0]
            length = min(common_prefix(ids[:-1], other[:-1]) for other, _ in own)
            prompts.append((ids[: length + 1], is_target[: length + 1]))
            tree = SortedSamples.of(own, self.shares)
            lengths.append(tree.tokens)
            targets.append(tree.targets.sum())
        ordered = SortedSamples.of(prompts, self.shares)
        order = ordered.numbers
        return replace(ordered, lengths=np.array(lengths)[order], targets=np.array(targets)[order])

    def passes(self, packs: list[Pack], rank: int) -> Passes:
        samples = samples_of(packs)
        prompt_lengths = self._mark_prompts(packs, samples)
        passes = self._passes(packs, samples, rank)
        digests = np.concatenate([pack.column("digest") for pack in packs]).tolist()
        is_rejected = np.concatenate([pack.column("side") == REJECTED for pack in packs]).tolist()
        # By position, since a step that spans two epochs may hold the same pair twice.
        owners = [number for number, pair in enumerate(_pairs_in(packs)) for _ in pair]
        batches = []
        pairs_by_batch = []
        for batch, numbers in zip(passes.batches, passes.samples, strict=True):
            own_digests: list[int] = []
            sides: list[int] = []
            for _, pair in itertools.groupby(numbers, lambda number: owners[number]):
                members = list(pair)
                sides += [2 * len(own_digests) + is_rejected[number] for number in members]
                own_digests.append(digests[members[0]])
            if self.trains_prompts:
                lengths = torch.tensor([prompt_lengths[number] for number in numbers] or [0])
                in_prompt = batch.positions[batch.target_index] + 1 < lengths[batch.target_sample]
                batch = replace(batch, target_in_prompt=in_prompt.float())
            batches.append(self._by_side(batch, sides, own_digests))
            pairs_by_batch.append(own_digests)
        return replace(passes, batches=batches, pairs=pairs_by_batch)

    def _mark_prompts(self, packs: list[Pack], samples: list[Sample]) -> list[int]:
        """Makes targets of the prompts that are trained, and returns their length by sample."""
        lengths = [0] * len(samples)
        for pair in _pairs_in(packs) if self.trains_prompts else ():
            ids, is_target = samples[pair.start]
            lengths[pair.start] = int(is_target.argmax())
            is_target = is_target.copy()
            is_target[1 : lengths[pair.start]] = True
            samples[pair.start] = ids, is_target
        return lengths

    def _by_side(self, batch: Batch, sides: list[int], digests: list[int]) -> Batch:
        """Its samples become the pairs' sides, each of which may have been several."""
        if not digests:
            return replace(batch, sample_reference=torch.zeros_like(batch.sample_weight))
        # A pair lacks one while the reference is being computed, and for objectives without any.
        reference = [self.reference[digest] if self.reference else (0.0, 0.0) for digest in digests]
        return replace(
            batch,
            target_sample=torch.tensor(sides)[batch.target_sample],
            sample_weight=torch.ones(2 * len(digests)),
            sample_reference=torch.tensor(reference).flatten(),
        )
