"""One launch of a run, on rank 0: its status, its log and its mirror, however it ends."""

import threading

from finetune.config.schema import Config
from finetune.errors import Failure, log
from finetune.run.folder import RunFolder
from finetune.run.mirror import Mirror
from finetune.run.remote import RemoteRun
from finetune.run.restoring import open_mirror
from finetune.run.status import Status
from finetune.run.uploading import Uploader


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
        standing = mirror.standing()
        self.folder.note(mirror=standing)
        if is_whole and mirror.catch_up():  # for that note
            log.info(f"Mirrored to {name}")
            return
        self.folder.note(mirror=mirror.standing())
        has = "no checkpoint" if standing["step"] is None else f"only step {standing['step']:,}"
        log.warning(
            f"The mirror {name} is not up to date, and may have {has}. "
            f"Keep {self.folder.path}, and run the same command to try again."
        )

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()
        self.status.close()
