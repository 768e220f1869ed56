"""A run folder's copy in a store. A checkpoint's manifest goes there last, and leaves first."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from finetune.errors import UserError
from finetune.files import PARTIAL, atomic, make_parents
from finetune.stores import open_store, without_credentials
from finetune.weights import state
from finetune.weights.state import MANIFEST, RUN_FILE

Manifest = dict[str, Any]


def _checkpoint_name(step: int) -> str:
    return str(state.checkpoint_path(Path(), step))


def check_place(url: str, run_dir: Path) -> None:
    path = url.removeprefix("file://")
    if "://" in path:
        return
    if Path(path).resolve().is_relative_to(run_dir.resolve()):
        raise UserError(f"mirror: {url} lies in run_dir. Choose a place that outlives it.")
    if os.path.isfile(path):
        raise UserError(f"mirror: {url} is a file. Give a folder or a URL.")


class RemoteRun:
    """Its methods raise whatever the store's client does."""

    def __init__(self, url: str) -> None:
        self.name = without_credentials(url)
        self.run_at_start: dict[str, Any] | None = None  # if the store answered then
        self._store, self._root = open_store(url, "mirror")

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _path_to_write(self, name: str) -> str:
        path = self._path(name)
        has_folders = self._store.root_marker == "/"  # in a bucket, this would make the bucket
        if has_folders:
            self._store.makedirs(str(PurePosixPath(path).parent), exist_ok=True)
        return path

    def require_writable(self) -> None:
        """A bucket that doesn't exist reads as an empty one, so only writing tells."""
        path = self._path_to_write(f".{uuid.uuid4().hex[:8]}{PARTIAL}")
        self._store.pipe_file(path, b"")
        self._store.rm_file(path)

    def names(self, folder: str = "") -> list[str]:
        self._store.invalidate_cache()
        try:
            paths = self._store.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return [PurePosixPath(path).name for path in paths]

    def read(self, name: str) -> bytes | None:
        try:
            return self._store.cat_file(self._path(name))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Under another name first, since a disk would show it half written."""
        partial = self._path_to_write(f"{name}{PARTIAL}")
        self._store.pipe_file(partial, content)
        self._store.mv(partial, self._path(name))

    def run(self) -> dict[str, Any]:
        """What its run.json holds, if it has one."""
        content = self.read(RUN_FILE)
        if content is None:
            return {}
        with suppress(ValueError):
            run = json.loads(content)
            if isinstance(run, dict) and "format_version" in run:
                return run
        raise UserError(f"mirror: {self.name} has a {RUN_FILE} that is not ours. Choose another.")

    def checkpoints(self) -> dict[int, Manifest | None]:
        """By step, newest first. One that was cut short has no manifest."""
        steps = [step for step in map(state.step_in, self.names("checkpoints")) if step is not None]
        return {step: self._manifest(step) for step in sorted(steps, reverse=True)}

    def whole_checkpoints(self, run_id: str | None) -> dict[int, Manifest]:
        manifests = {}
        for step, manifest in self.checkpoints().items():
            if manifest and manifest["run_id"] == run_id:
                manifests[step] = manifest
        return manifests

    def _manifest(self, step: int) -> Manifest | None:
        content = self.read(f"{_checkpoint_name(step)}/{MANIFEST}")
        with suppress(ValueError):
            return state.unsealed(json.loads(content or "{}"))
        return None

    def upload_file(self, step: int, checkpoint: Path, name: str) -> None:
        path = self._path_to_write(f"{_checkpoint_name(step)}/{name}")
        self._store.put_file(str(checkpoint / name), path)
        self._store.invalidate_cache()
        if self._store.size(path) != (checkpoint / name).stat().st_size:
            raise OSError(f"{name} arrived cut short")

    def commit(self, step: int, manifest: Manifest) -> None:
        text = json.dumps(state.sealed(manifest), indent=2) + "\n"
        self.write(f"{_checkpoint_name(step)}/{MANIFEST}", text.encode())

    def remove_file(self, step: int, name: str) -> None:
        with suppress(FileNotFoundError):
            self._store.rm_file(self._path(f"{_checkpoint_name(step)}/{name}"))

    def remove(self, step: int) -> None:
        self.remove_file(step, MANIFEST)
        self._store.invalidate_cache()
        with suppress(FileNotFoundError):
            self._store.rm(self._path(_checkpoint_name(step)), recursive=True)

    def download(self, step: int, manifest: Manifest, run_dir: Path) -> bool:
        """False, with nothing written, if its state is not what the manifest says."""
        try:
            with atomic(state.checkpoint_path(run_dir, step), folder=True) as partial:
                for name in manifest["files"]:
                    self._download_file(step, name, partial)
                state.write_manifest(partial, manifest)
                state.read_manifest(partial)
        except state.Damaged:
            return False
        return True

    def _download_file(self, step: int, name: str, folder: Path) -> None:
        target = folder / name
        if not target.resolve().is_relative_to(folder):
            raise state.Damaged(f"{name} lies outside its checkpoint.")
        make_parents(target)
        with suppress(FileNotFoundError):  # the manifest's check finds those that matter
            self._store.get_file(self._path(f"{_checkpoint_name(step)}/{name}"), str(target))
