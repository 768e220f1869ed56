"""Finds the tokens whose rows of the embedding or the head pre-training never reached.

Weight decay takes such a row of an untied embedding to zero, as in Llama 3 and Qwen2.5. In a head,
all of them get the same gradient and end as near copies, so no hidden state can favour one. Tools
that fix or resize an embedding set them to its mean row.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.weights.base import BaseModel
from model.rows import Rows

_CHUNK_ROWS = 4096  # in fp32 at a time
# These are shares of a row's norm. SmolLM2's untrained rows lie 0.001 apart, and instruction
# tuning moved its chat tokens 0.12 away from them.
_ZERO = 0.001
_SAME = 0.01
_NEAR = 0.05


class _Distances(NamedTuple):
    """Distances of some tokens' rows, each (tokens,), as a share of the median row's norm."""

    to_zero: Tensor
    to_mean: Tensor
    to_another: Tensor

    @staticmethod
    def of(matrix: Tensor, tokens: Tensor) -> "_Distances":
        rows = matrix[tokens].float()
        total = torch.zeros(matrix.shape[1])
        nearest = torch.full((len(rows),), torch.inf)
        norms = []
        for start in range(0, len(matrix), _CHUNK_ROWS):
            chunk = matrix[start : start + _CHUNK_ROWS].float()
            is_itself = tokens[:, None] == torch.arange(start, start + len(chunk))
            apart = torch.cdist(rows, chunk).masked_fill_(is_itself, torch.inf)
            nearest = torch.minimum(nearest, apart.amin(1))
            total += chunk.sum(0)
            norms.append(chunk.norm(dim=1))
        typical = torch.cat(norms).median()
        to_mean = (rows - total / len(matrix)).norm(dim=1)
        return _Distances(rows.norm(dim=1) / typical, to_mean / typical, nearest / typical)

    @property
    def is_barely_trained(self) -> Tensor:
        return torch.stack(self).amin(0) < _NEAR

    @property
    def is_untrained(self) -> Tensor:
        """Marks empty embedding rows. A small but distinct one is fine: a norm scales it up."""
        is_a_copy = self.to_another < _SAME * self.to_zero
        return (self.to_zero < _ZERO) | (self.to_mean < _SAME) | is_a_copy


def untrained_among(base: BaseModel, read: Collection[int], written: Collection[int]) -> set[int]:
    """Returns the untrained ones among the input tokens `read` and the target tokens `written`.

    A chat model may have barely trained embedding rows where that does no harm, so those count only
    if some other row does harm.
    """
    tokens = torch.tensor(sorted({*read, *written}))
    if not len(tokens):
        return set()
    distances = [_Distances.of(base.tensors[name].load(), tokens) for name in base.backbone.tables]
    embedding, head = distances[0], distances[-1]
    is_read = torch.tensor([token in read for token in tokens.tolist()])
    is_written = torch.tensor([token in written for token in tokens.tolist()])
    is_harmful = (is_read & embedding.is_untrained) | (is_written & head.is_barely_trained)
    if not is_harmful.any():
        return set()
    return set(tokens[is_harmful | (is_read & embedding.is_barely_trained)].tolist())


def _sampled_rows(matrix: Tensor) -> Tensor:
    return matrix[:: max(len(matrix) // _CHUNK_ROWS, 1)].float()


def starting_rows(rows: Rows, matrix: Tensor) -> Tensor:
    """Returns the (rows, dim) that training starts from, with the mean row for any zero row.

    If a zero row opened a sample, it would stay zero through the blocks, and each of their norms
    would multiply its gradient by 1 / sqrt(epsilon), until that overflows.
    """
    selected = rows.select(matrix).float()
    others = _sampled_rows(matrix)
    is_zero = selected.square().sum(1, keepdim=True) < _ZERO**2 * others.square().sum(1).mean()
    return torch.where(is_zero, others.mean(0), selected)


def row_size(base: BaseModel) -> float:
    """Returns the root mean square of the embedding, which its learning rate must suit."""
    some_rows = _sampled_rows(base.tensors[base.embedding].load())
    return float(f"{some_rows.square().mean().sqrt():.3g}")
