"""One launch of a run, on rank 0: its status, its log and its mirror, however it ends."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from finetune.checkpoint.format import LaunchResult, RunRecord
from finetune.checkpoint.history import read_rows
from finetune.checkpoint.locating import best_checkpoint, own_checkpoints
from finetune.config.schema import Config
from finetune.errors import Failure, UserError, log, printable
from finetune.io.stores import without_credentials
from finetune.run.folder import LOG_FILE, RunFolder
from finetune.run.mirror.remote import RemoteRun
from finetune.run.mirror.restoring import open_mirror
from finetune.run.mirror.uploading import Mirror, Uploader

_FAILURES = (OSError, ValueError)  # a closed stream raises ValueError


class _Tolerant:
    """A stream that drops what it can't write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(*_FAILURES):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(*_FAILURES):
            self._stream.flush()

    def isatty(self) -> bool:
        return not self._stream.closed and self._stream.isatty()


def _silence_if_broken(stream: TextIO) -> None:
    """Or Python would fail to flush it at exit, and change the exit status."""
    try:
        stream.flush()
    except _FAILURES:
        with suppress(*_FAILURES), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def tolerant_output() -> Iterator[None]:
    """It replaces the streams, so that it covers the progress bar and libraries too."""
    with open(os.devnull, "w") as nowhere:
        # Python has None for a stream that was closed before it started.
        out = sys.stdout or nowhere
        err = sys.stderr or nowhere
        try:
            with redirect_stdout(_Tolerant(out)), redirect_stderr(_Tolerant(err)):
                yield
        finally:
            _silence_if_broken(out)
            _silence_if_broken(err)


class LogFile(logging.Handler):
    """It opens the file for each message, and so follows a run that has moved."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        self.write(record.levelname, record.getMessage())

    def write(self, level: str, message: str) -> None:
        run_dir = self.folder.path
        if not self.folder.holds(run_dir):
            return
        time = datetime.now(UTC).isoformat(timespec="seconds")
        lines = [f"{time} {level:7} {line}\n" for line in printable(message).splitlines() if line]
        # The terminal has had the message, and a full disk is reported by what needs the room.
        with suppress(OSError), (run_dir / LOG_FILE).open("a", encoding="utf-8") as file:
            file.writelines(lines)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Status:
    """From the start of a launch to its end. In between, the log goes to the folder too."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        folder.create()
        self._log_file = LogFile(folder)
        log.addHandler(self._log_file)
        folder.set_status(
            status="finished" if folder.is_finished_here else "live",
            host=socket.gethostname(),
            pid=os.getpid(),
            started_at=_now(),
            ended_at=None,
            signal=None,
            error=None,
        )

    def close(self) -> None:
        log.removeHandler(self._log_file)

    def stopped(self, number: int) -> None:
        self._end({"status": "stopped", "signal": signal.Signals(number).name})

    def failed(self, failure: Failure) -> None:
        if failure.kind == "interrupted":  # another rank's Ctrl-C
            self.stopped(signal.SIGINT)
            return
        message = without_credentials(failure.message)
        self._log_file.write("ERROR", message)
        self._end({"status": "failed", "error": {"kind": failure.kind, "message": message}})

    def finished(self) -> None:
        self._end({"status": "finished"})

    def _end(self, fields: RunRecord) -> None:
        if self.folder.is_finished_here:  # a launch that is refused takes nothing from it
            fields["status"] = "finished"
        with suppress(OSError):  # it must not hide the error that led here
            fields["result"] = _result(self.folder.path, self.folder.record)
        fields["ended_at"] = _now()
        self.folder.set_status(**fields)


def record_failure(run_dir: Path, failure: Failure) -> None:
    """For one that no run saw. A folder that is not ours to write, or in use, is left alone."""
    with suppress(UserError, OSError):
        folder = RunFolder(run_dir)
        status = Status(folder)
        status.failed(failure)
        status.close()
        folder.close()


def _result(run_dir: Path, record: RunRecord) -> LaunchResult:
    """The latest figures, and the checkpoints by their paths from the run folder."""
    manifests = own_checkpoints(run_dir, record.get("id", ""))
    names = {path: str(path.relative_to(run_dir)) for path in manifests}
    best = best_checkpoint(run_dir, record.get("id", ""), manifests)
    train = read_rows(run_dir, "train")
    evaluations = read_rows(run_dir, "eval")
    return {
        "step": train[-1]["step"] if train else 0,
        "loss": train[-1]["loss"] if train else None,
        "eval_loss": evaluations[-1]["eval_loss"] if evaluations else None,
        "score": evaluations[-1].get("score") if evaluations else None,
        "best_eval_loss": manifests[best]["eval_loss"] if best else None,
        "checkpoint": next(iter(names.values()), None),
        "best_checkpoint": names[best] if best else None,
        "checkpoints": list(names.values()),
    }


class Launch:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config = config
        self.folder = folder
        self.status = Status(folder)
        self._remote: RemoteRun | None = None
        self._mirror: Mirror | None = None
        self._has_failed = False
        self._failing = threading.Lock()

    def look_at_mirror(self) -> None:
        """Before anything asks the folder which run it holds."""
        if self.config.mirror:
            self._remote = open_mirror(self.config.mirror, self.folder)

    def start_mirroring(self) -> None:
        """Once the folder is known to hold this config's run."""
        if self._remote:
            self._mirror = Mirror(self.folder, Uploader(self._remote, self.config.num_ckpt_keep))

    def folder_changed(self) -> None:
        if self._mirror:
            self._mirror.wake()

    def wait_for_mirror(self) -> None:
        if self._mirror:
            log.info(f"Waiting for the mirror {self._mirror.uploader.remote.name}")
            self._mirror.catch_up()

    def ended(self, stopped_by: int) -> None:
        """`stopped_by` is a signal's number, or 0 if the run is finished."""
        if stopped_by:
            self.status.stopped(stopped_by)
        else:
            self.status.finished()
        self._finish_mirroring()

    def failed(self, failure: Failure) -> None:
        """The first failure counts. It may come from the thread that watches the other ranks."""
        with self._failing:
            if not self._has_failed:
                self._has_failed = True
                self.status.failed(failure)
                self._finish_mirroring()

    def interrupted(self, number: int) -> None:
        """By a signal that ends it at once, so the mirror is not waited for."""
        self.status.stopped(number)

    def _finish_mirroring(self) -> None:
        mirror = self._mirror
        if mirror is None:
            return
        name = mirror.uploader.remote.name
        is_whole = mirror.catch_up()
        state = mirror.state()
        self.folder.note(mirror=state)
        if is_whole and mirror.catch_up():  # for that note
            log.info(f"Mirrored to {name}")
            return
        self.folder.note(mirror=mirror.state())
        has = "no checkpoint" if state["step"] is None else f"only step {state['step']:,}"
        log.warning(
            f"The mirror {name} is not up to date, and may have {has}. "
            f"Keep {self.folder.path}, and run the same command to try again."
        )

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()
        self.status.close()
