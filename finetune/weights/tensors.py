"""Reads and writes weights files one tensor at a time, so that no model has to fit in memory."""

import json
import math
import pickle
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter, methodcaller
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.errors import MissingFile, UserError, brief

FLOAT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_HEADER_LENGTH = struct.Struct("<Q")
HOST = torch.device("cpu")


@dataclass(frozen=True)
class Lazy:
    """A tensor whose shape and dtype are known, and whose values each `load` reads anew."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    # A quantised tensor can also be made on a device, from codes that are cheaper to send there.
    decode: Callable[[torch.device], Tensor] | None = None
    # Some can make a span of their first axis without the rest. Call `sliced`, and not this.
    part: Callable[[slice], "Lazy"] | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Lazy":
        shape = tuple(tensor.shape)
        return Lazy(shape, tensor.dtype, lambda: tensor, part=lambda span: Lazy.of(tensor[span]))

    @staticmethod
    def decoded(
        shape: tuple[int, ...], dtype: torch.dtype, decode: Callable[[torch.device], Tensor]
    ) -> "Lazy":
        return Lazy(shape, dtype, partial(decode, HOST), decode)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load_on(self, device: torch.device) -> Tensor:
        return self.decode(device) if self.decode else self.load().to(device)

    def map(
        self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None
    ) -> "Lazy":
        """Returns the tensor after a change, which must give the same on any device."""
        return made_from(
            [self], shape or self.shape, self.dtype, lambda device: change(self.load_on(device))
        )

    def sliced(self, span: slice) -> "Lazy":
        """Returns a span of the first axis. Without `part`, loading it loads the whole tensor."""
        start, stop, _ = span.indices(self.shape[0])
        if stop - start == self.shape[0]:
            return self
        if self.part:
            return self.part(slice(start, stop))
        return self.map(itemgetter(span), (stop - start, *self.shape[1:]))

    def map_rows(
        self,
        change: Callable[[Tensor], Tensor],
        shape: tuple[int, ...] | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Lazy":
        """Does `map`, and keeps `part`, for a change that works on any number of rows.

        A row is an index of the first axis. It may become several, or several may become one.
        """
        new_shape = shape or self.shape
        changed = made_from(
            [self], new_shape, dtype or self.dtype, lambda device: change(self.load_on(device))
        )

        def part(span: slice) -> Lazy:
            groups = math.gcd(self.shape[0], new_shape[0])
            before, after = self.shape[0] // groups, new_shape[0] // groups  # a group's rows
            first, last = span.start // after, math.ceil(span.stop / after)
            source = self.sliced(slice(first * before, last * before))
            covering = source.map(change, ((last - first) * after, *new_shape[1:]))
            wanted = slice(span.start - first * after, span.stop - first * after)
            return replace(covering, dtype=changed.dtype).sliced(wanted)

        return replace(changed, part=part if self.part else None)

    def to(self, dtype: torch.dtype | None) -> "Lazy":
        return self if dtype is None else self.map_rows(methodcaller("to", dtype), dtype=dtype)


Tensors = dict[str, Lazy]


def made_from(
    sources: Iterable[Lazy],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    make: Callable[[torch.device], Tensor],
) -> Lazy:
    """Returns what `make` gives on the host, or also on a device if any source is quantised."""
    if any(source.decode for source in sources):
        return Lazy.decoded(shape, dtype, make)
    return Lazy(shape, dtype, partial(make, HOST))


def concatenated(parts: list[Lazy], axis: int = 0) -> Lazy:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)

    def make(device: torch.device) -> Tensor:
        return torch.cat([part.load_on(device) for part in parts], axis)

    def part(span: slice) -> Lazy:
        overlapping = []
        first = 0
        for each in parts:
            if span.start < first + each.shape[0] and first < span.stop:
                own = slice(max(span.start - first, 0), span.stop - first)
                overlapping.append(each.sliced(own))
            first += each.shape[0]
        return concatenated(overlapping)

    whole = made_from(parts, tuple(shape), parts[0].dtype, make)
    return replace(whole, part=part if axis == 0 else None)


def with_rows(matrix: Lazy, rows: Lazy, indices: list[int]) -> Lazy:
    """Returns a copy of the matrix, in the dtype of `rows`, with those rows at `indices`."""

    def load() -> Tensor:
        copied = matrix.load().to(rows.dtype, copy=True)
        copied[indices] = rows.load()
        return copied

    return Lazy(matrix.shape, rows.dtype, load)


def times(lazy: Lazy, factor: float) -> Lazy:
    return lazy.to(torch.float32).map_rows(lambda tensor: tensor * factor)


def zeros(shape: tuple[int, ...]) -> Lazy:
    return Lazy(shape, torch.float32, lambda: torch.zeros(shape))


def total_bytes(tensors: Tensors) -> int:
    return sum(lazy.nbytes for lazy in tensors.values())


def stated_dtype(sections: Iterable[dict[str, Any]]) -> torch.dtype | None:
    """Returns the first dtype that these sections of a config.json state."""
    names = (str(section.get("dtype") or section.get("torch_dtype")) for section in sections)
    return next((FLOAT_DTYPES[name] for name in names if name in FLOAT_DTYPES), None)


def mapped(
    path: Path, file_size: int, start: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Lazy:
    """Returns the tensor whose bytes begin at `start` in a file."""
    stop = start + math.prod(shape) * dtype.itemsize

    def load() -> Tensor:
        """Memory-maps this tensor alone, so that its pages are released with it."""
        if path.stat().st_size != file_size:
            raise UserError(f"{path} changed while it was being read. Run the command again.")
        if start == stop:
            return torch.empty(shape, dtype=dtype)
        storage = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=stop)
        content = torch.empty(0, dtype=torch.uint8).set_(storage[start:stop])
        if start % dtype.itemsize:  # older writers did not align their tensors
            content = content.clone()
        return content.view(dtype).view(shape)

    def part(span: slice) -> Lazy:
        first = start + span.start * (stop - start) // shape[0]
        return mapped(path, file_size, first, (span.stop - span.start, *shape[1:]), dtype)

    return Lazy(shape, dtype, load, part=part)


def _unsupported(path: Path, name: str, dtype: object) -> UserError:
    return UserError(
        f"{path}: {brief(name)} is stored as {dtype}, which is not supported. "
        "Use the original 16-bit model, with `quantize: nf4` or `int8` to save memory."
    )


def _open_safetensors(path: Path) -> Tensors:
    """Reads the header once. The library, which checks it, would parse it for each mapping."""
    try:
        with safe_open(path, "pt") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise UserError(
            f"{path} is cut off or damaged ({brief(error)}). Download or copy it again."
        ) from error
    with path.open("rb") as file:
        (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        header = json.loads(file.read(length))
        data_start = file.tell()
    file_size = path.stat().st_size
    tensors = {}
    for name in names:
        code = header[name]["dtype"]
        if code not in _SAFETENSORS_DTYPES:
            raise _unsupported(path, name, code)
        start, _ = header[name]["data_offsets"]
        shape = tuple(header[name]["shape"])
        dtype = _SAFETENSORS_DTYPES[code]
        tensors[name] = mapped(path, file_size, data_start + start, shape, dtype)
    return tensors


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
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise UserError(
            f"{path} is not a mapping of names to tensors. Give the model's own weights."
        )
    for name, tensor in content.items():
        if tensor.dtype not in _SAFETENSORS_DTYPES.values():
            raise _unsupported(path, name, tensor.dtype)
    return {name: Lazy.of(tensor.detach()) for name, tensor in content.items()}


def open_tensors(path: Path) -> Tensors:
    if not path.is_file():
        raise MissingFile(f"{path} does not exist. Check the path, or download it again.")
    if path.suffix == ".safetensors":
        return _open_safetensors(path)
    return _open_pickle(path)


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """Writes the tensors one at a time. The safetensors library needs them all in memory."""
    # With the widest dtypes first, every tensor is aligned.
    in_order = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = _header(in_order, metadata or {})
    with path.open("wb") as file:
        file.write(_HEADER_LENGTH.pack(len(header)) + header)
        for name, lazy in in_order.items():
            tensor = lazy.load()
            assert tuple(tensor.shape) == lazy.shape, name
            assert tensor.dtype == lazy.dtype, name
            if tensor.numel():
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor  # before the next one is read


def _header(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    codes = {dtype: code for code, dtype in _SAFETENSORS_DTYPES.items()}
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
