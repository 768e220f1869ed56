"""From the tokens of an extended vocabulary to those that the same text had before."""

from functools import lru_cache
from typing import Any

import numpy as np

from model.batch import Sample

_ANCHOR = "\n"  # which keeps SentencePiece from adding or dropping a space at the start


class Respelling:
    def __init__(self, old: Any, new: Any) -> None:
        """Both are the backends of transformers tokenizers. `new` has kept every id of `old`."""
        self._old = old
        self._new = new
        self._first_new = max(old.get_vocab().values()) + 1
        added = new.get_added_tokens_decoder()
        self._added = {token for token in added if token >= self._first_new}
        self._anchor = old.encode(_ANCHOR, add_special_tokens=False).ids
        self.pieces = lru_cache(None)(self._pieces)

    def _encoded(self, text: str) -> list[int]:
        anchored = self._old.encode(_ANCHOR + text, add_special_tokens=False).ids
        if anchored[: len(self._anchor)] == self._anchor:
            return anchored[len(self._anchor) :]
        return self._old.encode(text, add_special_tokens=False).ids

    def _pieces(self, token: int) -> list[int]:
        if token < self._first_new:
            return [token]
        written = self._new.id_to_token(token)
        if token in self._added:
            return self._encoded(written)
        return [piece.id for piece in self._old.model.tokenize(written)]

    def tokens(self, tokens: list[int]) -> list[int]:
        """A learned token is exactly its pieces. An added one cut the text around it otherwise."""
        if self._added.isdisjoint(tokens):
            return [piece for token in tokens for piece in self.pieces(token)]
        text = self._new.decode(self._anchor + tokens, skip_special_tokens=False)
        return self._encoded(text.partition(_ANCHOR)[2])

    def sample(self, sample: Sample, is_text: bool) -> Sample:
        """All of a text is trained but its first token, however much that holds."""
        ids, is_target = sample
        if is_text:
            tokens = self.tokens(ids.tolist())
            untrained = 1 if is_target[1] else 1 + len(self.pieces(int(ids[1])))  # after a BOS
            return np.array(tokens), np.arange(len(tokens)) >= untrained
        cuts = np.flatnonzero(is_target[1:] != is_target[:-1]) + 1
        stretches = [self.tokens(stretch.tolist()) for stretch in np.split(ids, cuts)]
        marks = np.repeat(is_target[[0, *cuts]], [len(stretch) for stretch in stretches])
        return np.concatenate(stretches), marks
