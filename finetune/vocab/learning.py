"""Chooses a corpus's new tokens, and adds them to a tokenizer's vocabulary and merges."""

import heapq
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from finetune.data.column_roles import settled_sources
from finetune.data.items import read_items
from finetune.data.problems import Causes
from finetune.data.sources.source import Source, weights_differ
from finetune.errors import BadData, UserError, log
from finetune.export.hf_tokenizer import Spec, backend_of, spec_from
from finetune.tokenizer.vocabulary import SPACE_MARK, fallback_byte, is_byte_level, text_of

READ_AT_ONCE = 2**20  # characters of a text file
# About a paragraph, up to the end of a word if the script has spaces.
_PASSAGE = re.compile(r".{1,1000}\S{0,100}", re.DOTALL)
_WORD = re.compile(r" ?[^\s\ud800-\udfff]{1,200}")
_FIRST_STRIDE = 20  # one passage in so many is held out
MOST_HELD_OUT = 1000
_MAX_CHARACTERS = 2**24  # in the distinct words. Past it, the rarer half is forgotten.
_PASSAGES_BETWEEN_CHECKS = 4096

_MIN_USES = 2  # a pair that was seen once is an accident
_NONE = -1
_ANCHOR = "\n"  # a word after it gets none of the space that starts a text
_OTHER_SCRIPT_SHARE = 0.1  # of a corpus's words, from which on English keeps its tokens
_MAX_PIECES = 2**23  # in the distinct words. The rarest beyond that are left out.


