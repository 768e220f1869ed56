"""Runs a command alone, or as one of torchrun's ranks. Alone, it does not import torch."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from finetune.errors import Failure, start_logging

if TYPE_CHECKING:
    from torch.distributed import Store

Handler = Callable[[int, FrameType | None], None]

SIGNAL_STATUS = 128  # plus the signal's number, as in a shell
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_failure_hooks: list[Callable[[Failure], None]] = []


@contextmanager
def before_abrupt_exit(record: Callable[[Failure], None]) -> Iterator[None]:
    """Calls `record` if another rank's failure ends this one, which raises no exception here."""
    _failure_hooks.append(record)
    try:
        yield
    finally:
        _failure_hooks.remove(record)


def _run_failure_hooks(failure: Failure) -> None:
    for record in list(_failure_hooks):
        record(failure)


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Handler) -> Iterator[None]:
    """Handles these signals within the block, if this is the main thread. No other one can."""
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():
        earlier_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in earlier_handlers.items():
            signal.signal(number, earlier)


def handling_stop_signals(handler: Handler) -> AbstractContextManager[None]:
    """Handles the stop signals within a `with` block, except SIGHUP under nohup."""
    numbers = list(_STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    return _handling(numbers, handler)


def before_fatal_signal(record: Callable[[int], None]) -> AbstractContextManager[None]:
    """Calls `record` on a stop signal that has no other handler, before it ends the process."""
    pid = os.getpid()

    def handler(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() == pid:  # and not a forked worker
            record(number)
        signal.raise_signal(number)

    fatal = [number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    return _handling(fatal, handler)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def on_torchruns_ranks(work: Callable[["Store | None"], int]) -> int:
    """Runs `work` on every rank only under torchrun: a job's shell may set RANK for training."""
    if under_torchrun():
        return on_every_rank(work)
    return work(None)


def on_every_rank(work: Callable[["Store | None"], int], interrupted: str = "Interrupted.") -> int:
    """Runs `work` with the ranks' store, or None if alone, and returns its exit status."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return work(None)

    from finetune.backends.peers import Peers

    peers = Peers(before_exit=_run_failure_hooks)
    start_logging(speak=peers.rank == 0)
    try:
        status = work(peers.store)
    except KeyboardInterrupt:
        peers.fail(Failure("interrupted", interrupted))
    except Exception as error:
        peers.fail(Failure.of(error))
    peers.close()
    return status
