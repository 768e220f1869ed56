"""Ranks as threads of this process, so that the proof needs no process group."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from model.hf.stock import Unsupported
from model.kernels.compiling import unaliased
from model.ranks import RankGroup


class _Abandoned(Unsupported):
    """Another rank has ended without joining a collective."""


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: "_ThreadRanks") -> Tensor:
        ctx.ranks = ranks
        return unaliased(ranks.send_and_receive(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.ranks.send_and_receive(grad), None


class _ThreadRanks(RankGroup):
    """Has the collectives that a network needs. A thread runs only while it holds `turn`."""

    def __init__(self, rank: int, mail: list[list[SimpleQueue[Tensor | None]]], turn: Lock) -> None:
        self.rank = rank
        self.size = len(mail)
        self.outboxes = mail[rank]
        self.inboxes = [outboxes[rank] for outboxes in mail]
        self.turn = turn

    def stack(self, values: Tensor) -> Tensor:
        return self.all_to_all(values.expand(self.size, *values.shape))

    def all_to_all(self, x: Tensor) -> Tensor:
        return _AllToAll.apply(x, self)

    def send_and_receive(self, x: Tensor) -> Tensor:
        for outbox, part in zip(self.outboxes, x.chunk(self.size), strict=True):
            outbox.put(part.clone())
        self.turn.release()
        parts = [inbox.get() for inbox in self.inboxes]
        self.turn.acquire()
        received = [part for part in parts if part is not None]
        if len(received) < self.size:
            raise _Abandoned("its ranks would not run the same collectives")
        return torch.cat(received)

    def run(self, work: Callable[[RankGroup], None]) -> None:
        with self.turn:
            try:
                work(self)
            finally:
                for outbox in self.outboxes:
                    outbox.put(None)


def run_on_ranks(size: int, work: Callable[[RankGroup], None]) -> None:
    """Runs `work` on so many ranks, and raises what any of them raised."""
    mail: list[list[SimpleQueue[Tensor | None]]]
    mail = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
    turn = Lock()
    with ThreadPoolExecutor(size) as threads:
        runs = [threads.submit(_ThreadRanks(rank, mail, turn).run, work) for rank in range(size)]
    errors = [error for run in runs if (error := run.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, _Abandoned))
