"""The run's steps, each read and cut into passes while the one before it trains."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from finetune.data.dataset import Dataset
from finetune.data.packing import Pack
from finetune.parallel.engine import Engine
from finetune.parallel.passes import Passes


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    packs: list[Pack]  # of all ranks
    passes: Passes
    epoch: float  # how much of the data has been seen, this step included


def prefetched_steps(data: Dataset, engine: Engine, done: int, last: int) -> Iterator[Step]:
    steps = _steps(data, engine, done, last)
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, steps, None)
        while step := upcoming.result():
            upcoming = reader.submit(next, steps, None)
            yield step


def _steps(data: Dataset, engine: Engine, done: int, last: int) -> Iterator[Step]:
    stream = data.packs()
    epoch_tokens = sum(part.tokens for part in data.train)
    seen = sum(pack.tokens for pack in itertools.islice(stream, done * engine.packs_per_step))
    for number in range(done + 1, last + 1):
        packs = list(itertools.islice(stream, engine.packs_per_step))
        seen += sum(pack.tokens for pack in packs)
        yield Step(number, packs, engine.cut(packs), epoch=seen / epoch_tokens)
