"""Decides whether a run folder is new, ours to resume, or not ours to touch. Rank 0 only."""

import os
import shlex
import tempfile
import uuid
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import IO, Any, Final, NamedTuple, Unpack

import yaml

from finetune.checkpoint import format, history
from finetune.checkpoint.format import RUN_FILE, RunRecord, read_record
from finetune.checkpoint.history import EVALUATE_FOLDER, Checkpoint
from finetune.checkpoint.locating import best_of_run
from finetune.checkpoint.provenance import library_versions
from finetune.config.schema import Config
from finetune.config.secrets import public_dict
from finetune.errors import DifferentRun, DiskError, UserError, log, warning_on_failure
from finetune.io import thumbnails
from finetune.io.files import (
    PARTIAL,
    cache_root,
    remove,
    still_names,
    try_lock,
    write_json,
    write_text,
)
from finetune.run import changes
from finetune.weights.record import BaseRecord

_LOCK_FILE = ".lock"
REFERENCE_FILE = "reference.safetensors"
LOG_FILE = "run.log"
OUTPUTS = (
    "checkpoints",
    *history.FILES.values(),
    "args.yaml",
    "report.html",
    "tb",
    REFERENCE_FILE,
)
# A mirror has these beside run.json and the checkpoints. The user's other files may be secret.
MIRRORED_FILES = (*history.FILES.values(), "args.yaml", "report.html", REFERENCE_FILE, LOG_FILE)
MIRRORED_FOLDERS = {
    "tb": "events.out.tfevents.*",
    "evaluations": "[!.]*.json",
    EVALUATE_FOLDER: "[!.]*.jsonl",
    thumbnails.FOLDER: thumbnails.PATTERN,
}


class FolderLock:
    def __init__(self) -> None:
        self._file: IO[str] | None = None
        self._identity: os.stat_result | None = None

    def take(self, folder: Path) -> bool:
        """Locks the folder in place of the one held. Returns False if a live process has it."""
        file = (folder / _LOCK_FILE).open("a")
        if not try_lock(file.fileno()):
            file.close()
            return False
        self.release()
        self._file = file
        self._identity = os.fstat(file.fileno())
        return True

    def is_on(self, folder: Path) -> bool:
        """Says whether the lock file is still the one that was locked. It is thread-safe."""
        identity = self._identity
        return identity is not None and still_names(folder / _LOCK_FILE, identity)

    def release(self) -> None:
        self._identity = None
        if self._file:
            self._file.close()
            self._file = None


_KEPT_ON_RESUMING: Final = ("diverged_at", "original", "started_from", "final_steps")


def set_aside(checkpoint: Path, why: str) -> Path:
    """Renames a checkpoint so that it is neither resumed nor pruned, and returns its path."""
    name = f"{checkpoint.name}.{why}-{uuid.uuid4().hex[:6]}"
    return checkpoint.rename(checkpoint.with_name(name))


def require_writable(path: Path, key: str = "run_dir") -> None:
    try:
        candidates = [path, *path.resolve().parents]
        nearest_existing = next(folder for folder in candidates if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=nearest_existing).close()
    except OSError as error:
        raise DiskError(
            f"{key}: {path} can't be written ({error.strerror}). Choose another folder."
        ) from error


