"""Reads, writes and restores a run folder's copy in a store.

A checkpoint's manifest is uploaded last and removed first, so one that has it is complete.
"""

import fnmatch
import json
import os
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast

from finetune.checkpoint import format, history
from finetune.checkpoint.format import MANIFEST, RUN_FILE, Manifest, RunRecord
from finetune.checkpoint.locating import leading_checkpoints
from finetune.errors import DifferentRun, MissingFile, Unavailable, UserError, log
from finetune.io.files import PARTIAL, atomic, make_parents
from finetune.io.stores import open_store, refusals_of, without_credentials
from finetune.run.folder import MIRRORED_FILES, MIRRORED_FOLDERS, OUTPUTS, RunFolder, set_aside

# The protocols that can hold a mirror. In a bucket an object appears whole, and there are no
# folders. The others would pass the probe and fail later: hf:// limits its commits, sftp:// and
# ftp:// never reconnect, a cache hides another machine's writes, and memory:// ends with the run.
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss", "tos")
_LOCAL = ("file", "local")
_FOLDERS = (*_LOCAL, "hdfs")
_WAITS_BETWEEN_ATTEMPTS = (1, 4)  # seconds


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
    """A run folder in a store. Its methods raise whatever the store's client does."""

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
        """Returns what the mirror's run.json holds, or an empty record if it has none."""
        content = self.read(RUN_FILE)
        if content is None:
            return {}
        with suppress(ValueError):
            record = json.loads(content)
            if isinstance(record, dict) and "format_version" in record:
                return cast(RunRecord, record)
        raise UserError(f"mirror: {self.name} has a {RUN_FILE} that is not ours. Choose another.")

    def checkpoints(self) -> dict[int, Manifest | None]:
        """Returns the manifests by step, newest first, with None for an incomplete upload."""
        found = map(format.step_in, self.names("checkpoints"))
        steps = sorted((step for step in found if step is not None), reverse=True)
        return {step: self._manifest(step) for step in steps}

    def complete_checkpoints(self, run_id: str | None) -> dict[int, Manifest]:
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
        """Downloads a checkpoint. Returns False, and writes nothing, if its state is damaged."""
        try:
            with atomic(format.checkpoint_path(run_dir, step), folder=True) as partial:
                for name in manifest["files"]:
                    target = partial / name
                    if not target.resolve().is_relative_to(partial):
                        raise format.Damaged(f"{name} lies outside its checkpoint.")
                    make_parents(target)
                    source = self._path(f"{_checkpoint_name(step)}/{name}")
                    with suppress(FileNotFoundError):  # the check below finds those that matter
                        self._store.get_file(source, str(target))
                format.write_manifest(partial, manifest)
                format.read_manifest(partial)
        except format.Damaged:
            return False
        return True


@dataclass(frozen=True)
class Restorer:
    remote: RemoteRun
    record: RunRecord  # what the mirror's run.json holds
    newest_step: int  # of its complete checkpoints, when it was first looked at

    def fetch_into(self, run_dir: Path) -> None:
        """Downloads the newest valid checkpoint, the leading ones, and the files beside them."""
        with refusals_of(self.remote.name, "mirror"):
            here = next(format.complete_checkpoints(run_dir, held=False), None)
            reached = here[1]["step"] if here else 0
            # Listed anew each time: a launch that is still live prunes them, and adds newer ones.
            while newer := self._newer_than(reached, run_dir):
                # The metrics come first, or a run could resume from a checkpoint without them.
                self._fetch_files(run_dir)
                newest = next(iter(newer))
                for leading in leading_checkpoints(newer):
                    if leading != newest:
                        self._fetch_checkpoint(leading, newer[leading], run_dir)
                if self._fetch_checkpoint(newest, newer[newest], run_dir):
                    return
            if not (run_dir / history.FILES["train"]).exists():  # as for a run with no_ckpt
                self._fetch_files(run_dir)

    def _newer_than(self, reached: int, run_dir: Path) -> dict[Path, Manifest]:
        """Returns the mirror's later checkpoints, by the paths that they would have here."""
        newer = {}
        for step, manifest in self.remote.complete_checkpoints(self.record["id"]).items():
            if step > reached:
                newer[format.checkpoint_path(run_dir, step)] = manifest
        return newer

    def _fetch_checkpoint(self, path: Path, manifest: Manifest, run_dir: Path) -> bool:
        if path.exists():
            try:
                format.read_manifest(path)
                return True
            except format.Damaged:
                set_aside(path, "damaged")
        step = manifest["step"]
        log.info(f"Fetching step {step:,} from {self.remote.name}")
        if self.remote.download(step, manifest, run_dir):
            return True
        is_still_there = self.remote.checkpoints().get(step) == manifest
        if is_still_there:
            log.warning(f"Step {step:,} is damaged in {self.remote.name}. Skipping it.")
            self.remote.remove_file(step, MANIFEST)  # so that it can be uploaded again
        return False

    def _fetch_files(self, run_dir: Path) -> None:
        names = list(MIRRORED_FILES)
        for folder, pattern in MIRRORED_FOLDERS.items():
            ours = fnmatch.filter(self.remote.names(folder), pattern)
            names += [f"{folder}/{name}" for name in ours]
        for name in names:
            content = self.remote.read(name)
            if content is None or name.endswith(PARTIAL):
                continue
            path = run_dir / name
            if path.suffix == ".log" and path.exists():  # this launch has begun its own
                earlier = set(content.splitlines())
                lines = path.read_bytes().splitlines(keepends=True)
                content += b"".join(line for line in lines if line.rstrip(b"\n") not in earlier)
            with atomic(path) as partial:
                partial.write_bytes(content)


def open_mirror(url: str, folder: RunFolder) -> RemoteRun:
    """Opens a mirror. If it holds the run, `folder` adopts that, and fetches it when asked."""
    check_place(url, folder.path)
    remote = RemoteRun(url)
    try:
        restorer = _look_patiently(remote)
    except (Unavailable, MissingFile) as error:
        if not folder.has_results:  # to start anew could repeat hours of work
            raise
        log.warning(f"{error} The run resumes from {folder.path}, and tries it again later.")
        return remote
    remote.record_at_start = restorer.record
    if not restorer.newest_step and not restorer.record.get("finished"):
        return remote
    if folder.has_results and folder.record["id"] != restorer.record["id"]:
        raise DifferentRun(
            f"mirror: {remote.name} holds another run than {folder.path} does. "
            "Choose another mirror, or a new run_dir to resume that one."
        )
    folder.adopt(restorer.record, restorer.newest_step, restorer.fetch_into)
    return remote


def _look_patiently(remote: RemoteRun) -> Restorer:
    for seconds in _WAITS_BETWEEN_ATTEMPTS:
        try:
            return _look(remote)
        except Unavailable:
            time.sleep(seconds)
    return _look(remote)


def _look(remote: RemoteRun) -> Restorer:
    with refusals_of(remote.name, "mirror"):
        remote.probe()
        record = remote.record()
        taken = [name for name in remote.names() if name in OUTPUTS]
        if taken and not record:
            raise UserError(
                f"mirror: {remote.name} holds {taken[0]}, but no run of ours. Choose another."
            )
        steps = remote.complete_checkpoints(record.get("id"))
        return Restorer(remote, record, max(steps, default=0))
