"""Requests that a run finish its step, save and end."""

import os
import signal
import time
from types import FrameType
from typing import Any, Self

from finetune.backends.launch import under_torchrun

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that this process already heard


class StopRequest:
    """The run enters it while there are steps to save, and asks it after each."""

    def __init__(self) -> None:
        self._signal = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def request(self, number: int = signal.SIGTERM) -> None:
        """From any thread. The first request counts."""
        self._signal = self._signal or number

    def signal_number(self) -> int:
        """0 until a stop is requested."""
        return self._signal


class StopOnSignal(StopRequest):
    """Hears SIGTERM, SIGUSR1, SIGHUP and Ctrl-C. Only the main thread can use it."""

    def __init__(self) -> None:
        super().__init__()
        self._first_heard = 0.0
        self._earlier_handlers: dict[int, Any] = {}
        self._launcher: int | None = None

    def __enter__(self) -> Self:
        if under_torchrun():
            self._launcher = os.getppid()
        for number in _SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._earlier_handlers[number] = signal.signal(number, self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def _hear(self, number: int, _: FrameType | None) -> None:
        if not self._signal:
            self._first_heard = time.monotonic()
            self.request(number)
            return
        is_second_ctrl_c = number == signal.SIGINT and self._signal == signal.SIGINT
        if is_second_ctrl_c and time.monotonic() > self._first_heard + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def signal_number(self) -> int:
        # Ranks whose torchrun was killed stop too: they would hold the run folder and the devices.
        if self._launcher is not None and os.getppid() != self._launcher:
            self.request(signal.SIGHUP)
        return self._signal
