"""The stored formats: a run's run.json, and a checkpoint's state/ folder.

`RunRecord` lists the keys of run.json. state/ holds a `Manifest`, and fp32 tensors in the format of
torch.distributed.checkpoint. Keys that the types don't list are read and left alone.
"""

import hashlib
import json
import os
import pickle
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from finetune.checkpoint.mapping import rows_in_archive
from finetune.errors import UserError, log, os_error_behind
from finetune.io.files import discard, file_digest, make_parents, read_json, try_lock, write_json
from finetune.weights.record import BaseRecord
from finetune.weights.tensors import Lazy, Tensors

FORMAT_VERSION = 1
MANIFEST = "state/manifest.json"
RUN_FILE = "run.json"
_LOCKED_FILE = "state/part_000/.metadata"  # every checkpoint has it, and it is never replaced
_NAME = re.compile(r"checkpoint_(\d{6,})")
# A part's pickled index may refer only to these names, by module.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "ChunkStorageMetadata",
        "MetadataIndex",
        "StorageMeta",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class LaunchError(TypedDict):
    kind: str  # as `Failure` has it
    message: str


class LaunchResult(TypedDict):
    """The latest metrics, and the checkpoints by their paths from the run folder."""

    step: int
    loss: float | None
    eval_loss: float | None
    score: float | None
    best_eval_loss: float | None  # of the best checkpoint
    # GRPO has these, and null for the three losses.
    reward: NotRequired[float | None]
    eval_reward: NotRequired[float | None]
    best_eval_reward: NotRequired[float | None]
    checkpoint: str | None  # the newest
    best_checkpoint: str | None
    checkpoints: list[str]  # newest first


class MirrorState(TypedDict):
    step: int | None  # of the newest checkpoint that is known to be complete there
    error: str | None  # of the last upload


class StartedFrom(TypedDict):
    path: str  # absolute
    fingerprint: str  # of the adapter's weights


class OriginalModel(TypedDict):
    name: str
    bits_per_byte: NotRequired[float | None]  # on the validation set, once it is scored
    by_source: NotRequired[dict[str, float | None]]


class RunRecord(TypedDict, total=False):
    """What run.json holds.

    A launch that has not passed its checks has written only the first group of keys. Once there is
    an `id`, the second group is there too. Read any other key with `get`.
    """

    # The latest launch. Runs of the first release have only format_version.
    format_version: int
    status: Literal["live", "stopped", "failed", "finished"]
    host: str
    pid: int
    started_at: str  # in ISO 8601, UTC
    ended_at: str | None
    signal: str | None  # the name of the one that stopped it
    error: LaunchError | None
    result: LaunchResult | None  # None, or absent, until it ends

    # Every run that has begun.
    id: str
    date: str  # the day that chat templates print, in ISO 8601
    model: str  # the base's absolute path or hub name
    trainable: int  # parameters
    total: int
    identity: dict[str, Any]  # all that must be the same to resume, by the names in messages
    data: dict[str, Any]  # the data's statistics, with its `sources`, `steps` and `warnings`
    config: dict[str, Any]  # without secrets

    # Older runs lack these, until they are resumed.
    launch: int  # counts the launches that passed their checks
    launch_id: str  # two machines may count to the same launch
    versions: dict[str, str]  # of Python and the libraries
    reader: int  # the version of the data pipeline, which is 1 if absent
    working_folder: str  # where the config's relative paths start from
    base: BaseRecord
    has_tower: bool
    table_changes: dict[str, Any]  # how the base's embeddings were untied or resized
    chat_template: str | None  # its text, unless it is the model's own
    ranks: int  # the world size
    data_files: list[dict[str, Any]]  # for each source, its files and their SHA-256
    token_caches: list[str]  # their keys, in a run with images, so that an edited one can be named
    skipped_records: dict[str, int]  # by cause

    # Only where they apply.
    classes: list[dict[str, Any]]  # a classifier's labels
    started_from: StartedFrom  # the adapter that init_from named
    original: OriginalModel  # the model from before the vocabulary was extended
    functions: dict[str, str]  # a digest of the code of each reward, tool and environment
    edited_at: int  # the step after which that code last changed
    diverged_at: int  # a step
    finished: bool
    last_step: int  # of a finished run, which may have stopped early
    final_steps: list[int]  # the last and best of earlier launches that finished, never pruned
    mirror: MirrorState  # at the end of the launch


