"""A run folder's copy in a store. A checkpoint's manifest goes there last, and leaves first."""

import json
import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import cast

from finetune.checkpoint import format
from finetune.checkpoint.format import MANIFEST, RUN_FILE, Manifest, RunRecord
from finetune.errors import UserError
from finetune.io.files import PARTIAL, atomic, make_parents
from finetune.io.stores import open_store, without_credentials

# The protocols that can hold a mirror. In a bucket an object appears whole, and there are no
# folders. The others would pass the probe and fail later: hf:// limits its commits, sftp:// and
# ftp:// never reconnect, a cache hides another machine's writes, and memory:// ends with the run.
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss", "tos")
_LOCAL = ("file", "local")
_FOLDERS = (*_LOCAL, "hdfs")


def _checkpoint_name(step: int) -> str:
    return str(format.checkpoint_path(Path(), step))


def check_place(url: str, run_dir: Path) -> None:
    """Refuses a mirror that could not keep the run. It makes no request."""
    from fsspec.core import strip_protocol
    from fsspec.utils import get_protocol

    protocol = get_protocol(os.path.expandvars(url))
    if protocol not in (*_BUCKETS, *_FOLDERS):
        raise UserError(
            f"mirror: {without_credentials(url)} can't hold a mirror. Give a folder, which may be "
            "a mounted one, or a bucket such as s3://, gs:// or az://."
        )
    if protocol not in _LOCAL:
        return
    path = strip_protocol(os.path.expandvars(url))
    if Path(path).resolve().is_relative_to(run_dir.resolve()):
        raise UserError(f"mirror: {url} lies in run_dir. Choose a place that outlives it.")
    if os.path.isfile(path):
        raise UserError(f"mirror: {url} is a file. Give a folder or a URL.")


class RemoteRun:
    """Its methods raise whatever the store's client does."""

    def __init__(self, url: str) -> None:
        from fsspec.utils import get_protocol

        self._is_bucket = get_protocol(os.path.expandvars(url)) in _BUCKETS
        self.name = without_credentials(url)
        self.record_at_start: RunRecord | None = None  # if the store answered then
        self._store, self._root = open_store(url, "mirror")

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _path_to_write(self, name: str) -> str:
        path = self._path(name)
        if not self._is_bucket:  # there, this would make the bucket
            self._store.makedirs(str(PurePosixPath(path).parent), exist_ok=True)
        return path

    def probe(self) -> None:
        """Makes each call that mirroring and resuming make, on a folder that it then removes."""
        folder = f".{uuid.uuid4().hex[:8]}{PARTIAL}"
        name = f"{folder}/probe"
        with tempfile.TemporaryDirectory() as scratch:
            local = Path(scratch, "probe")
            local.write_bytes(b"uploaded")
            self._upload(local, name)
            try:
                self.write(name, b"replaced")
                self._store.get_file(self._path(name), str(local))
                is_listed = self.names(folder) == ["probe"]
                is_kept = self.read(name) == local.read_bytes() == b"replaced"
            finally:
                self._remove_folder(folder)
        if not is_listed or not is_kept:
            raise OSError("a file that was written there does not read back")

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
        """Writes a file, which no reader ever sees half written."""
        if self._is_bucket:  # where a rename would be a copy and a bulk delete
            self._store.pipe_file(self._path(name), content)
            return
        partial = self._path_to_write(f"{name}{PARTIAL}")
        self._store.pipe_file(partial, content)
        self._store.mv(partial, self._path(name))

    def record(self) -> RunRecord:
        """What its run.json holds, if it has one."""
        content = self.read(RUN_FILE)
        if content is None:
            return {}
        with suppress(ValueError):
            record = json.loads(content)
            if isinstance(record, dict) and "format_version" in record:
                return cast(RunRecord, record)
        raise UserError(f"mirror: {self.name} has a {RUN_FILE} that is not ours. Choose another.")

    def checkpoints(self) -> dict[int, Manifest | None]:
        """By step, newest first. One that was cut short has no manifest."""
        steps = [
            step for step in map(format.step_in, self.names("checkpoints")) if step is not None
        ]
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
            return format.unsealed(json.loads(content or "{}"))
        return None

    def upload_file(self, step: int, checkpoint: Path, name: str) -> None:
        self._upload(checkpoint / name, f"{_checkpoint_name(step)}/{name}")

    def _upload(self, local: Path, name: str) -> None:
        path = self._path_to_write(name)
        self._store.put_file(str(local), path)
        self._store.invalidate_cache()
        if self._store.size(path) != local.stat().st_size:
            raise OSError(f"{name} arrived cut short")

    def commit(self, step: int, manifest: Manifest) -> None:
        text = json.dumps(format.sealed(manifest), indent=2) + "\n"
        self.write(f"{_checkpoint_name(step)}/{MANIFEST}", text.encode())

    def remove_file(self, step: int, name: str) -> None:
        with suppress(FileNotFoundError):
            self._store.rm_file(self._path(f"{_checkpoint_name(step)}/{name}"))

    def remove(self, step: int) -> None:
        self.remove_file(step, MANIFEST)
        self._remove_folder(_checkpoint_name(step))

    def _remove_folder(self, name: str) -> None:
        self._store.invalidate_cache()
        if not self._is_bucket:
            with suppress(FileNotFoundError):
                self._store.rm(self._path(name), recursive=True)
            return
        # One at a time, since some S3 servers refuse a bulk delete.
        for path in self._store.find(self._path(name)):
            with suppress(FileNotFoundError):
                self._store.rm_file(path)

    def download(self, step: int, manifest: Manifest, run_dir: Path) -> bool:
        """False, with nothing written, if its state is not what the manifest says."""
        try:
            with atomic(format.checkpoint_path(run_dir, step), folder=True) as partial:
                for name in manifest["files"]:
                    self._download_file(step, name, partial)
                format.write_manifest(partial, manifest)
                format.read_manifest(partial)
        except format.Damaged:
            return False
        return True

    def _download_file(self, step: int, name: str, folder: Path) -> None:
        target = folder / name
        if not target.resolve().is_relative_to(folder):
            raise format.Damaged(f"{name} lies outside its checkpoint.")
        make_parents(target)
        with suppress(FileNotFoundError):  # the manifest's check finds those that matter
            self._store.get_file(self._path(f"{_checkpoint_name(step)}/{name}"), str(target))
