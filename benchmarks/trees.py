"""How long one rank takes to schedule a step's micro-batches, as steps grow."""

import time

import numpy as np

from finetune.batching.scheduler import Scheduler
from model.sample import Sample

_RANKS = 8
_TRUNK = 4000
_TURNS = 8
_TURN = 150  # tokens


def _conversations(count: int) -> list[Sample]:
    """Behind one tool list, with a sample for each turn."""
    random = np.random.default_rng(0)
    samples = []
    for _ in range(count):
        history = np.arange(_TRUNK)
        for _ in range(_TURNS):
            ids = np.r_[history, random.integers(0, 10**5, _TURN)]
            samples.append(Sample(ids, np.arange(len(ids)) >= len(history)))
            history = np.r_[history, random.integers(0, 10**5, _TURN)]
    return samples


def main() -> None:
    scheduler = Scheduler(_RANKS, size=2048, room=8192, keeps_trunks=True)
    for records in (32, 320, 3200):
        samples = _conversations(records)
        start = time.perf_counter()
        schedule = scheduler.schedule(samples, rank=0)
        milliseconds = 1000 * (time.perf_counter() - start)
        tokens = sum(map(len, samples))
        print(
            f"{records:,} records, {tokens:,} tokens: {milliseconds:,.0f} ms "
            f"for a rank's {schedule.computed_tokens:,} computed tokens"
        )


if __name__ == "__main__":
    main()
