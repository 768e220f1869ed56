"""A checkpoint's state/ folder: a manifest, and fp32 tensors in torch.distributed.checkpoint."""

import hashlib
import json
import pickle
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from finetune.errors import UserError, log
from finetune.files import file_digest, read_json, write_json
from finetune.weights.tensors import Lazy, Tensors

FORMAT_VERSION = 1
MANIFEST = "state/manifest.json"
_NAME = re.compile(r"checkpoint_(\d{6,})")
# By module, all that a part's pickled index may refer to.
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


class Damaged(UserError):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        if name == "PosixPath":  # its module differs between versions of Python
            return Path
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """PyTorch's own reader would unpickle anything that it finds in the index."""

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

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


def write_part(checkpoint: Path, number: int, tensors: dict[str, Tensor]) -> None:
    folder = checkpoint / "state" / f"part_{number:03d}"
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, no_dist=True)
    except dcp.CheckpointException as error:
        failure, _ = error.failures[0]
        raise _os_error_behind(failure) or failure from None


def _os_error_behind(error: BaseException | None) -> OSError | None:
    """torch.save hides a full disk behind an error of its own."""
    while error is not None:
        if isinstance(error, OSError):
            return error
        error = error.__context__
    return None


def _load(reader: _Reader, name: str, shape: tuple[int, ...]) -> Tensor:
    wanted = {name: torch.empty(shape)}
    dcp.load(wanted, storage_reader=reader, no_dist=True)
    return wanted[name]


def read_tensors(checkpoint: Path, group: str) -> Tensors:
    """The tensors saved as `group`/name."""
    prefix = f"{group}/"
    tensors = {}
    for part in sorted((checkpoint / "state").glob("part_*")):
        reader = _Reader(part)
        for name, item in reader.index.state_dict_metadata.items():
            if name.startswith(prefix) and isinstance(item, TensorStorageMetadata):
                shape = tuple(item.size)
                load = partial(_load, reader, name, shape)
                tensors[name.removeprefix(prefix)] = Lazy(shape, torch.float32, load)
    return tensors


def _seal(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def write_manifest(checkpoint: Path, content: dict[str, Any]) -> None:
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    files = {str(path.relative_to(checkpoint)): file_digest(path) for path in paths}
    manifest = {"format_version": FORMAT_VERSION, **content, "files": files}
    write_json(checkpoint / MANIFEST, manifest | {"checksum": _seal(manifest)})


def read_manifest(checkpoint: Path, verify: bool = True) -> dict[str, Any]:
    try:
        manifest = read_json(checkpoint / MANIFEST)
    except (UserError, FileNotFoundError) as error:
        raise Damaged(f"{checkpoint} is damaged: {MANIFEST} is missing or unreadable.") from error
    checksum = manifest.pop("checksum", None)
    if checksum != _seal(manifest):
        raise Damaged(f"{checkpoint} is damaged: {MANIFEST} has changed since it was written.")
    version = manifest["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{checkpoint} has format version {version}. Upgrade shardtune to open it.")
    if verify:
        _check_files(checkpoint, manifest["files"])
    return manifest


def _check_files(checkpoint: Path, digests: dict[str, str]) -> None:
    for name, digest in digests.items():
        path = checkpoint / name
        if not path.is_file() or file_digest(path) != digest:
            raise Damaged(
                f"{checkpoint} is damaged: {name} is missing or has changed since it was written."
            )


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"checkpoint_{step:06d}"


def checkpoints(run_dir: Path) -> dict[int, Path]:
    """By step, newest first."""
    found = []
    for path in run_dir.glob("checkpoints/checkpoint_*"):
        match = _NAME.fullmatch(path.name)
        if match and path.is_dir():
            step = int(match[1])
            found.append((step, path))
    return dict(sorted(found, reverse=True))


def whole_checkpoints(run_dir: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in checkpoints(run_dir).values():
        try:
            yield path, read_manifest(path)
        except Damaged as error:
            log.warning(f"{error} Passing over it.")
