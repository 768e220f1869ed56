"""Keeps a mirror the same as its run folder, from a thread that cannot stop or stall training."""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.checkpoint import format
from finetune.checkpoint.format import MANIFEST, RUN_FILE, Manifest, MirrorState, RunRecord
from finetune.checkpoint.locating import leading_checkpoints, manifests_of_run
from finetune.errors import DifferentRun, cause_of, log
from finetune.io.stores import without_credentials
from finetune.run.folder import MIRRORED_FILES, MIRRORED_FOLDERS, RunFolder
from finetune.run.mirror.remote import RemoteRun

_IDLE_SECONDS = 60  # between uploads of the metrics and the log, and between attempts at most
_FIRST_RETRY_SECONDS = 1
_LAST_ATTEMPTS = 3  # once nothing else is left to do
_PATIENCE_SECONDS = 900  # for one file, by then
_WARN_AGAIN_SECONDS = 600


def _launch_of(record: RunRecord) -> tuple[Any, ...]:
    return tuple(record.get(key) for key in ("id", "launch", "launch_id"))


class Uploader:
    def __init__(self, remote: RemoteRun, keep: int | None) -> None:
        self.remote = remote
        self.keep = keep
        self.last_progress = time.monotonic()
        self._there: dict[int, Manifest | None] | None = None  # None until it is listed
        self._stamps: dict[str, tuple[int, int]] = {}  # of the files beside the checkpoints

    @property
    def newest_step(self) -> int | None:
        """Returns the newest step whose checkpoint is known to be complete in the mirror."""
        manifests = dict(self._there or {})  # another thread may ask
        return max((step for step, manifest in manifests.items() if manifest), default=None)

    def upload(self, run_dir: Path) -> None:
        """Uploads what has changed, and raises what the store does. A second call resumes."""
        content = (run_dir / RUN_FILE).read_bytes()
        record: RunRecord = json.loads(content)
        theirs = self.remote.record()
        if self._there is None:
            self._there = self.remote.checkpoints()
        # Read before the metrics are, so that those reach at least as far.
        manifests = manifests_of_run(run_dir, record["id"])
        if not self._may_write(record, theirs, max(format.checkpoints(run_dir), default=0)):
            raise DifferentRun(f"Another launch has written to {self.remote.name}.")
        # A checkpoint there needs its run.json, which says finished only after the last upload.
        if theirs.get("launch") != record.get("launch") or theirs.get("id") != record["id"]:
            unfinished = record | {"status": "live", "finished": False, "ended_at": None}
            self.remote.write(RUN_FILE, json.dumps(unfinished, indent=2).encode())
        self._upload_files(run_dir)
        for path, manifest in manifests.items():
            earlier = self._there.get(manifest["step"])
            if earlier != manifest:
                with suppress(format.Gone), format.holding(path):
                    self._replace(path, manifest, earlier["files"] if earlier else {})
        steps_here = {manifest["step"] for manifest in manifests.values()}
        self._remove_old(run_dir, record["id"], steps_here | set(record.get("final_steps", [])))
        if record != theirs:
            self.remote.write(RUN_FILE, content)

    def _may_write(self, record: RunRecord, theirs: RunRecord, step_here: int) -> bool:
        """Says whether the mirror holds this launch, the one that it found, or one behind it."""
        expected = [_launch_of(record), _launch_of(self.remote.record_at_start or {})]
        if not theirs or _launch_of(theirs) in expected:
            return True
        self._there = self.remote.checkpoints()
        step_there = self.newest_step or 0
        if theirs.get("id") != record["id"]:
            return not step_there and not theirs.get("finished")
        return theirs.get("launch", 0) < record.get("launch", 0) and step_there <= step_here

    def _upload_files(self, run_dir: Path) -> None:
        names = list(MIRRORED_FILES)
        for folder, pattern in MIRRORED_FOLDERS.items():
            names += [f"{folder}/{path.name}" for path in (run_dir / folder).glob(pattern)]
        for name in names:
            path = run_dir / name
            try:
                status = path.stat()
                stamp = (status.st_size, status.st_mtime_ns)
                if self._stamps.get(name) == stamp:
                    continue
                content = path.read_bytes()
            except OSError:  # most are not in every run, and none may hold up a checkpoint
                continue
            self.remote.write(name, content)
            self._stamps[name] = stamp
            self.last_progress = time.monotonic()

    def _replace(self, path: Path, manifest: Manifest, files_there: dict[str, str]) -> None:
        assert self._there is not None
        step = manifest["step"]
        files = manifest["files"]
        changed = [name for name in files if files_there.get(name) != files[name]]
        if any(map(format.is_state, changed)):
            self._there[step] = None
            self.remote.remove_file(step, MANIFEST)
        for name in changed:
            if format.is_state(name) or (path / name).exists():  # the others are the user's to move
                self.remote.upload_file(step, path, name)
                self.last_progress = time.monotonic()
        self.remote.commit(step, manifest)
        for name in files_there.keys() - files.keys():
            self.remote.remove_file(step, name)
        self._there[step] = manifest

    def _remove_old(self, run_dir: Path, run_id: str, kept_steps: set[int]) -> None:
        """Prunes by the mirror's own manifests, since a new machine has fetched only some."""
        assert self._there is not None
        complete = {}
        for step, manifest in sorted(self._there.items(), reverse=True):
            path = format.checkpoint_path(run_dir, step)
            has_diverged = any(path.parent.glob(f"{path.name}.diverged-*")) and not path.exists()
            if manifest and manifest["run_id"] == run_id and not has_diverged:
                complete[path] = manifest
        newest = list(complete)[: self.keep or None]
        kept = [*newest, *leading_checkpoints(complete)]
        for step in list(self._there):
            if step not in kept_steps and format.checkpoint_path(run_dir, step) not in kept:
                self._there[step] = None
                self.remote.remove(step)
                del self._there[step]


class Mirror:
    """Runs an `Uploader` in a thread, and retries with exponential backoff."""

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
        """Asks for an upload, since the folder has something new. It is thread-safe."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def catch_up(self) -> bool:
        """Waits until the mirror is up to date. Returns False if the store keeps failing."""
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

    def state(self) -> MirrorState:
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
        """Tries one upload, and returns the seconds until the next is due."""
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
                "Training continues, and it is tried again."
            )
        with self._changed:
            self._failures += 1
            self._error = cause
            self._changed.notify_all()
