"""One launch of a run, on rank 0: its status, its log and its mirror, however it ends."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from finetune.checkpoint.format import LaunchResult, RunRecord
from finetune.checkpoint.history import read_rows
from finetune.checkpoint.locating import best_checkpoint, manifests_of_run
from finetune.config.schema import Config
from finetune.errors import Failure, UserError, log, printable
from finetune.io.stores import without_credentials
from finetune.run.folder import LOG_FILE, RunFolder
from finetune.run.mirror.remote import open_mirror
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
    """Points a broken stream at /dev/null, or its flush at exit would change the exit status."""
    try:
        stream.flush()
    except _FAILURES:
        with suppress(*_FAILURES), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def tolerant_output() -> Iterator[None]:
    """Replaces stdout and stderr, for libraries too, with streams whose writes never raise."""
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
    """Appends to run.log. It opens the file for each message, to follow a run that has moved."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        self.write(record.levelname, record.getMessage())

    def write(self, level: str, message: str) -> None:
        run_dir = self.folder.path
        if not self.folder.holds(run_dir):
            return
        time = _now()
        lines = [f"{time} {level:7} {line}\n" for line in printable(message).splitlines() if line]
        # The terminal has had the message, and a full disk is reported by what needs the room.
        with suppress(OSError), (run_dir / LOG_FILE).open("a", encoding="utf-8") as file:
            file.writelines(lines)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _result(run_dir: Path, record: RunRecord) -> LaunchResult:
    run_id = record.get("id", "")
    manifests = manifests_of_run(run_dir, run_id)
    names = {path: str(path.relative_to(run_dir)) for path in manifests}
    best = best_checkpoint(run_dir, run_id, manifests)
    train = read_rows(run_dir, "train")
    evaluations = read_rows(run_dir, "eval")
    result: LaunchResult = {
        "step": train[-1]["step"] if train else 0,
        "loss": train[-1]["loss"] if train else None,
        "eval_loss": evaluations[-1]["eval_loss"] if evaluations else None,
        "score": evaluations[-1].get("score") if evaluations else None,
        "best_eval_loss": manifests[best]["eval_loss"] if best else None,
        "checkpoint": next(iter(names.values()), None),
        "best_checkpoint": names[best] if best else None,
        "checkpoints": list(names.values()),
    }
    if record.get("identity", {}).get("objective") == "grpo":
        best_loss = result["best_eval_loss"]
        result["reward"] = train[-1]["reward"] if train else None
        result["eval_reward"] = evaluations[-1]["eval_reward"] if evaluations else None
        result["best_eval_reward"] = None if best_loss is None else -best_loss
        result["loss"] = result["eval_loss"] = result["best_eval_loss"] = None
    return result


class Launch:
    """Keeps the status in run.json, copies the log to the folder, and drives the mirror."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._uploader: Uploader | None = None
        self._mirror: Mirror | None = None
        self._has_failed = False
        self._failing = threading.Lock()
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

    def look_at_mirror(self, config: Config) -> None:
        """Opens the mirror. Call it before anything asks the folder which run it holds."""
        if config.mirror:
            self._uploader = Uploader(open_mirror(config.mirror, self.folder), config.num_ckpt_keep)

    def start_mirroring(self) -> None:
        """Starts uploading. Call it once the folder is known to hold this config's run."""
        if self._uploader:
            self._mirror = Mirror(self.folder, self._uploader)

    def folder_changed(self) -> None:
        if self._mirror:
            self._mirror.wake()

    def wait_for_mirror(self) -> None:
        if self._mirror:
            log.info(f"Waiting for the mirror {self._mirror.uploader.remote.name}")
            self._mirror.catch_up()

    def ended(self, stopped_by: int) -> None:
        """Records the end. `stopped_by` is a signal's number, or 0 if the run is finished."""
        if stopped_by:
            self.interrupted(stopped_by)
        else:
            self._end({"status": "finished"})
        self._finish_mirroring()

    def failed(self, failure: Failure) -> None:
        """Records the first failure, which may come from the thread that watches other ranks."""
        with self._failing:
            if self._has_failed:
                return
            self._has_failed = True
            if failure.kind == "interrupted":  # another rank's Ctrl-C
                self.interrupted(signal.SIGINT)
            else:
                message = without_credentials(failure.message)
                self._log_file.write("ERROR", message)
                self._end({"status": "failed", "error": {"kind": failure.kind, "message": message}})
            self._finish_mirroring()

    def interrupted(self, number: int) -> None:
        """Records the signal that stopped the run, without waiting for the mirror."""
        self._end({"status": "stopped", "signal": signal.Signals(number).name})

    def _end(self, fields: RunRecord) -> None:
        if self.folder.is_finished_here:  # a refused launch leaves a finished run finished
            fields["status"] = "finished"
        with suppress(OSError):  # it must not hide the error that led here
            fields["result"] = _result(self.folder.path, self.folder.record)
        fields["ended_at"] = _now()
        self.folder.set_status(**fields)

    def _finish_mirroring(self) -> None:
        mirror = self._mirror
        if mirror is None:
            return
        name = mirror.uploader.remote.name
        is_complete = mirror.catch_up()
        state = mirror.state()
        self.folder.note(mirror=state)
        if is_complete and mirror.catch_up():  # again, to upload that note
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
        log.removeHandler(self._log_file)


def record_failure(run_dir: Path, failure: Failure) -> None:
    """Records a failure that no trainer saw, unless the folder is in use or is not ours."""
    with suppress(UserError, OSError), closing(RunFolder(run_dir)) as folder:
        launch = Launch(folder)
        launch.failed(failure)
        launch.close()
