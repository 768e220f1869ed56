"""Calls the user's own functions, plain or async, with a time limit.

A plain function runs in the caller's thread, since many set an alarm or use a database connection
that works only there. Async ones share one event loop, as their clients and locks expect.
"""

import asyncio
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

# SIGALRM is left to the functions themselves.
_SIGNAL = signal.SIGVTALRM
_SECONDS_BETWEEN_SIGNALS = 0.2
_deadline = math.inf  # of the call that the main thread is in


class TimedOut(BaseException):
    """It is no Exception, so that the function that it interrupts does not catch it."""


FAILURES = (Exception, SystemExit, TimedOut, asyncio.CancelledError)  # that a call may end in


@dataclass(frozen=True)
class PendingCall:
    future: futures.Future[Any]
    deadline: float

    @property
    def is_over(self) -> bool:
        return self.future.done() or time.monotonic() >= self.deadline

    def result(self) -> Any:
        """Waits for the function's value, or raises one of FAILURES."""
        wait_for_any([self])
        if not self.future.done():
            self.future.cancel()
            raise TimedOut
        value, error = self.future.result()
        if error:
            raise error
        return value


def wait_for_any(calls: Sequence[PendingCall]) -> None:
    """Returns once one of the calls is over."""
    left = max(min(call.deadline for call in calls) - time.monotonic(), 0)
    timeout = None if left == math.inf else left
    futures.wait([call.future for call in calls], timeout, futures.FIRST_COMPLETED)


def start_call(function: Callable[[], Any], seconds: float = math.inf) -> PendingCall:
    """Calls a function that takes no arguments. Only an async one is still running on return."""
    deadline = time.monotonic() + seconds
    future: futures.Future[Any] = futures.Future()
    try:
        if seconds == math.inf:
            value = function()
        elif threading.current_thread() is threading.main_thread():
            with _interrupted_after(seconds):
                value = function()
        else:  # which no signal can interrupt
            value = _in_a_thread(function, deadline)
        if inspect.isawaitable(value):
            return PendingCall(asyncio.run_coroutine_threadsafe(_settle(value), _loop()), deadline)
        future.set_result((value, None))
    except FAILURES as error:
        future.set_result((None, error))
    return PendingCall(future, deadline)


async def _settle(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Returns the value or the error, since a SystemExit would otherwise stop the loop."""
    try:
        return await awaitable, None
    except FAILURES as error:
        return None, error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)


def _in_a_thread(function: Callable[[], Any], deadline: float) -> Any:
    """Returns the function's value, and abandons its thread if that takes too long."""
    future: futures.Future[Any] = futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result((function(), None))
        except FAILURES as error:
            future.set_result((None, error))

    threading.Thread(target=run, daemon=True).start()
    return PendingCall(future, deadline).result()


def _raise_if_late(*_: object) -> None:
    global _deadline
    if time.monotonic() >= _deadline:
        _deadline = time.monotonic() + _SECONDS_BETWEEN_SIGNALS  # a bare except may swallow it
        raise TimedOut


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Raises TimedOut in the main thread.

    A thread sends the signal to a function that waits. The CPU timer sends it to one that computes,
    since a regex or a huge power lets no other thread run.
    """
    global _deadline
    main_thread = threading.get_ident()
    has_ended = threading.Event()

    def keep_signalling() -> None:
        delay = seconds
        while not has_ended.wait(delay):
            signal.pthread_kill(main_thread, _SIGNAL)
            delay = _SECONDS_BETWEEN_SIGNALS

    signal.signal(_SIGNAL, _raise_if_late)  # for good, since a late signal would end the process
    _deadline = time.monotonic() + seconds
    threading.Thread(target=keep_signalling, daemon=True).start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _SECONDS_BETWEEN_SIGNALS)
    try:
        yield
    finally:
        _deadline = math.inf
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        has_ended.set()
