"""Sends rank 0's tensors to every rank, one at a time."""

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

    def headers() -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        assert tensors is not None
        return {name: (lazy.shape, lazy.dtype) for name, lazy in tensors.items()}

    def read(name: str) -> Tensor | None:
        return None if tensors is None else _read(tensors[name], runtime)

    for name, (shape, dtype) in runtime.from_rank0(headers).items():
        # Nothing here holds a reference to the tensor, so it is freed before the next is read.
        take(name, runtime.broadcast(read(name), shape, dtype))


def _read(lazy: Lazy, runtime: Runtime) -> Tensor:
    """Reads a tensor on the host, or decodes a quantised one on the device if that has room."""
    if lazy.decode is None or runtime.backend.static_shapes:  # each shape would be compiled
        return lazy.load()
    in_use, _ = runtime.memory()
    if in_use + _DECODED_COPIES * lazy.nbytes + _DECODING_BYTES > runtime.capacity():
        return lazy.load()
    return lazy.decode(runtime.device.torch_device)
