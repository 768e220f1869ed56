"""Calls the user's own functions, plain or async, with a time limit.

A plain function runs in the caller's thread, since many set an alarm or use a database connection
that works only there. Async ones share one event loop, as their clients and locks expect.
"""

import asyncio
import inspect
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

from finetune.errors import abandoned_a_call

# SIGALRM is left to the functions themselves.
_SIGNAL = signal.SIGVTALRM
_SECONDS_BETWEEN_SIGNALS = 0.2
_SECONDS_FOR_THE_LOOP = 1.0  # to show that it still runs


class TimedOut(BaseException):
    """It is no Exception, so that the function that it interrupts does not catch it."""


class LoopBlocked(TimedOut):
    """An async function ran out of time without awaiting, so no other could run."""


FAILURES = (Exception, SystemExit, TimedOut, asyncio.CancelledError)  # that a call may end in


@dataclass(frozen=True)
class PendingCall:
    future: futures.Future[Any]
    deadline: float
    loop: asyncio.AbstractEventLoop | None = None  # that runs it, if it is async

    @property
    def is_over(self) -> bool:
        return self.future.done() or time.monotonic() >= self.deadline

    def result(self) -> Any:
        """Waits for the function's value, or raises one of FAILURES."""
        wait_for_any([self])
        if not self.future.done():
            self.future.cancel()
            abandoned_a_call.set()
            if self.loop and not _responds(self.loop):
                _loop.cache_clear()
                raise LoopBlocked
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
            value = _Interrupter(deadline).call(function)
        else:  # which no signal can interrupt
            value = _in_a_thread(function, deadline)
        if inspect.isawaitable(value):
            loop = _loop()
            running = asyncio.run_coroutine_threadsafe(_settle(value), loop)
            return PendingCall(running, deadline, loop)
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


def _responds(loop: asyncio.AbstractEventLoop) -> bool:
    has_run = threading.Event()
    loop.call_soon_threadsafe(has_run.set)
    return has_run.wait(_SECONDS_FOR_THE_LOOP)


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


class _Interrupter:
    """Raises TimedOut within one call in the main thread.

    A thread sends the signal to a function that waits. The CPU timer sends it to one that computes,
    since a regex or a huge power lets no other thread run.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._has_interrupted = False
        self._has_ended = threading.Event()
        self._positions: dict[FrameType, int] = {}  # of the last line that each has begun

    def call(self, function: Callable[[], Any]) -> Any:
        tracer = sys.gettrace()
        signal.signal(_SIGNAL, self._on_signal)  # it stays, as a late signal would end the process
        threading.Thread(target=self._keep_signalling, daemon=True).start()
        seconds = max(self._deadline - time.monotonic(), _SECONDS_BETWEEN_SIGNALS)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _SECONDS_BETWEEN_SIGNALS)
        try:
            value = self._enter(function)
        except Exception:
            if not self._has_interrupted:
                raise
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            self._has_ended.set()
            if self._positions:
                sys.settrace(tracer)
        if self._has_interrupted:  # It caught that, so what it then gave is no true result.
            raise TimedOut
        return value

    def _enter(self, function: Callable[[], Any]) -> Any:
        """Marks the stack, so that a signal interrupts only the function."""
        return function()

    def _keep_signalling(self) -> None:
        delay = self._deadline - time.monotonic()
        while not self._has_ended.wait(delay):
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            delay = _SECONDS_BETWEEN_SIGNALS

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        frames = []
        while frame and frame.f_code is not _Interrupter._enter.__code__:
            frames.append(frame)
            frame = frame.f_back
        if frame is None or time.monotonic() < self._deadline:
            return
        self._deadline = time.monotonic() + _SECONDS_BETWEEN_SIGNALS / 2
        if self._has_interrupted:  # A bare except has caught it, and would catch this one too.
            self._positions = {each: each.f_lasti for each in frames}
            for each in frames:
                each.f_trace = self._leave_the_loop
            sys.settrace(lambda *_: None)
        self._has_interrupted = True
        abandoned_a_call.set()
        raise TimedOut

    def _leave_the_loop(self, frame: FrameType, event: str, _: Any) -> Any:
        """Traces a frame, and raises where it jumps back, which is outside the loop's own `try`."""
        if event == "line":
            if frame.f_lasti <= self._positions.get(frame, -1):
                raise TimedOut
            self._positions[frame] = frame.f_lasti
        return self._leave_the_loop
