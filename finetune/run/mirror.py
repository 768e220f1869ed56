"""Keeps a run's mirror up to date, from a thread that can neither stop nor stall training."""

import threading
import time
from typing import Any

from finetune.errors import DifferentRun, cause_of, log
from finetune.run.folder import RunFolder
from finetune.run.uploading import Uploader
from finetune.stores import without_credentials

_IDLE_SECONDS = 60  # between uploads of the metrics and the log, and between attempts at most
_FIRST_RETRY_SECONDS = 1
_LAST_ATTEMPTS = 3  # once nothing else is left to do
_PATIENCE_SECONDS = 900  # for one file, by then
_WARN_AGAIN_SECONDS = 600


class Mirror:
    def __init__(self, folder: RunFolder, uploader: Uploader) -> None:
        self.folder = folder
        self.uploader = uploader
        self._changed = threading.Condition()
        self._asked = 1  # counts the requests
        self._done = 0  # the latest request that was met
        self._failures = 0  # in a row
        self._error: str | None = None
        self._warned_at = 0.0
        self._is_over = False
        threading.Thread(target=self._serve, name="mirror", daemon=True).start()

    def wake(self) -> None:
        """From any thread, when the folder has something new."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def catch_up(self) -> bool:
        """Waits for the mirror to be as the folder is now. False if the store keeps failing."""
        self.wake()
        started = time.monotonic()
        with self._changed:
            wanted = self._asked
            most_failures = self._failures + _LAST_ATTEMPTS
            while self._done < wanted and self._failures < most_failures and not self._is_over:
                if time.monotonic() > max(started, self.uploader.last_progress) + _PATIENCE_SECONDS:
                    self._error = "It does not answer."
                    break
                if self._failures:
                    self.wake()  # which cuts its wait between attempts short
                self._changed.wait(_FIRST_RETRY_SECONDS)
            return self._done >= wanted

    def standing(self) -> dict[str, Any]:
        """For run.json."""
        return {"step": self.uploader.newest_step, "error": self._error}

    def close(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while not self._is_over:
            asked = self._asked
            seconds = self._attempt(asked)
            time.sleep(_FIRST_RETRY_SECONDS if self._failures else 0)
            with self._changed:
                if self._asked == asked and not self._is_over:
                    self._changed.wait(seconds)

    def _attempt(self, asked: int) -> float:
        """Returns the seconds until the next one is due."""
        try:
            if self.folder.holds(self.folder.path):
                self.uploader.upload(self.folder.path)
        except DifferentRun as error:
            self._error = str(error)
            log.warning(f"{error} This one is mirrored no further.")
            self.close()
            return 0
        except Exception as error:
            self._note_failure(error)
            return min(_FIRST_RETRY_SECONDS * 2**self._failures, _IDLE_SECONDS)
        if self._failures:
            log.info(f"The mirror {self.uploader.remote.name} works again, and is up to date.")
        with self._changed:
            self._failures = 0
            self._error = None
            self._done = asked
            self._changed.notify_all()
        return _IDLE_SECONDS

    def _note_failure(self, error: Exception) -> None:
        cause = without_credentials(cause_of(error))
        if not self._failures or time.monotonic() > self._warned_at + _WARN_AGAIN_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(
                f"The mirror {self.uploader.remote.name} is not up to date. {cause} "
                "Training goes on, and it is tried again."
            )
        with self._changed:
            self._failures += 1
            self._error = cause
            self._changed.notify_all()