class _Unfetched(NamedTuple):
    """The mirror's copy of the run, which has not been downloaded yet."""

    step: int
    is_further: bool  # than the folder, and so `record` is the mirror's
    fetch_into: Callable[[Path], None]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record: RunRecord = {}
        self._status: RunRecord = {}  # of this launch, which run.json holds too
        self._lock = FolderLock()
        self._unfetched: _Unfetched | None = None
        require_writable(path)
        if path.exists():
            self._claim()

    def create(self) -> None:
        if not self.holds(self.path):
            self.close()
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()

    def _claim(self) -> None:
        is_run = "format_version" in read_record(self.path)
        taken = [name for name in (*OUTPUTS, RUN_FILE) if (self.path / name).exists()]
        if taken and not is_run:
            raise UserError(
                f"run_dir: {self.path} holds {taken[0]}, but no run of ours. Choose another folder."
            )
        if not self._lock.take(self.path):
            raise UserError(
                f"run_dir: a live run is using {self.path}. Stop it, or choose another folder."
            )
        if is_run:
            self._take_record(read_record(self.path))  # again, now that no other run can write it

    def _take_record(self, record: RunRecord) -> None:
        version = record["format_version"]
        if version > format.FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}. Upgrade shardtune.")
        self.record = record | self._status

    def adopt(self, record: RunRecord, step: int, fetch: Callable[[Path], None]) -> None:
        """Takes the mirror's run for the one here. It is fetched only if it may be resumed."""
        is_further = not self.has_results or step > max(format.checkpoints(self.path), default=0)
        launches = max(record.get("launch", 0), self.record.get("launch", 0))
        if is_further:
            self._take_record(record)
        self.record["launch"] = launches
        self._unfetched = _Unfetched(step, is_further, fetch)

    def fetch_from_mirror(self) -> None:
        if self._unfetched:
            # The id is written first, and `finished` only once the checkpoints are here.
            write_json(self.path / RUN_FILE, self.record | {"finished": self.is_finished_here})
            self._unfetched.fetch_into(self.path)
            self._unfetched = None
            self.note()

    @property
    def is_finished_here(self) -> bool:
        if self._unfetched and self._unfetched.is_further:
            return False
        return bool(self.record.get("finished"))

    def set_status(self, **fields: Unpack[RunRecord]) -> None:
        """Writes the launch's status to run.json, and leaves the rest of the file as it is."""
        self._status |= fields
        self.record |= fields
        if not self._lock.is_on(self.path):
            return
        with warning_on_failure(f"{RUN_FILE} is not up to date."):
            stored = {"format_version": format.FORMAT_VERSION, **read_record(self.path)}
            write_json(self.path / RUN_FILE, {**stored, **self._status})

    @property
    def has_results(self) -> bool:
        return bool(self._newest_step() or self.record.get("finished"))

    @property
    def is_stuck(self) -> bool:
        """Says whether the run diverged, so that its data and optimizer settings may change."""
        return changes.is_stuck(self.record, self._newest_step())

    def _newest_step(self) -> int:
        in_mirror = self._unfetched.step if self._unfetched else 0
        return max([in_mirror, *format.checkpoints(self.path)])

    @property
    def today(self) -> date:
        """Returns the day that a chat template prints, which is fixed for the whole run."""
        if self.has_results:
            return date.fromisoformat(self.record["date"])
        return date.today()

    @property
    def base_record(self) -> BaseRecord | None:
        """Returns the base of the run to resume, if there is one and it recorded its base."""
        return self.record.get("base") if self.has_results else None

    def check(self, identity: dict[str, Any], base_changes: list[str]) -> None:
        if self.has_results:
            changes.check(self.path, self.record, identity, self._newest_step(), base_changes)

    def newest_checkpoint(self) -> Checkpoint | None:
        """Returns the newest valid checkpoint, and sets aside damaged ones after it."""
        found = next(format.complete_checkpoints(self.path, held=False), None)
        newest = Checkpoint(*found) if found else None
        for step, path in format.checkpoints(self.path).items():
            if newest is None or step > newest.progress.step:
                set_aside(path, "damaged")
        return newest

    def begin(
        self, config: Config, config_file: Path | None, today: date, setup: RunRecord
    ) -> None:
        """Writes run.json and args.yaml. `setup` has the keys that describe the model and data."""
        if not self.holds(self.path):
            self.create()
            # It was removed, and another run may have been here in the meantime.
            is_same_base = self.base_record in (None, setup["base"])
            self.check(setup["identity"], [] if is_same_base else ["the model is another"])
        if not config.no_ckpt:
            require_writable(self.path / "checkpoints")
        for within in ("", "checkpoint_*/", "checkpoint_*/state/"):  # writes that a kill cut short
            for leftover in list(self.path.glob(f"checkpoints/{within}.*{PARTIAL}")):
                with warning_on_failure(f"Remove {leftover} yourself: nothing needs it."):
                    remove(leftover)
        self._status |= {"status": "live", "result": None}
        earlier = self.record
        is_same_run = self.has_results or earlier.get("identity") == setup["identity"]
        self.record = {
            "format_version": format.FORMAT_VERSION,
            "id": earlier["id"] if is_same_run else uuid.uuid4().hex[:16],
            **self._status,
            "launch": earlier.get("launch", 0) + 1 if is_same_run else 1,
            "launch_id": uuid.uuid4().hex[:16],
            "versions": library_versions(),
            "date": today.isoformat(),
            "reader": changes.READER,
            "working_folder": str(Path.cwd()),
            **setup,
            "config": public_dict(config),
        }
        if self.has_results:
            for key in _KEPT_ON_RESUMING:
                if key in earlier:
                    self.record[key] = earlier[key]
        if self.has_results and earlier.get("finished"):  # other runs may have started from its end
            steps = {*earlier.get("final_steps", []), earlier.get("last_step", self._newest_step())}
            if best := best_of_run(self.path, earlier["id"]):
                steps.add(best.step)
            self.record["final_steps"] = sorted(steps)
        write_json(self.path / RUN_FILE, self.record)
        if config_file is None or config_file.resolve() != (self.path / "args.yaml").resolve():
            self._write_args()

    def require_optimizer_state(self, checkpoint: Checkpoint) -> None:
        if checkpoint.manifest["optimizer"] is None:
            raise DifferentRun(
                f"{self.path} dropped its optimizer state when it finished, so it can't resume. "
                f"Start a run in a new run_dir, with --init_from {shlex.quote(str(self.path))}"
            )

    def _write_args(self) -> None:
        text = yaml.safe_dump(self.record["config"], sort_keys=False, allow_unicode=True)
        write_text(self.path / "args.yaml", text)

    def holds(self, path: Path) -> bool:
        """Says whether `path` is still the folder that this run locked. It is thread-safe."""
        return path == self.path and self._lock.is_on(path) and (path / RUN_FILE).exists()

    def current(self) -> Path:
        """Returns the folder to write to: a new one, if this was removed, emptied or replaced."""
        if not self.holds(self.path) and not self._regain_lock():
            self._move()
        return self.path

    def _regain_lock(self) -> bool:
        """Locks it again if only the lock file was removed, as scratch disk cleaners do."""
        try:
            is_ours = read_record(self.path).get("id") == self.record["id"]
            return is_ours and self._lock.take(self.path)
        except (OSError, UserError):
            return False

    def _move(self) -> None:
        lost = self.path
        name = f"{lost.absolute().name}.rescued-{uuid.uuid4().hex[:6]}"
        for parent in (lost.absolute().parent, cache_root(), Path(tempfile.gettempdir())):
            try:
                (parent / name).mkdir()
                write_json(parent / name / RUN_FILE, self.record)
                self._lock.take(parent / name)
            except OSError:
                continue
            self.path = parent / name
            log.warning(
                f"{lost} was removed or replaced during this run, which now saves to {self.path}. "
                f"To resume it, add --run_dir {self.path}"
            )
            self.note(config=self.record["config"] | {"run_dir": str(self.path)})
            with warning_on_failure("The config is in run.json too."):
                self._write_args()
            return
        raise UserError(f"{lost} was removed during this run, and no other folder can be written.")

    def note(self, **fields: Unpack[RunRecord]) -> None:
        self.record |= fields
        with warning_on_failure(f"{RUN_FILE} is not up to date."):
            write_json(self.path / RUN_FILE, self.record)

    def note_divergence(self, step: int) -> None:
        """Lets the next launch change what it takes to get past that step."""
        self.current()
        self.note(diverged_at=step)

    def finish(self, step: int) -> None:
        self.current()
        self.note(finished=True, last_step=step)

    def close(self) -> None:
        self._lock.release()
