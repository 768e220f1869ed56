"""Makes a mirror the same as its run folder, in an order that is safe to cut short anywhere."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.errors import DifferentRun
from finetune.run.folder import FINAL_STEPS, MIRRORED_FILES, MIRRORED_FOLDERS
from finetune.run.remote import Manifest, RemoteRun
from finetune.weights import state
from finetune.weights.standing import leading_checkpoints, own_checkpoints
from finetune.weights.state import MANIFEST, RUN_FILE


def _launch_of(run: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(run.get(key) for key in ("id", "launch", "launch_id"))


class Uploader:
    def __init__(self, remote: RemoteRun, keep: int | None) -> None:
        self.remote = remote
        self.keep = keep
        self.last_progress = time.monotonic()
        self._there: dict[int, Manifest | None] | None = None  # None until it is listed
        self._stamps: dict[str, tuple[int, int]] = {}  # of the files beside the checkpoints

    @property
    def newest_step(self) -> int | None:
        """Of the checkpoints that are known to be whole there."""
        manifests = dict(self._there or {})  # another thread may ask
        return max((step for step, manifest in manifests.items() if manifest), default=None)

    def upload(self, run_dir: Path) -> None:
        """Raises what the store does. Calling it again goes on where it left off."""
        content = (run_dir / RUN_FILE).read_bytes()
        run = json.loads(content)
        run_there = self.remote.run()
        if self._there is None:
            self._there = self.remote.checkpoints()
        # Read before the metrics are, so that those reach at least as far.
        manifests = own_checkpoints(run_dir, run["id"])
        if not self._may_write(run, run_there, max(state.checkpoints(run_dir), default=0)):
            raise DifferentRun(f"Another launch has written to {self.remote.name}.")
        # A checkpoint there needs its run's record, but no run has ended before its last is whole.
        if run_there.get("launch") != run.get("launch") or run_there.get("id") != run["id"]:
            unfinished = run | {"status": "live", "finished": False, "ended_at": None}
            self.remote.write(RUN_FILE, json.dumps(unfinished, indent=2).encode())
        self._upload_files(run_dir)
        for path, manifest in manifests.items():
            self._upload_checkpoint(path, manifest)
        steps_here = {manifest["step"] for manifest in manifests.values()}
        self._remove_old(run_dir, run["id"], steps_here | set(run.get(FINAL_STEPS, [])))
        if run != run_there:
            self.remote.write(RUN_FILE, content)

    def _may_write(self, run: dict[str, Any], run_there: dict[str, Any], step_here: int) -> bool:
        """A launch takes the mirror over from the one that it found there, or that is behind it."""
        expected = [_launch_of(run), _launch_of(self.remote.run_at_start or {})]
        if not run_there or _launch_of(run_there) in expected:
            return True
        self._there = self.remote.checkpoints()
        step_there = self.newest_step or 0
        if run_there.get("id") != run["id"]:
            return not step_there and not run_there.get("finished")
        return run_there.get("launch", 0) < run.get("launch", 0) and step_there <= step_here

    def _upload_files(self, run_dir: Path) -> None:
        names = list(MIRRORED_FILES)
        for folder, pattern in MIRRORED_FOLDERS.items():
            names += [f"{folder}/{path.name}" for path in (run_dir / folder).glob(pattern)]
        for name in names:
            path = run_dir / name
            try:
                facts = path.stat()
                stamp = (facts.st_size, facts.st_mtime_ns)
                if self._stamps.get(name) == stamp:
                    continue
                content = path.read_bytes()
            except OSError:  # most are not in every run, and none may hold up a checkpoint
                continue
            self.remote.write(name, content)
            self._stamps[name] = stamp
            self.last_progress = time.monotonic()

    def _upload_checkpoint(self, path: Path, manifest: Manifest) -> None:
        assert self._there is not None
        step = manifest["step"]
        earlier = self._there.get(step)
        if earlier != manifest:
            with suppress(state.Gone), state.holding(path):
                self._replace(path, manifest, earlier["files"] if earlier else {})

    def _replace(self, path: Path, manifest: Manifest, files_there: dict[str, str]) -> None:
        assert self._there is not None
        step = manifest["step"]
        files = manifest["files"]
        changed = [name for name in files if files_there.get(name) != files[name]]
        if any(map(state.is_state, changed)):
            self._there[step] = None
            self.remote.remove_file(step, MANIFEST)
        for name in changed:
            if state.is_state(name) or (path / name).exists():  # the others are the user's to move
                self.remote.upload_file(step, path, name)
                self.last_progress = time.monotonic()
        self.remote.commit(step, manifest)
        for name in files_there.keys() - files.keys():
            self.remote.remove_file(step, name)
        self._there[step] = manifest

    def _remove_old(self, run_dir: Path, run_id: str, kept_steps: set[int]) -> None:
        """As the run prunes its own, but judged there: a new machine has fetched only some."""
        assert self._there is not None
        whole = {}
        for step, manifest in sorted(self._there.items(), reverse=True):
            path = state.checkpoint_path(run_dir, step)
            has_diverged = any(path.parent.glob(f"{path.name}.diverged-*")) and not path.exists()
            if manifest and manifest["run_id"] == run_id and not has_diverged:
                whole[path] = manifest
        newest = list(whole)
        if self.keep:
            newest = newest[: self.keep]
        kept = [*newest, *leading_checkpoints(whole)]
        for step in list(self._there):
            if step not in kept_steps and state.checkpoint_path(run_dir, step) not in kept:
                self._there[step] = None
                self.remote.remove(step)
                del self._there[step]
