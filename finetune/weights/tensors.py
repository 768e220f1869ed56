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
        return Lazy(self.shape, dtype, lambda: self.load().to(dtype)) if dtype else self


Tensors = dict[str, Lazy]


def _load_safetensor(path: Path, name: str) -> Tensor:
    # Mapped anew for each tensor, so that the pages of those already read are let go.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _unsupported(path: Path, name: str, dtype: object) -> UserError:
    return UserError(
        f"{path}: {name} is stored as {dtype}, so this checkpoint is quantised. Use the original 16-bit model, "
        "with `quantize: nf4` or `int8` to save memory."
    )


def _open_safetensors(path: Path) -> Tensors:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            headers = {
                name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()
            }
    except SafetensorError as error:
        raise UserError(
            f"{path} is cut off or damaged ({brief(error)}). Download or copy it again."
        ) from error
    for name, (_, dtype) in headers.items():
        if dtype not in _DTYPES:
            raise _unsupported(path, name, dtype)
    return {
        name: Lazy(shape, _DTYPES[dtype], partial(_load_safetensor, path, name))
        for name, (shape, dtype) in headers.items()
    }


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
    if not isinstance(content, dict) or not all(
        isinstance(tensor, Tensor) for tensor in content.values()
    ):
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
    return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """The safetensors library wants every tensor in memory at once; the format doesn't."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    names = sorted(
        tensors, key=lambda name: -tensors[name].dtype.itemsize
    )  # widest first keeps them aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name in names:
        lazy = tensors[name]
        header[name] = {
            "dtype": codes[lazy.dtype],
            "shape": lazy.shape,
            "data_offsets": [offset, offset + lazy.nbytes],
        }
        offset += lazy.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for name in names:
            tensor = tensors[name].load()
            assert (tuple(tensor.shape), tensor.dtype) == (
                tensors[name].shape,
                tensors[name].dtype,
            ), name
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor
