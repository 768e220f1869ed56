"""Adds tokens to a tokenizer, and their rows to a model's embedding and head.

A byte-level decoder reads every token as bytes in its own alphabet, which has "ö" for the byte F6.
An added word with such a letter would decode as broken UTF-8.
"""

import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.export.hf_tokenizer import Spec, backend_of, spec_from, write_tokenizer
from finetune.tokenizer.files import hf_tokenizer
from finetune.tokenizer.vocabulary import in_byte_alphabet, is_byte_level
from finetune.weights.base import BaseModel
from finetune.weights.tensors import Lazy, Tensors

_CHAT_MARKER = re.compile(r"<[|｜].+[|｜]>|<(start|end)_of_\w+>")


def _with_added_tokens(spec: Spec, words: list[str]) -> Spec:
    """A chat marker is special, which keeps it out of served text."""
    from tokenizers import AddedToken

    backend = backend_of(spec)
    for word in words:
        is_marker = _CHAT_MARKER.fullmatch(word) is not None
        backend.add_tokens([AddedToken(word, normalized=False, special=is_marker)])
    return spec_from(backend)


def _garbled(backend: Any, words: list[str]) -> list[str]:
    garbled = []
    for word in words:
        tokens = backend.encode(word, add_special_tokens=False).ids
        decoded = backend.decode(tokens, skip_special_tokens=False)
        if len(tokens) != 1 or decoded.strip() != word.strip():
            garbled.append(word)
    return garbled


def _respelled_when_decoded(spec: Spec, words: list[str], garbled: list[str]) -> Spec:
    spec = _with_added_tokens(spec, words)
    steps = []
    for word in garbled:
        whole_token = {"Regex": rf"\A{re.escape(word)}\z"}
        steps.append({"type": "Replace", "pattern": whole_token, "content": in_byte_alphabet(word)})
    decoder = spec["decoder"]
    steps += decoder.get("decoders", [decoder])
    return spec | {"decoder": {"type": "Sequence", "decoders": steps}}


def _joined_by_merges(spec: Spec, words: list[str], garbled: list[str]) -> Spec:
    """For the types whose tokenizer transformers rebuilds from only its vocabulary and merges.

    Each step from a word's pieces to the word is a token too. So is the word after a space.
    """
    spec = _with_added_tokens(spec, [word for word in words if word not in garbled])
    vocabulary = spec["model"]["vocab"]
    merges = spec["model"]["merges"]
    # Added tokens are numbered after the vocabulary, so they would move as it grew.
    vocabulary |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    next_id = max(vocabulary.values()) + 1
    for text in [form for word in garbled for form in (word, f" {word.lstrip()}")]:
        # Tokenized anew, since the merges of earlier words may apply.
        backend = backend_of(spec)
        if len(backend.pre_tokenizer.pre_tokenize_str(text)) > 1:
            continue  # no merge reaches across that
        pieces = backend.encode(text, add_special_tokens=False).tokens
        while len(pieces) > 1:
            left, right = pieces[-2:]
            merges.append([left, right])
            pieces[-2:] = [left + right]
            if left + right not in vocabulary:
                vocabulary[left + right] = next_id
                next_id += 1
    return spec


def _as_reopened(tokenizer: Any, spec: Spec, model_folder: Path) -> Any:
    with tempfile.TemporaryDirectory() as name:
        write_tokenizer(Path(name), tokenizer, spec)
        return hf_tokenizer(Path(name), model_folder).backend_tokenizer


def with_words(tokenizer: Any, words: list[str], model_folder: Path) -> Spec:
    """The content of the new tokenizer.json."""
    before = spec_from(tokenizer.backend_tokenizer)
    spec = _with_added_tokens(before, words)
    backend = backend_of(spec)
    garbled = _garbled(backend, words) if is_byte_level(backend) else []
    if not garbled:
        return spec
    ways: list[Callable[[Spec, list[str], list[str]], Spec]]
    ways = [_respelled_when_decoded, _joined_by_merges]
    for way in ways:
        spec = way(before, words, garbled)
        still_garbled = _garbled(_as_reopened(tokenizer, spec, model_folder), words)
        if not still_garbled:
            return spec
    raise UserError(
        f"--add_tokens: this model's tokenizer can't hold {brief(', '.join(still_garbled))} as "
        "one token that decodes as typed. Add each word with accents on a line of its own, "
        "without digits or punctuation."
    )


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
