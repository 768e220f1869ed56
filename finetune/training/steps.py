"""The run's steps, each read and cut into passes while the one before it trains."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from finetune.batching.scheduler import Passes
from finetune.data.packing import Pack
from finetune.training.job import Job


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    packs: list[Pack]  # of all ranks
    passes: Passes
    epoch: float  # how much of the data has been seen, this step included


def prefetched_steps(job: Job, data_rank: int, done: int) -> Iterator[Step]:
    steps = _steps(job, data_rank, done)
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, steps, None)
        while step := upcoming.result():
            upcoming = reader.submit(next, steps, None)
            yield step


def _steps(job: Job, data_rank: int, done: int) -> Iterator[Step]:
    epoch_tokens = sum(part.tokens for part in job.data.train)
    seen = 0
    for number, packs in enumerate(job.data.step_packs(job.packs_per_step), 1):
        seen += sum(pack.tokens for pack in packs)
        if number > done:
            passes = job.workload.cutter.passes(packs, data_rank)
            yield Step(number, packs, passes, epoch=seen / epoch_tokens)