class Manifest(TypedDict):
    """What a checkpoint's manifest.json holds, apart from the `checksum` over all of it."""

    format_version: NotRequired[int]  # `write_manifest` adds it, so every stored one has it
    files: NotRequired[dict[str, str]]  # likewise: a SHA-256 by each path in the checkpoint
    run_id: str
    step: int
    packs: int | None  # trained so far, or None with records_per_step
    seed: int
    eval_loss: float | None
    eval_score: NotRequired[float | None]  # by the run's first metric. Older checkpoints lack it
    evaluation_owed: bool  # this step's evaluation is due, and has not been made
    optimizer: dict[str, float] | None  # its counters, or None once its state is dropped
    recipe: dict[str, Any]  # an `AdapterInfo`
    provenance: NotRequired[dict[str, Any]]  # see `provenance_of`. Older checkpoints lack it


def read_record(run_dir: Path) -> RunRecord:
    """Returns what the folder's run.json holds, or an empty record if it has none."""
    path = run_dir / RUN_FILE
    return cast(RunRecord, read_json(path)) if path.exists() else {}


class Damaged(UserError):
    """A checkpoint's files are missing, or are not what was written."""


class Gone(UserError):
    """A live run has pruned the checkpoint."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        if name == "PosixPath":  # its module differs between versions of Python
            return Path
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Reads a part with a restricted unpickler. PyTorch's would load anything in the index."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self.index: Metadata = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise Damaged(f"{folder} is not a checkpoint of ours: {error}.") from error
        items = self.index.state_dict_metadata.values()
        if not all(isinstance(item, TensorStorageMetadata) for item in items):
            raise Damaged(f"{folder} is not a checkpoint of ours: it holds more than tensors.")

    @cached_property
    def archives(self) -> dict[str, tuple[Path, int, int]]:
        """The file of each tensor's archive, with its offset and length there."""
        return {
            index.fqn: (Path(self.path, stored.relative_path), stored.offset, stored.length)
            for index, stored in self.index.storage_data.items()
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


class _Hold:
    """A shared lock that keeps every run from pruning the checkpoint while this object lives."""

    def __init__(self, checkpoint: Path) -> None:
        self.too_late = False  # a run is removing it at this moment
        try:
            descriptor = os.open(checkpoint / _LOCKED_FILE, os.O_RDONLY)
        except OSError:
            return  # reading it will say what is wrong
        weakref.finalize(self, os.close, descriptor)
        self.too_late = not try_lock(descriptor, shared=True)


_chosen: dict[Path, _Hold] = {}  # checkpoints whose tensors are yet to be opened


def hold(checkpoint: Path) -> None:
    """Keeps a live run from pruning the checkpoint until the tensors read from it are freed."""
    held = _Hold(checkpoint)
    if held.too_late:
        raise _pruned(checkpoint)
    _chosen[checkpoint] = held


@contextmanager
def holding(checkpoint: Path) -> Iterator[None]:
    """Keeps a live run from pruning the checkpoint inside the `with` block."""
    held = _Hold(checkpoint)
    try:
        if held.too_late or not checkpoint.exists():
            raise _pruned(checkpoint)
        yield
    finally:
        del held  # a traceback would keep it


def _pruned(checkpoint: Path) -> Gone:
    return Gone(
        f"{checkpoint} has just been removed, as a live run does with its old checkpoints. "
        "Give the run folder, for its newest."
    )


def remove_unless_held(checkpoint: Path) -> None:
    with (checkpoint / _LOCKED_FILE).open("r+b") as file:  # NFS locks only what may be written
        if try_lock(file.fileno()):
            discard(checkpoint)


def write_part(checkpoint: Path, number: int, tensors: dict[str, Tensor]) -> None:
    folder = checkpoint / "state" / f"part_{number:03d}"
    make_parents(folder)
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, no_dist=True)
    except dcp.CheckpointException as error:
        failure, _ = error.failures[0]
        raise os_error_behind(failure) or failure from None


def _load(reader: _Reader, name: str, shape: tuple[int, ...], held: _Hold) -> Tensor:
    """Reads one tensor. `held` is an argument so that the lock lives as long as the loader."""
    wanted = {name: torch.empty(shape)}
    # To flatten, it would go through every name in the index for each tensor.
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    dcp.load(wanted, storage_reader=reader, planner=planner, no_dist=True)
    return wanted[name]


def read_tensors(checkpoint: Path, group: str) -> Tensors:
    """Returns the tensors saved as `group`/name, lazily. They take over an earlier `hold`."""
    held = _Hold(checkpoint)
    _chosen.pop(checkpoint, None)
    if held.too_late or not checkpoint.exists():
        raise _pruned(checkpoint)
    prefix = f"{group}/"
    tensors = {}
    for part in sorted((checkpoint / "state").glob("part_*")):
        reader = _Reader(part)
        for name, item in reader.index.state_dict_metadata.items():
            if name.startswith(prefix) and isinstance(item, TensorStorageMetadata):
                shape = tuple(item.size)
                whole = Lazy(shape, torch.float32, partial(_load, reader, name, shape, held))
                rows = partial(rows_in_archive, whole, *reader.archives[name])
                tensors[name.removeprefix(prefix)] = replace(whole, part=rows)
    return tensors


