"""Tells a script, in run.json, how the latest launch of a run stands. Rank 0 only."""

import os
import signal
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from finetune.errors import Failure, UserError, log
from finetune.run.folder import RunFolder
from finetune.run.log_file import LogFile
from finetune.run.metrics import read_rows
from finetune.stores import without_credentials
from finetune.weights.standing import best_checkpoint, own_checkpoints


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
        self._end("stopped", signal=signal.Signals(number).name)

    def failed(self, failure: Failure) -> None:
        if failure.kind == "interrupted":  # another rank's Ctrl-C
            self.stopped(signal.SIGINT)
            return
        message = without_credentials(failure.message)
        self._log_file.write("ERROR", message)
        self._end("failed", error={"kind": failure.kind, "message": message})

    def finished(self) -> None:
        self._end("finished")

    def _end(self, status: str, **facts: Any) -> None:
        if self.folder.is_finished_here:  # a launch that is refused takes nothing from it
            status = "finished"
        with suppress(OSError):  # it must not hide the error that led here
            facts["result"] = _result(self.folder.path, self.folder.saved)
        self.folder.set_status(status=status, ended_at=_now(), **facts)


def record_failure(run_dir: Path, failure: Failure) -> None:
    """For one that no run saw. A folder that is not ours to write, or in use, is left alone."""
    with suppress(UserError, OSError):
        folder = RunFolder(run_dir)
        status = Status(folder)
        status.failed(failure)
        status.close()
        folder.close()


def _result(run_dir: Path, run: dict[str, Any]) -> dict[str, Any]:
    """The latest figures, and the checkpoints by their paths from the run folder."""
    manifests = own_checkpoints(run_dir, run.get("id", ""))
    names = {path: str(path.relative_to(run_dir)) for path in manifests}
    best = best_checkpoint(run_dir, run.get("id", ""), manifests)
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
