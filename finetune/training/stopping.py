"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request to finish the step, save and exit."""

import os
import signal
import time
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that this process already heard


class StopRequest:
    def __init__(self) -> None:
        self._signal, self._first_heard = 0, 0.0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        wanted = [
            number
            for number in _SIGNALS
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
        ]
        self._before = {number: signal.signal(number, self._hear) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _hear(self, number: int, _: FrameType | None) -> None:
        if (
            number == self._signal == signal.SIGINT
            and time.monotonic() > self._first_heard + _ECHO_SECONDS
        ):
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        if not self._signal:
            self._signal, self._first_heard = number, time.monotonic()

    @property
    def number(self) -> int:
        """Ranks whose torchrun was killed stop too: they would hold the run folder and the devices."""
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._signal or (signal.SIGHUP if orphaned else 0)
