"""A checkpoint's state/ folder: fp32 tensors in torch.distributed.checkpoint files, and a manifest."""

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
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata", "TensorStorageMetadata", "TensorProperties", "ChunkStorageMetadata", "MetadataIndex",
        "StorageMeta", "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}  # fmt: skip

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class Damaged(UserError):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return Path if name == "PosixPath" else super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """PyTorch's own reader would unpickle anything that it finds in the index."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self.index: Metadata = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise Damaged(f"{folder} is not a checkpoint of ours: {error}.") from error
        if not all(
            isinstance(item, TensorStorageMetadata)
            for item in self.index.state_dict_metadata.values()
        ):
            raise Damaged(f"{folder} is not a checkpoint of ours: it holds more than tensors.")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


def write_part(checkpoint: Path, number: int, tensors: dict[str, Tensor]) -> None:
    writer = dcp.FileSystemWriter(
        checkpoint / "state" / f"part_{number:03d}", per_thread_copy_ahead=0
    )
    try:
        dcp.save(tensors, storage_writer=writer, no_dist=True)
    except dcp.CheckpointException as error:
        cause: BaseException | None = error.failures[0][0]
        first = cause
        while cause is not None and not isinstance(
            cause, OSError
        ):  # torch.save hides a full disk behind its own error
            cause = cause.__context__
        raise cause or first or error from None


def _load(reader: _Reader, name: str, shape: tuple[int, ...]) -> Tensor:
    wanted = {name: torch.empty(shape)}
    dcp.load(wanted, storage_reader=reader, no_dist=True)
    return wanted[name]


def read_tensors(checkpoint: Path, group: str) -> Tensors:
    """The tensors saved as `group`/name."""
    tensors = {}
    for part in sorted((checkpoint / "state").glob("part_*")):
        reader = _Reader(part)
        for name, item in reader.index.state_dict_metadata.items():
            if name.startswith(f"{group}/") and isinstance(item, TensorStorageMetadata):
                shape = tuple(item.size)
                tensors[name.partition("/")[2]] = Lazy(
                    shape, torch.float32, partial(_load, reader, name, shape)
                )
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
    if manifest.pop("checksum", None) != _seal(manifest):
        raise Damaged(f"{checkpoint} is damaged: {MANIFEST} has changed since it was written.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} has format version {manifest['format_version']}. Upgrade shardtune to open it."
        )
    for name, digest in manifest["files"].items() if verify else ():
        if not (checkpoint / name).is_file() or file_digest(checkpoint / name) != digest:
            raise Damaged(
                f"{checkpoint} is damaged: {name} is missing or has changed since it was written."
            )
    return manifest


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"checkpoint_{step:06d}"


def checkpoints(run_dir: Path) -> dict[int, Path]:
    """By step, newest first."""
    matches = (
        (_NAME.fullmatch(path.name), path) for path in run_dir.glob("checkpoints/checkpoint_*")
    )
    return dict(
        sorted(
            ((int(match[1]), path) for match, path in matches if match and path.is_dir()),
            reverse=True,
        )
    )


def whole_checkpoints(run_dir: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in checkpoints(run_dir).values():
        try:
            yield path, read_manifest(path)
        except Damaged as error:
            log.warning(f"{error} Passing over it.")
