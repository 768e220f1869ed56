"""Sends rank 0's tensors to every rank, one at a time, or a piece of one at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.weights.tensors import Lazy, Tensors

# Decoding on the device needs room for a tensor, for two copies that fusing or quantising it
# may make, and for the temporaries of one chunk.
_DECODED_COPIES = 3
_DECODING_BYTES = 2**28


def stream(runtime: Runtime, tensors: Tensors | None, take: Callable[[str, Tensor], None]) -> None:
    """Calls take(name, full tensor) on every rank. Only rank 0 has `tensors`. A collective."""
    stream_pieces(runtime, tensors, lambda *_: None, lambda name, _, full: take(name, full))


def stream_pieces(
    runtime: Runtime,
    tensors: Tensors | None,
    piece_height: Callable[[str, Lazy], int | None],
    take: Callable[[str, int | None, Tensor], None],
) -> None:
    """Calls take(name, first row, rows) on every rank for each piece of each tensor. A collective.

    Only rank 0 has `tensors`, and calls `piece_height`. Where that gives None, the tensor comes
    whole, and its first row is None.
    """

    def headers() -> dict[str, tuple[tuple[int, ...], torch.dtype, int | None]]:
        assert tensors is not None
        return {
            name: (lazy.shape, lazy.dtype, piece_height(name, lazy))
            for name, lazy in tensors.items()
        }

    def sent(lazy: Lazy | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return runtime.broadcast(_read(lazy, runtime) if lazy else None, shape, dtype)

    # Nothing here holds a reference to a piece, so it is freed before the next is read.
    for name, (shape, dtype, height) in runtime.from_rank0(headers).items():
        lazy = None if tensors is None else tensors[name]
        if height is None:
            take(name, None, sent(lazy, shape, dtype))
            continue
        if lazy and not lazy.part:  # or each piece would make all of it again
            lazy = Lazy.of(lazy.load())
        for first in range(0, shape[0], height):
            stop = min(first + height, shape[0])
            piece = lazy and lazy.sliced(slice(first, stop))
            take(name, first, sent(piece, (stop - first, *shape[1:]), dtype))


def _read(lazy: Lazy, runtime: Runtime) -> Tensor:
    """Reads a tensor on the host, or decodes a quantised one on the device if that has room."""
    if lazy.decode is None or runtime.backend.static_shapes:  # each shape would be compiled
        return lazy.load()
    in_use, _ = runtime.memory()
    if in_use + _DECODED_COPIES * lazy.nbytes + _DECODING_BYTES > runtime.capacity():
        return lazy.load()
    return lazy.decode(runtime.device.torch_device)
