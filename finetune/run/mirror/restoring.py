"""Brings a run back from its mirror, where that has come further than the folder here."""

import fnmatch
import time
from dataclasses import dataclass
from pathlib import Path

from finetune.checkpoint import format, history
from finetune.checkpoint.format import Manifest, RunRecord
from finetune.checkpoint.locating import leading_checkpoints
from finetune.errors import DifferentRun, MissingFile, Unavailable, UserError, log
from finetune.io.files import PARTIAL, atomic
from finetune.io.stores import refusals_of
from finetune.run.folder import MIRRORED_FILES, MIRRORED_FOLDERS, OUTPUTS, RunFolder, set_aside
from finetune.run.mirror.remote import RemoteRun, check_place

_WAITS_BETWEEN_ATTEMPTS = (1, 4)  # seconds


@dataclass(frozen=True)
class Restorer:
    remote: RemoteRun
    record: RunRecord  # what the mirror's run.json holds
    newest_step: int  # of its whole checkpoints, when it was first looked at

    def fetch_into(self, run_dir: Path) -> None:
        """The newest checkpoint that is whole, the leading ones, and the files beside them."""
        with refusals_of(self.remote.name, "mirror"):
            here = next(format.whole_checkpoints(run_dir, held=False), None)
            reached = here[1]["step"] if here else 0
            # Listed anew each time: a launch that is still live prunes them, and adds newer ones.
            while newer := self._newer_than(reached, run_dir):
                # First, since a checkpoint that lay here without them would resume without them.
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
        """By the paths that they would have here."""
        newer = {}
        for step, manifest in self.remote.whole_checkpoints(self.record["id"]).items():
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
            log.warning(f"Step {step:,} is damaged in {self.remote.name}. Passing over it.")
            self.remote.remove_file(step, format.MANIFEST)  # so that it can be uploaded again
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
    """If the mirror holds the run, `folder` takes it as its own, and fetches it when asked."""
    check_place(url, folder.path)
    remote = RemoteRun(url)
    try:
        restorer = _look_patiently(remote)
    except (Unavailable, MissingFile) as error:
        if not folder.has_results:  # to start anew could repeat hours of work
            raise
        log.warning(f"{error} The run goes on from {folder.path}, and tries it again later.")
        return remote
    remote.record_at_start = restorer.record
    if not restorer.newest_step and not restorer.record.get("finished"):
        return remote
    if folder.has_results and folder.record["id"] != restorer.record["id"]:
        raise DifferentRun(
            f"mirror: {remote.name} holds another run than {folder.path} does. "
            "Choose another mirror, or a new run_dir to go on with that one."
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
        return Restorer(remote, record, max(remote.whole_checkpoints(record.get("id")), default=0))
