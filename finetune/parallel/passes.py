"""Cuts a step into passes, and deals them to the data-parallel ranks."""

from dataclasses import dataclass, replace

from finetune.data.packing import Pack
from model.batch import Batch, forest
from model.objective import Counts

# At this length, a sample's attention is taken to cost as much as its projections.
_ATTENTION_BREAK_EVEN = 16384


@dataclass(frozen=True)
class Passes:
    """Every rank runs as many, since they share collectives. A spare one is empty."""

    batches: list[Batch]  # this rank's
    packs: list[Pack | None]  # what each pass holds: the first data rank's passes, then the next's
    # The work in this rank's batches. A token attends to its ancestors, and to itself.
    computed_tokens: int = 0
    attended_pairs: int = 0


def _cost(pack: Pack) -> float:
    lengths = pack.column("length").astype(float)
    return lengths.sum() + (lengths**2).sum() / _ATTENTION_BREAK_EVEN


def deal(packs: list[Pack], ranks: int, rank: int, slots: int) -> list[int | None]:
    """Which packs `rank` takes. Ranks wait for each other at each pass, so like goes with like."""
    order = sorted(range(len(packs)), key=lambda index: -_cost(packs[index]))
    dealt: list[int | None] = []
    for slot in range(slots):
        # Back and forth, so that no rank always gets the largest of a round.
        turn = rank if slot % 2 == 0 else ranks - 1 - rank
        pick = slot * ranks + turn
        dealt.append(order[pick] if pick < len(order) else None)
    return dealt


def cut(packs: list[Pack], ranks: int, rank: int, slots: int, share_prefixes: bool) -> Passes:
    """Each pack is one pass. Each data-parallel rank has `slots` of them, its microbatches."""
    dealt: list[Pack | None] = []
    for other in range(ranks):
        for index in deal(packs, ranks, other, slots):
            dealt.append(None if index is None else packs[index])
    batches = []
    for pack in dealt[rank * slots : (rank + 1) * slots]:
        samples = [] if pack is None else pack.samples()
        batches.append(forest(samples, share_prefixes))
    return Passes(
        batches,
        packs=dealt,
        computed_tokens=sum(len(batch) for batch in batches),
        attended_pairs=sum(int((batch.positions.numpy() + 1).sum()) for batch in batches),
    )


def one_sample_each(packs: list[Pack]) -> list[Pack]:
    singles = []
    for pack in packs:
        singles += [replace(pack, rows=rows) for rows in pack.rows[:, None]]
    return singles


def counts_of(packs: list[Pack]) -> Counts:
    samples = sum(len(pack.rows) for pack in packs)
    targets = sum(pack.targets for pack in packs)
    return Counts(samples, targets)
