"""Cuts steps of preference pairs, each of which stays whole: in one pass, on one data rank."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from finetune.data.encoding import REJECTED
from finetune.data.packing import Pack
from finetune.parallel.passes import Cutter, Passes, samples_of
from finetune.parallel.trees.cutting import Cut
from finetune.parallel.trees.dealing import deal_tree
from finetune.parallel.trees.prefixes import SortedSamples
from model.batch import Batch, Sample, common_prefix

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
