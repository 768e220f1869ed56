"""Cuts a step into passes, and deals them to the ranks."""

from finetune.data.packing import Pack


def deal(packs: list[Pack], ranks: int, rank: int, slots: int) -> list[int | None]:
    """Which of a step's packs `rank` takes. Ranks wait for each other at every microbatch, so like goes with like."""
    costs = [
        (lengths := pack.column("length").astype(float)).sum() + (lengths**2).sum() / 16384
        for pack in packs
    ]
    order = sorted(range(len(packs)), key=lambda index: -costs[index])
    picks = (slot * ranks + (rank if slot % 2 == 0 else ranks - 1 - rank) for slot in range(slots))
    return [order[pick] if pick < len(order) else None for pick in picks]
