"""Tensors that are read when asked for, and written one at a time."""

import json
import math
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.errors import UserError, brief

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


@dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "Lazy":
        return Lazy(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(
        self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None
    ) -> "Lazy":
        return Lazy(shape or self.shape, self.dtype, lambda: change(self.load()))

    def to(self, dtype: torch.dtype | None) -> "Lazy":
        if dtype is None:
            return self
        return Lazy(self.shape, dtype, lambda: self.load().to(dtype))


Tensors = dict[str, Lazy]


def concatenated(parts: list[Lazy], axis: int = 0) -> Lazy:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)

    def load() -> Tensor:
        return torch.cat([part.load() for part in parts], axis)

    return Lazy(tuple(shape), parts[0].dtype, load)


def total_bytes(tensors: Tensors) -> int:
    return sum(lazy.nbytes for lazy in tensors.values())


def _load_safetensor(path: Path, name: str) -> Tensor:
    # Mapped anew for each tensor, so that the pages of those already read are let go.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _unsupported(path: Path, name: str, dtype: object) -> UserError:
    return UserError(
        f"{path}: {name} is stored as {dtype}, so this checkpoint is quantised. "
        "Use the original 16-bit model, with `quantize: nf4` or `int8` to save memory."
    )


def _open_safetensors(path: Path) -> Tensors:
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                entry = file.get_slice(name)
                code = entry.get_dtype()
                if code not in _DTYPES:
                    raise _unsupported(path, name, code)
                load = partial(_load_safetensor, path, name)
                tensors[name] = Lazy(tuple(entry.get_shape()), _DTYPES[code], load)
    except SafetensorError as error:
        raise UserError(
            f"{path} is cut off or damaged ({brief(error)}). Download or copy it again."
        ) from error
    return tensors


def _holds_only_tensors(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    return all(isinstance(value, Tensor) for value in content.values())


def _open_pickle(path: Path) -> Tensors:
    try:
        content = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than tensors, and could run code. Use a safetensors copy."
        ) from error
    except (RuntimeError, EOFError, ValueError, OSError) as error:
        raise UserError(
            f"{path} is cut off, damaged or not a PyTorch file. Download or copy it again."
        ) from error
    if not _holds_only_tensors(content):
        raise UserError(
            f"{path} is not a mapping of names to tensors. Give the model's own weights."
        )
    for name, tensor in content.items():
        if tensor.dtype not in _DTYPES.values():
            raise _unsupported(path, name, tensor.dtype)
    return {name: Lazy.of(tensor.detach()) for name, tensor in content.items()}


def open_tensors(path: Path) -> Tensors:
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path, or download it again.")
    if path.suffix == ".safetensors":
        return _open_safetensors(path)
    return _open_pickle(path)


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """The safetensors library wants every tensor in memory at once; the format doesn't."""
    # With the widest dtypes first, every tensor is aligned.
    in_order = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = _header(in_order, metadata or {})
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name, lazy in in_order.items():
            tensor = lazy.load()
            assert tuple(tensor.shape) == lazy.shape, name
            assert tensor.dtype == lazy.dtype, name
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor  # before the next one is read


def _header(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, lazy in tensors.items():
        header[name] = {
            "dtype": codes[lazy.dtype],
            "shape": lazy.shape,
            "data_offsets": [offset, offset + lazy.nbytes],
        }
        offset += lazy.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    padding = -len(encoded) % 8  # so that the tensors start aligned
    return encoded + b" " * padding
