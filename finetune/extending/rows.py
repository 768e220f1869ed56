"""Gives a model's tables rows for new tokens."""

from functools import partial

import torch
from torch import Tensor

from finetune.weights.base import BaseModel
from finetune.weights.tensors import Lazy, Tensors

Pieces = dict[int, list[int]]  # the old tokens that a new one replaces

# How far new rows lie from the mean row, as a share of the old rows' spread.
_HEAD_NOISE = 0.05
_EMBEDDING_NOISE = 1.0  # input rows must differ enough for frozen ones to be told apart
_CHUNK_ROWS = 4096  # in fp64 at a time


def _mean_and_spread(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of each column."""
    chunks = rows.split(_CHUNK_ROWS)
    sums = [chunk.double().sum(0) for chunk in chunks]
    mean = torch.stack(sums).sum(0) / len(rows)
    squares = [(chunk - mean).square().sum(0) for chunk in chunks]
    variance = torch.stack(squares).sum(0) / len(rows)
    return mean, variance.sqrt()


def _start_from_pieces(table: Tensor, pieces: Pieces) -> Tensor:
    """In place. In a head, a token's logit is then the mean of its pieces'."""
    for token, own in pieces.items():
        table[token] = table[own].float().mean(0)
    return table


def _extended(
    table: Lazy, new: range, resume_at: int, pieces: Pieces, noise: float, seed: int
) -> Tensor:
    """Rows without pieces lie around the mean row, so their tokens are never likely."""
    old = table.load()
    before = old[: new.start]
    after = old[resume_at:]
    # Unless the new rows push them up, those that follow only pad the table.
    is_insertion = resume_at == new.start
    mean, spread = _mean_and_spread(old if is_insertion else before)
    generator = torch.Generator().manual_seed(seed)
    jitter = torch.randn(len(new), old.shape[1], generator=generator)
    new_rows = mean + noise * spread * jitter
    return _start_from_pieces(torch.cat([before, new_rows.to(old.dtype), after]), pieces)


def _with_copied_rows(table: Lazy, rows: int, pieces: Pieces) -> Tensor:
    """For what is not an embedding, such as a head's bias or a token's fixed experts."""
    old = table.load()
    shape = (rows - len(old), *old.shape[1:])
    if old.is_floating_point():
        typical = old.float().mean(0, keepdim=True).to(old.dtype)
        return _start_from_pieces(torch.cat([old, typical.expand(shape)]), pieces)
    extended = torch.cat([old, old[-1:].expand(shape)])
    for token, own in pieces.items():
        extended[token] = old[own[-1]]
    return extended


def with_new_rows(base: BaseModel, new: range, resume_at: int, pieces: Pieces) -> Tensors:
    """The old rows from `resume_at` on follow the new ones."""
    tensors = dict(base.tensors)
    rows_after = max(base.backbone.vocab_size - resume_at, 0)
    _, shapes = base.with_vocabulary(new.stop + rows_after)
    for seed, name in enumerate(base.backbone.tables):
        table = tensors[name]
        serves_as_head = base.tied or name == base.head
        noise = _HEAD_NOISE if serves_as_head else _EMBEDDING_NOISE
        load = partial(_extended, table, new, resume_at, pieces, noise=noise, seed=seed)
        tensors[name] = Lazy(shapes[name], table.dtype, load)
    for name, lazy in tensors.items():
        if lazy.shape != shapes[name]:
            load = partial(_with_copied_rows, lazy, shapes[name][0], pieces)
            tensors[name] = Lazy(shapes[name], lazy.dtype, load)
    return tensors


def draft_tables(base: BaseModel, extended: Tensors) -> Tensors:
    """Returns the tables of the files' draft layers, with a row for each token of `extended`.

    transformers passes over those layers, but a server that speculates with them needs their size.
    """
    size = extended[base.embedding].shape[0]
    tables = {}
    for name, lazy in base.stored.vision.items():
        if lazy.shape == base.tensors[base.embedding].shape and size > lazy.shape[0]:
            load = partial(_with_copied_rows, lazy, size, {})
            tables[name] = Lazy((size, *lazy.shape[1:]), lazy.dtype, load)
    return tables
