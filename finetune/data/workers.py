"""Runs a function over a stream of items in forked processes."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from finetune.backends.host import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_WORKERS = 32
_PARENT_CHECK_SECONDS = 0.5

_function: Callable[[Any], Any]  # set in each worker


def worker_count() -> int:
    return min(usable_cores(), _MAX_WORKERS)


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function

    def exit_if_orphaned(*_: object) -> None:
        # A worker that outlived a killed parent would hold its locks for ever.
        if os.getppid() != parent:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, exit_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)


def _work(item: Any) -> Any:
    return _function(item)


def map_in_workers(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """In order, and reading only a little ahead. `function` is inherited, never pickled."""
    with ProcessPoolExecutor(
        max_workers=workers,
        mp_context=multiprocessing.get_context("fork"),
        initializer=_start_worker,
        initargs=(function, os.getpid()),
    ) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(_work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
