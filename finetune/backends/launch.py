"""Runs a command alone, or as one of torchrun's ranks. Alone, it does not import torch."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from finetune.errors import Failure, start_logging

if TYPE_CHECKING:
    from torch.distributed import Store

SIGNAL_STATUS = 128  # plus the signal's number, as in a shell
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_last_words: list[Callable[[Failure], None]] = []


@contextmanager
def before_abrupt_exit(record: Callable[[Failure], None]) -> Iterator[None]:
    """Another rank's failure ends this one from a thread, with no exception to catch."""
    _last_words.append(record)
    try:
        yield
    finally:
        _last_words.remove(record)


def _say_last_words(failure: Failure) -> None:
    for record in list(_last_words):
        record(failure)


@contextmanager
def hearing_stop_signals(hear: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Only the main thread can hear any."""
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                earlier_handlers[number] = signal.signal(number, hear)
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


@contextmanager
def before_fatal_signal(record: Callable[[int], None]) -> Iterator[None]:
    """For a stop signal that nothing else hears. It then ends the process as it would have."""
    own_process = os.getpid()

    def hear(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() == own_process:  # and not a worker that was forked from it
            record(number)
        signal.raise_signal(number)

    fatal = []
    if threading.current_thread() is threading.main_thread():
        fatal = [number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, hear)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def on_torchruns_ranks(work: Callable[["Store | None"], int]) -> int:
    """For a command that also runs alone in a job's shell, where RANK may be set for training."""
    if under_torchrun():
        return on_every_rank(work)
    return work(None)


def on_every_rank(work: Callable[["Store | None"], int], interrupted: str = "Interrupted.") -> int:
    """`work` gets the store where the ranks meet, if there are several, and gives the status."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return work(None)

    from finetune.backends.peers import Peers

    peers = Peers(before_leaving=_say_last_words)
    start_logging(speak=peers.rank == 0)
    try:
        status = work(peers.store)
    except KeyboardInterrupt:
        peers.fail(Failure("interrupted", interrupted))
    except Exception as error:
        peers.fail(Failure.of(error))
    peers.close()
    return status
