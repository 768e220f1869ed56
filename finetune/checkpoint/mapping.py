"""Reads some rows of a checkpoint's tensor, which torch.distributed.checkpoint reads only whole.

It stores each tensor as an archive of `torch.save`: a zip file with no compression, which holds a
pickle that describes the tensor, and its bytes.
"""

import mmap
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, cast

import torch

from finetune.weights.tensors import Lazy, mapped

# A zip entry's header, of which only the lengths of the name and the padding after it are read.
_ENTRY_HEADER = struct.Struct("<26xHH")


class _Description(pickle.Unpickler):
    """Gives the arguments that would rebuild a tensor, and imports and runs nothing."""

    def find_class(self, module: str, name: str) -> Any:
        return lambda *arguments: arguments

    def persistent_load(self, storage: Any) -> Any:
        return storage


class _Mapping(mmap.mmap):
    def seekable(self) -> bool:  # zipfile asks, and Python's own has this only since 3.13
        return True


def rows_in_archive(whole: Lazy, path: Path, offset: int, length: int, span: slice) -> Lazy:
    """Returns rows of `whole`, whose archive is `length` bytes at `offset` in the file."""
    # zipfile reads from a file's end, and allows for whatever comes before the archive.
    with (
        path.open("rb") as file,
        _Mapping(file.fileno(), offset + length, access=mmap.ACCESS_READ) as content,
        zipfile.ZipFile(cast(IO[bytes], content)) as archive,
    ):
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        with archive.open(entries["data.pkl"]) as description:
            _, first, shape, strides, *_ = _Description(description).load()
        values = entries["data/0"]
        lengths = _ENTRY_HEADER.unpack_from(content, values.header_offset)
    start = values.header_offset + _ENTRY_HEADER.size + sum(lengths)
    row_major = torch.empty(whole.shape, device="meta").stride()
    if (first, shape, strides, values.file_size) != (0, whole.shape, row_major, whole.nbytes):
        return whole.sliced(span)
    return mapped(path, path.stat().st_size, start, whole.shape, whole.dtype).sliced(span)
