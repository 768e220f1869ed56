"""The reasons for a run to finish its step, save and end early."""

import os
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import Self

from finetune.backends.launch import handling_stop_signals, under_torchrun
from finetune.checkpoint.history import Progress
from finetune.config.schema import Config

_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that this process has already received


def has_stalled(config: Config, evaluations: list[Progress]) -> bool:
    """Says whether `early_stopping` evaluations have passed since the best one.

    It goes by the score, unless the latest evaluation has none, and the loss breaks ties. Only
    multiples of `eval_freq` count: a run that was extended also evaluated its earlier last step.
    """
    if not config.early_stopping:
        return False
    evaluations = [each for each in evaluations if each.step % config.eval_freq == 0]
    if not evaluations:
        return False
    if evaluations[-1].eval_score is None:
        evaluations = [replace(each, eval_score=None) for each in evaluations]
    merits = [each.merit for each in evaluations]
    return len(merits) - 1 - merits.index(max(merits)) >= config.early_stopping


class StopRequest:
    """A flag that the loop polls after each step. The run enters it while it has work to save."""

    def __init__(self) -> None:
        self._signal = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def request(self, number: int = signal.SIGTERM) -> None:
        """Asks the run to stop. Any thread may call it, and the first request counts."""
        self._signal = self._signal or number

    def signal_number(self) -> int:
        """Returns the signal that asked for a stop, or 0."""
        return self._signal


class StopOnSignal(StopRequest):
    """Requests a stop on SIGTERM, SIGUSR1, SIGHUP or Ctrl-C."""

    def __init__(self) -> None:
        super().__init__()
        self._first_received = 0.0
        self._handlers = ExitStack()
        self._launcher: int | None = None

    def __enter__(self) -> Self:
        if under_torchrun():
            self._launcher = os.getppid()
        self._handlers.enter_context(handling_stop_signals(self._handle))
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self._signal:
            self._first_received = time.monotonic()
            self.request(number)
            return
        is_second_ctrl_c = number == signal.SIGINT and self._signal == signal.SIGINT
        if is_second_ctrl_c and time.monotonic() > self._first_received + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def signal_number(self) -> int:
        # Ranks whose torchrun was killed stop too: they would hold the run folder and the devices.
        if self._launcher is not None and os.getppid() != self._launcher:
            self.request(signal.SIGHUP)
        return self._signal
