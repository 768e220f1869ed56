"""Chooses a corpus's new tokens, and adds them to a tokenizer's vocabulary and merges."""

import heapq
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from finetune.errors import UserError, log
from finetune.extending.merges import learn_merges
from finetune.tokenizer.spelling import SPACE_MARK, is_byte_level, text_of
from finetune.weights.formats.hf_tokenizer import Spec, backend_of, spec_from

_ANCHOR = "\n"  # a word after it gets none of the space that starts a text
_OTHER_SCRIPT_SHARE = 0.1  # of a corpus's words, from which on English keeps its tokens
_MOST_PIECES = 2**23  # in the distinct words. The rarest beyond that are left out.
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class NewToken:
    written: str  # as the vocabulary writes it
    merge: tuple[str, str] | None  # a character has none
    saves: int  # tokens of the corpus


@cache
def _kind(character: str) -> str:
    """L for a letter or a mark on one, N for a digit, and S for the rest."""
    category = unicodedata.category(character)[0]
    return {"L": "L", "M": "L", "N": "N"}.get(category, "S")


@cache
def _is_of_another_script(character: str) -> bool:
    is_latin = unicodedata.name(character, "").startswith(("LATIN", "COMBINING", "MODIFIER"))
    return _kind(character) == "L" and not is_latin and ord(character) > 0xFF


def _has_another_script(text: str) -> bool:
    return not text.isascii() and any(map(_is_of_another_script, text))


def require_bpe(tokenizer: Any, name: str) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = spec_from(backend)["model"] if backend else {"type": "Python"}
    kind = model["type"]
    if kind == "BPE" and backend:
        marks_words = model["end_of_word_suffix"] or model["continuing_subword_prefix"]
        if not marks_words and (is_byte_level(backend) or SPACE_MARK in model["vocab"]):
            return
        kind = "word-marking BPE"
    raise UserError(
        f"--from_data goes on with a byte-level or SentencePiece BPE, and {name} has a {kind} "
        "tokenizer. List the new tokens in a file, and give that as --add_tokens."
    )


class Learner:
    def __init__(self, backend: Any) -> None:
        self.spec = spec_from(backend)
        self.backend = backend_of(self.spec)
        self.known = self.backend.get_vocab()
        self.is_byte_level = is_byte_level(backend)
        self._anchor = "".join(self._stretches(_ANCHOR))

    def _stretches(self, text: str) -> list[str]:
        """No token reaches from one into the next."""
        if self.backend.normalizer:
            text = self.backend.normalizer.normalize_str(text)
        if not self.backend.pre_tokenizer:
            return [text]
        return [stretch for stretch, _ in self.backend.pre_tokenizer.pre_tokenize_str(text)]

    def _parts(self, word: str) -> list[str]:
        stretches = self._stretches(_ANCHOR + word)
        if self.is_byte_level:
            stretches[0] = stretches[0].removeprefix(self._anchor)
            return [stretch for stretch in stretches if stretch]
        # SentencePiece encodes a text whole, but learns no token that mixes letters and signs.
        written = "".join(stretches).removeprefix(self._anchor).replace(" ", SPACE_MARK)
        bare = written.lstrip(SPACE_MARK)
        parts = []
        for kind, run in itertools.groupby(bare, _kind):
            text = "".join(run)
            parts += list(text) if kind == "N" else [text]
        if parts and bare != written and _kind(bare[0]) != "N":
            parts[0] = SPACE_MARK + parts[0]
        return parts

    def _pieces(self, part: str) -> list[str]:
        """A character that SentencePiece lacks is a piece, though it takes several tokens."""
        if self.is_byte_level:
            return [token.value for token in self.backend.model.tokenize(part)]
        pieces: list[str] = []
        for is_known, run in itertools.groupby(part, self.known.__contains__):
            if is_known:
                pieces += [token.value for token in self.backend.model.tokenize("".join(run))]
            else:
                pieces += run
        return pieces

    def _in_pieces(self, parts: Counter[str]) -> Iterator[tuple[list[str], int]]:
        room = _MOST_PIECES
        for part, count in parts.most_common():
            pieces = self._pieces(part)
            if len(pieces) > 1:
                yield pieces, count
                room -= len(pieces)
            if room <= 0:
                return

    def _characters(self, parts: Counter[str]) -> list[NewToken]:
        """Each saves at least what any merge of it does, and so comes first."""
        uses: Counter[str] = Counter()
        if not self.is_byte_level:
            for part, count in parts.items():
                for character in itertools.filterfalse(self.known.__contains__, part):
                    uses[character] += count
        tokens = [
            NewToken(character, None, saves=count * max(len(character.encode()) - 1, 1))
            for character, count in uses.items()
            if count > 1
        ]
        return sorted(tokens, key=lambda token: -token.saves)

    def learn(self, words: Counter[str], count: int, all_scripts: bool) -> list[NewToken]:
        foreign = Counter({word: n for word, n in words.items() if _has_another_script(word)})
        keeps_latin = not all_scripts and foreign.total() >= _OTHER_SCRIPT_SHARE * words.total()
        parts: Counter[str] = Counter()
        for word, uses in (foreign if keeps_latin else words).items():
            for part in self._parts(word):
                if not keeps_latin or _has_another_script(text_of(part, self.is_byte_level)):
                    parts[part] += uses

        def may_add(written: str) -> bool:
            if written in self.known or _BYTE_TOKEN.fullmatch(written):
                return False
            text = text_of(written, self.is_byte_level)
            return not keeps_latin or _has_another_script(text) or "\ufffd" in text

        merged = (
            NewToken(merge.left + merge.right, (merge.left, merge.right), merge.uses)
            for merge in learn_merges(self._in_pieces(parts), may_add)
        )
        by_saving = heapq.merge(self._characters(parts), merged, key=lambda token: -token.saves)
        tokens = list(itertools.islice(by_saving, count))
        if len(tokens) < count:
            remedy = f", or --new_tokens {len(tokens)}" if tokens else ""
            raise UserError(
                f"--new_tokens is {count:,}, but the corpus repeats only enough for "
                f"{len(tokens):,} that the model lacks. Give more text{remedy}."
            )
        if keeps_latin:
            log.info(
                "Only words outside the Latin script get new tokens, so English keeps its own."
            )
        else:
            log.info("Words in any script get new tokens, so some English words may get others.")
        return tokens

    def spec_with(self, tokens: list[NewToken]) -> Spec:
        """Their ids follow all others, and their merges rank after all others."""
        model = self.spec["model"]
        # With the added tokens, which are numbered after the vocabulary and would move as it grew.
        vocabulary = dict(sorted(self.known.items(), key=lambda entry: entry[1]))
        first = max(vocabulary.values()) + 1
        vocabulary |= {token.written: number for number, token in enumerate(tokens, first)}
        merges = model["merges"] + [list(token.merge) for token in tokens if token.merge]
        return self.spec | {"model": model | {"vocab": vocabulary, "merges": merges}}
