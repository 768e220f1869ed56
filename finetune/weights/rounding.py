"""Rounds trained weights to 16 bits without losing what training added to them.

A base's weights lie on the 16-bit grid, and many updates are less than half of its step, so
rounding to the nearest value would undo them. Stochastic rounding goes up or down with the odds
that make the result right on average. A tensor's name seeds its noise, so an export repeats.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

from finetune.weights.tensors import Lazy

CHUNK = 2**17  # numbers in float32 at a time
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's mantissa


class StochasticRounding:
    """Rounds the chunks of one tensor, which must come in the same order each time."""

    def __init__(self, name: str) -> None:
        # NumPy keeps the raw stream of this generator the same in every release.
        self._generator = np.random.PCG64(zlib.crc32(name.encode()))

    def to(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the values in `dtype`. One that it can hold exactly stays as it is."""
        if dtype not in _DROPPED_BITS or values.dtype == dtype:
            return values.to(dtype)
        dropped = (1 << _DROPPED_BITS[dtype]) - 1
        count = values.numel()
        noise = self._generator.random_raw(count // 4 + 1).view(np.uint16)[:count] & dropped
        bits = torch.from_numpy(noise.astype(np.int32)).view(values.shape)
        bits += values.float().view(torch.int32)
        bits &= ~dropped
        return bits.view(torch.float32).to(dtype)


def rounded(name: str, trained: Lazy, dtype: torch.dtype) -> Lazy:
    """Returns a trained tensor in `dtype`, rounded stochastically if that has 16 bits."""
    if dtype not in _DROPPED_BITS or trained.dtype == dtype:
        return trained.to(dtype)

    def load() -> Tensor:
        rounding = StochasticRounding(name)
        source = trained.load().reshape(-1)
        result = torch.empty(len(source), dtype=dtype)
        for start in range(0, len(source), CHUNK):
            result[start : start + CHUNK] = rounding.to(source[start : start + CHUNK], dtype)
        return result.view(trained.shape)

    return Lazy(trained.shape, dtype, load)