@dataclass
class Corpus:
    """The word counts of a corpus, and the passages that are held out from them."""

    words: Counter[str] = field(default_factory=Counter)  # each with any space before it
    held_out: list[str] = field(default_factory=list)
    opening: str = ""  # to judge by, if nothing is held out
    _passages: int = 0
    _stride: int = _FIRST_STRIDE

    def add(self, text: str) -> None:
        for passage in _PASSAGE.findall(text):
            self.opening = self.opening or passage
            self._passages += 1
            if self._passages % self._stride:
                self.words.update(_WORD.findall(passage))
            else:
                self._hold_out(passage)
            if self._passages % _PASSAGES_BETWEEN_CHECKS == 0:
                self._forget_rare_words()

    def _hold_out(self, passage: str) -> None:
        """Holds out a passage, and thins those held so that they span the corpus evenly."""
        self.held_out.append(passage)
        if len(self.held_out) == MOST_HELD_OUT:
            for returned in self.held_out[::2]:
                self.words.update(_WORD.findall(returned))
            self.held_out = self.held_out[1::2]
            self._stride *= 2

    def _forget_rare_words(self) -> None:
        if sum(map(len, self.words)) > _MAX_CHARACTERS:
            self.words = Counter(dict(self.words.most_common(len(self.words) // 2)))


def _texts(sources: list[Source]) -> Iterator[str]:
    faults = Causes()
    for source in settled_sources(sources):
        for item in read_items(source, faults, warns=True, text_limit=READ_AT_ONCE):
            if isinstance(item.content, str):
                yield item.content
                continue
            for message in item.content.messages:
                yield from (message.reasoning, message.content)
    if faults.messages():
        raise BadData("\n".join([*faults.messages(), "Fix these records, or remove them."]))


def read_corpus(sources: list[Source], markers: re.Pattern[str]) -> Corpus:
    """Counts the sources' words, without what `markers` matches, which is a token already."""
    if weights_differ(sources):
        raise UserError("--from_data counts every word once, so it takes no weights. Remove them.")
    corpus = Corpus()
    for text in _texts(sources):
        corpus.add(markers.sub("\n", text))
    if not corpus.words:
        names = ", ".join(source.name for source in sources)
        raise BadData(f"--from_data: {names} holds no text. Check the file.")
    return corpus


@dataclass(frozen=True)
class Merge:
    left: str
    right: str
    uses: int


class _Words:
    """Every distinct word as a linked list of pieces, all in the same flat arrays."""

    def __init__(self, words: Iterable[tuple[list[str], int]]) -> None:
        numbers: dict[str, int] = {}
        lengths = []
        counts = []

        def numbered() -> Iterator[int]:
            for pieces, count in words:
                lengths.append(len(pieces))
                counts.append(count)
                yield from (numbers.setdefault(piece, len(numbers)) for piece in pieces)

        self.piece = np.fromiter(numbered(), np.int32)
        self.texts = list(numbers)
        self.count = np.repeat(np.array(counts, np.int64), lengths)
        places = np.arange(len(self.piece), dtype=np.int32)
        self.following = places + 1
        self.preceding = places - 1
        stops = np.cumsum(lengths, dtype=np.int64)
        self.following[stops - 1] = _NONE
        self.preceding[stops - np.array(lengths, np.int64)] = _NONE

    def pairs_at(self, places: np.ndarray) -> Iterator[tuple[int, int, int, np.ndarray]]:
        """Yields the uses, the two pieces and the places of each frequent pair in `places`."""
        places = places[self.following[places] != _NONE]
        if not len(places):
            return
        keys = self.piece[places].astype(np.int64) << 32 | self.piece[self.following[places]]
        order = keys.argsort(kind="stable")
        places = places[order]
        keys, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        uses = np.add.reduceat(self.count[places], starts)
        columns = (column[uses >= _MIN_USES].tolist() for column in (uses, keys, starts, sizes))
        for pair_uses, key, start, size in zip(*columns, strict=True):
            yield pair_uses, key >> 32, key & 0xFFFFFFFF, places[start : start + size]

    def still_at(self, left: int, right: int, places: np.ndarray) -> np.ndarray:
        following = self.following[places]
        is_there = (self.piece[places] == left) & (self.piece[following] == right)
        return places[is_there & (following != _NONE)]

    def without_overlaps(self, places: np.ndarray) -> np.ndarray:
        """Keeps every other pair of a run such as "aaaa", from the left."""
        index = np.arange(len(places))
        opens_run = self.preceding[places] != np.roll(places, 1)
        run_start = np.maximum.accumulate(np.where(opens_run, index, 0))
        return places[(index - run_start) % 2 == 0]

    def merge(self, places: np.ndarray, text: str) -> np.ndarray:
        """Merges the pairs at `places`. Returns where a pair with the new piece may start."""
        absorbed = self.following[places]
        after = self.following[absorbed]
        self.piece[places] = len(self.texts)
        self.texts.append(text)
        self.piece[absorbed] = _NONE
        self.following[places] = after
        self.preceding[after[after != _NONE]] = places[after != _NONE]
        before = self.preceding[places]
        return np.union1d(before[before != _NONE], places)


def learn_merges(
    words: Iterable[tuple[list[str], int]], may_add: Callable[[str], bool]
) -> Iterator[Merge]:
    """Yields BPE merges, the most used first. `words` has each word's pieces and its count."""
    state = _Words(words)
    heap: list[tuple[int, int, int, np.ndarray]] = []

    def consider(places: np.ndarray) -> None:
        for uses, left, right, pair_places in state.pairs_at(places):
            heapq.heappush(heap, (-uses, left, right, pair_places))

    consider(np.arange(len(state.piece), dtype=np.int32))
    # A pair's uses only fall, so it is recounted when it reaches the top, and not at each merge.
    while heap:
        negated_uses, left, right, places = heapq.heappop(heap)
        places = state.still_at(left, right, places)
        mergeable = state.without_overlaps(places) if left == right else places
        uses = int(state.count[mergeable].sum())
        text = state.texts[left] + state.texts[right]
        if uses < _MIN_USES or not may_add(text):
            continue
        if uses < -negated_uses:
            heapq.heappush(heap, (-uses, left, right, places))
            continue
        consider(state.merge(mergeable, text))
        yield Merge(state.texts[left], state.texts[right], uses)


@dataclass(frozen=True)
class NewToken:
    written: str  # as the vocabulary writes it
    merge: tuple[str, str] | None  # a character has none
    saves: int  # tokens of the corpus


@cache
def _kind(character: str) -> str:
    """Returns L for a letter or a mark on one, N for a digit, and S for the rest."""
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
        f"--from_data extends a byte-level or SentencePiece BPE, and {name} has a {kind} "
        "tokenizer. List the new tokens in a file, and give that as --add_tokens."
    )


class Learner:
    """Continues a tokenizer's BPE training on the words of a corpus."""

    def __init__(self, backend: Any) -> None:
        self.spec = spec_from(backend)
        self.backend = backend_of(self.spec)
        self.known = self.backend.get_vocab()
        self.is_byte_level = is_byte_level(backend)
        self._anchor = "".join(self._pre_tokenize(_ANCHOR))

    def _pre_tokenize(self, text: str) -> list[str]:
        """Normalises the text, and splits it into stretches that no token reaches across."""
        if self.backend.normalizer:
            text = self.backend.normalizer.normalize_str(text)
        if not self.backend.pre_tokenizer:
            return [text]
        return [stretch for stretch, _ in self.backend.pre_tokenizer.pre_tokenize_str(text)]

    def _parts(self, word: str) -> list[str]:
        stretches = self._pre_tokenize(_ANCHOR + word)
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
        """Tokenizes a part. A character that SentencePiece lacks counts as one piece."""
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
        room = _MAX_PIECES
        for part, count in parts.most_common():
            pieces = self._pieces(part)
            if len(pieces) > 1:
                yield pieces, count
                room -= len(pieces)
            if room <= 0:
                return

    def _characters(self, parts: Counter[str]) -> list[NewToken]:
        """Returns tokens for unknown characters. Each saves at least what any merge of it does."""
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
            if written in self.known or fallback_byte(written):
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
        """Returns tokenizer.json's content, with these ids and merges after all others."""
        model = self.spec["model"]
        # With the added tokens, which are numbered after the vocabulary and would move as it grew.
        vocabulary = dict(sorted(self.known.items(), key=lambda entry: entry[1]))
        first = max(vocabulary.values()) + 1
        vocabulary |= {token.written: number for number, token in enumerate(tokens, first)}
        merges = model["merges"] + [list(token.merge) for token in tokens if token.merge]
        return self.spec | {"model": model | {"vocab": vocabulary, "merges": merges}}
