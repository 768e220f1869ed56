"""Adds tokens to a tokenizer, and their rows to a model's embedding and head.

A byte-level decoder reads every token as bytes in its own alphabet, which has "ö" for the byte F6.
An added word with such a letter would decode as broken UTF-8.
"""

import re
import tempfile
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
# How far new rows lie from the mean row, as a share of the old rows' spread.
_HEAD_NOISE = 0.05
_EMBEDDING_NOISE = 1.0  # input rows must differ enough for frozen ones to be told apart
_CHUNK_ROWS = 4096  # in fp64 at a time

Pieces = dict[int, list[int]]  # the old tokens that a new one replaces


def _with_added_tokens(spec: Spec, words: list[str]) -> Spec:
    """Adds the words as tokens. A chat marker is special, which keeps it out of served text."""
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


def _with_decoder_steps(spec: Spec, words: list[str], garbled: list[str]) -> Spec:
    spec = _with_added_tokens(spec, words)
    steps = []
    for word in garbled:
        whole_token = {"Regex": rf"\A{re.escape(word)}\z"}
        steps.append({"type": "Replace", "pattern": whole_token, "content": in_byte_alphabet(word)})
    decoder = spec["decoder"]
    steps += decoder.get("decoders", [decoder])
    return spec | {"decoder": {"type": "Sequence", "decoders": steps}}


def _with_merges(spec: Spec, words: list[str], garbled: list[str]) -> Spec:
    """Adds garbled words as merges, for types that transformers rebuilds from merges alone.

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


def with_words(tokenizer: Any, words: list[str], model_folder: Path) -> Spec:
    """Returns the content of a tokenizer.json in which each word is one token."""
    before = spec_from(tokenizer.backend_tokenizer)
    spec = _with_added_tokens(before, words)
    backend = backend_of(spec)
    garbled = _garbled(backend, words) if is_byte_level(backend) else []
    if not garbled:
        return spec
    for add_words in (_with_decoder_steps, _with_merges):
        spec = add_words(before, words, garbled)
        with tempfile.TemporaryDirectory() as folder:  # transformers may rebuild it as it loads
            write_tokenizer(Path(folder), tokenizer, spec)
            reopened = hf_tokenizer(Path(folder), model_folder).backend_tokenizer
        still_garbled = _garbled(reopened, words)
        if not still_garbled:
            return spec
    raise UserError(
        f"--add_tokens: this model's tokenizer can't hold {brief(', '.join(still_garbled))} as "
        "one token that decodes as typed. Add each word with accents on a line of its own, "
        "without digits or punctuation."
    )


def _mean_and_spread(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the standard deviation of each column of [rows, dim]."""
    chunks = rows.split(_CHUNK_ROWS)
    sums = [chunk.double().sum(0) for chunk in chunks]
    mean = torch.stack(sums).sum(0) / len(rows)
    squares = [(chunk - mean).square().sum(0) for chunk in chunks]
    variance = torch.stack(squares).sum(0) / len(rows)
    return mean, variance.sqrt()


def _start_from_pieces(weight: Tensor, pieces: Pieces) -> Tensor:
    """Sets new rows to their pieces' mean, in place. In a head, that averages their logits."""
    for token, parts in pieces.items():
        weight[token] = weight[parts].float().mean(0)
    return weight


def _extended(
    weight: Lazy, new: range, resume_at: int, pieces: Pieces, noise: float, seed: int
) -> Tensor:
    """Inserts rows into [vocab, dim]. Those without pieces lie near the mean, so are unlikely."""
    old = weight.load()
    before = old[: new.start]
    after = old[resume_at:]
    # Unless the new rows push them up, those that follow only pad the embedding.
    is_insertion = resume_at == new.start
    mean, spread = _mean_and_spread(old if is_insertion else before)
    generator = torch.Generator().manual_seed(seed)
    jitter = torch.randn(len(new), old.shape[1], generator=generator)
    new_rows = mean + noise * spread * jitter
    return _start_from_pieces(torch.cat([before, new_rows.to(old.dtype), after]), pieces)


def _with_copied_rows(weight: Lazy, rows: int, pieces: Pieces) -> Tensor:
    """Extends a tensor that is no embedding, such as a head's bias or a token's fixed experts."""
    old = weight.load()
    shape = (rows - len(old), *old.shape[1:])
    if old.is_floating_point():
        typical = old.float().mean(0, keepdim=True).to(old.dtype)
        return _start_from_pieces(torch.cat([old, typical.expand(shape)]), pieces)
    extended = torch.cat([old, old[-1:].expand(shape)])
    for token, parts in pieces.items():
        extended[token] = old[parts[-1]]
    return extended


def with_new_rows(base: BaseModel, new: range, resume_at: int, pieces: Pieces) -> Tensors:
    """Returns the model's tensors with rows for `new`, then the old rows from `resume_at` on."""
    tensors = dict(base.tensors)
    rows_after = max(base.backbone.vocab_size - resume_at, 0)
    _, shapes = base.with_vocabulary(new.stop + rows_after)
    for seed, name in enumerate(base.backbone.tables):
        weight = tensors[name]
        serves_as_head = base.tied or name == base.head
        noise = _HEAD_NOISE if serves_as_head else _EMBEDDING_NOISE
        load = partial(_extended, weight, new, resume_at, pieces, noise=noise, seed=seed)
        tensors[name] = Lazy(shapes[name], weight.dtype, load)
    for name, lazy in tensors.items():
        if lazy.shape != shapes[name]:
            load = partial(_with_copied_rows, lazy, shapes[name][0], pieces)
            tensors[name] = Lazy(shapes[name], lazy.dtype, load)
    return tensors


def draft_embeddings(base: BaseModel, extended: Tensors) -> Tensors:
    """Returns the draft layers' embeddings and heads, with a row for each token of `extended`.

    transformers ignores those layers, but a server's speculative decoding needs their size.
    """
    size = extended[base.embedding].shape[0]
    embeddings = {}
    for name, lazy in base.stored.vision.items():
        if lazy.shape == base.tensors[base.embedding].shape and size > lazy.shape[0]:
            load = partial(_with_copied_rows, lazy, size, {})
            embeddings[name] = Lazy((size, *lazy.shape[1:]), lazy.dtype, load)
    return embeddings