def drop_optimizer(checkpoint: Path, manifest: Manifest) -> bool:
    """Removes the optimizer's parts. Returns False if it shares its parts with the weights."""
    parts = []
    for part in sorted((checkpoint / "state").glob("part_*")):
        names = _Reader(part).index.state_dict_metadata
        if not any(name.startswith("weights/") for name in names):
            parts.append(part)
    if not parts:
        return manifest["optimizer"] is None
    dropped = tuple(f"state/{part.name}/" for part in parts)
    files = {name: sha for name, sha in manifest["files"].items() if not name.startswith(dropped)}
    manifest.update({"files": files, "optimizer": None})
    write_manifest(checkpoint, manifest)  # first, so that it is valid at every moment
    for part in parts:
        discard(part)
    return True


def _seal(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def sealed(manifest: Manifest) -> dict[str, Any]:
    return {**manifest, "checksum": _seal(manifest)}


def unsealed(content: dict[str, Any]) -> Manifest | None:
    """Returns the manifest without its checksum, or None if that does not match."""
    manifest = dict(content)
    checksum = manifest.pop("checksum", None)
    return cast(Manifest, manifest) if checksum == _seal(manifest) else None


def digests(folder: Path) -> dict[str, str]:
    """Returns the SHA-256 of every file under the folder, by its relative path."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): file_digest(path) for path in paths}


def write_manifest(checkpoint: Path, content: Manifest) -> Manifest:
    """Writes and returns the manifest. Unless `content` has `files`, it lists every file."""
    manifest: Manifest = {"format_version": FORMAT_VERSION, **content}
    if "files" not in manifest:
        manifest["files"] = digests(checkpoint)
    write_json(checkpoint / MANIFEST, sealed(manifest))
    return manifest


def read_manifest(checkpoint: Path, verify: bool = True) -> Manifest:
    try:
        manifest = _sealed_manifest(checkpoint)
        if verify:
            _check_state(checkpoint, manifest["files"])
    except (Damaged, FileNotFoundError):
        if checkpoint.exists():
            raise
        raise _pruned(checkpoint) from None
    return manifest


def _sealed_manifest(checkpoint: Path) -> Manifest:
    try:
        manifest = unsealed(read_json(checkpoint / MANIFEST))
    except (UserError, FileNotFoundError) as error:
        raise Damaged(f"{checkpoint} is damaged: {MANIFEST} is missing or unreadable.") from error
    if manifest is None:
        raise Damaged(f"{checkpoint} is damaged: {MANIFEST} has changed since it was written.")
    version = manifest["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{checkpoint} has format version {version}. Upgrade shardtune to open it.")
    return manifest


def is_state(name: str) -> bool:
    """Says whether a file is training state. The others are for serving, and may be edited."""
    return name.startswith("state/")


def _check_state(checkpoint: Path, files: dict[str, str]) -> None:
    for name in filter(is_state, files):
        path = checkpoint / name
        if not path.is_file() or file_digest(path) != files[name]:
            raise Damaged(
                f"{checkpoint} is damaged: {name} is missing or has changed since it was written."
            )


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"checkpoint_{step:06d}"


def step_in(name: str) -> int | None:
    """Returns the step in a checkpoint's folder name, or None for any other name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def checkpoints(run_dir: Path) -> dict[int, Path]:
    """Returns the checkpoints by step, newest first, as of one moment even while a run prunes."""
    folder = run_dir / "checkpoints"
    if not folder.is_dir():
        return {}
    found = []
    for entry in list(os.scandir(folder)):
        step = step_in(entry.name)
        if step is not None and entry.is_dir():
            found.append((step, folder / entry.name))
    return dict(sorted(found, reverse=True))


def complete_checkpoints(run_dir: Path, held: bool = True) -> Iterator[tuple[Path, Manifest]]:
    """Yields the valid checkpoints, newest first. With `held`, the last yielded stays held."""
    tried: set[Path] = set()
    # Listed anew each time: if a live run has pruned one, it has saved a newer one.
    while untried := [path for path in checkpoints(run_dir).values() if path not in tried]:
        path = untried[0]
        tried.add(path)
        try:
            if held:
                hold(path)
            manifest = read_manifest(path)
        except Gone:
            pass
        except Damaged as error:
            log.warning(f"{error} Skipping it.")
        else:
            this_run = read_record(run_dir).get("id")
            if manifest["run_id"] != this_run and (run_dir / RUN_FILE).exists():
                raise UserError(
                    f"{path} was saved by run {manifest['run_id']}, and {run_dir} holds run "
                    f"{this_run}. Move it out of the run folder."
                )
            yield path, manifest
        _chosen.pop(path, None)
