"""Adds tokens to a tokenizer, so that each is one token and decodes as it was typed.

A byte-level decoder reads every token as bytes in its own alphabet, which has "ö" for the byte F6.
An added word with such a letter would decode as broken UTF-8.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief
from finetune.tokenizer.files import hf_tokenizer
from finetune.tokenizer.spelling import in_byte_alphabet, is_byte_level
from finetune.weights.formats.hf_tokenizer import Spec, backend_of, spec_from, write_tokenizer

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
