"""Rounds trained weights to 16 bits without losing what training added to them.

A base's weights lie on the 16-bit grid, and many updates are less than half of its step, so
rounding to the nearest value would undo them. Stochastic rounding goes up or down with the odds
that make the result right on average. A tensor's name seeds its noise, so an export repeats.
"""

import math
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finetune.weights.tensors import Lazy

CHUNK = 2**17  # numbers in float32 at a time
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's mantissa


def _draws(size: int) -> int:
    return size // 4 + 1  # each has 64 bits


class StochasticRounding:
    """Rounds the chunks of one tensor, which must come in the same order each time."""

    def __init__(self, name: str) -> None:
        # NumPy keeps the raw stream of this generator the same in every release.
        self._generator = np.random.PCG64(zlib.crc32(name.encode()))

    def skip(self, chunks: int, size: int) -> None:
        """Goes on as if it had rounded so many chunks of `size` numbers."""
        self._generator.advance(chunks * _draws(size))

    def to(self, values: Tensor, dtype: torch.dtype, offset: int = 0) -> Tensor:
        """Returns the values in `dtype`. One that it can hold exactly stays as it is.

        The values are those of a chunk from its number `offset` on.
        """
        if dtype not in _DROPPED_BITS or values.dtype == dtype:
            return values.to(dtype)
        dropped = (1 << _DROPPED_BITS[dtype]) - 1
        size = offset + values.numel()
        noise = self._generator.random_raw(_draws(size)).view(np.uint16)[offset:size] & dropped
        bits = torch.from_numpy(noise.astype(np.int32)).view(values.shape)
        bits += values.float().view(torch.int32)
        bits &= ~dropped
        return bits.view(torch.float32).to(dtype)


def rounded(name: str, trained: Lazy, dtype: torch.dtype) -> Lazy:
    """Returns a trained tensor in `dtype`, rounded stochastically if that has 16 bits."""
    if dtype not in _DROPPED_BITS or trained.dtype == dtype:
        return trained.to(dtype)

    def load(source: Lazy, first: int) -> Tensor:
        """Rounds the numbers of the flattened tensor from `first` on, which `source` holds."""
        rounding = StochasticRounding(name)
        rounding.skip(first // CHUNK, CHUNK)
        values = source.load().reshape(-1)
        result = torch.empty(len(values), dtype=dtype)
        for start in range(-(first % CHUNK), len(values), CHUNK):
            chunk = slice(max(start, 0), start + CHUNK)
            result[chunk] = rounding.to(values[chunk], dtype, offset=chunk.start - start)
        return result.view(source.shape)

    def part(span: slice) -> Lazy:
        rows = trained.sliced(span)
        return Lazy(rows.shape, dtype, partial(load, rows, span.start * math.prod(rows.shape[1:])))

    whole = Lazy(trained.shape, dtype, partial(load, trained, 0))
    return replace(whole, part=part if trained.part else None)
