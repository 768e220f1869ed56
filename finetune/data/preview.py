"""Prints samples as text, with their trained tokens marked."""

import itertools
import re
import sys
from collections.abc import Iterator

import numpy as np

from finetune.data.dataset import Dataset
from finetune.data.encoding import CHOSEN, REJECTED
from finetune.data.packing import Part
from finetune.errors import printable
from finetune.tokenizer.codec import Codec

_SIDES = {0: "", CHOSEN: ", chosen", REJECTED: ", rejected"}
_BOLD_GREEN = "\x1b[1;32m"
_DIM = "\x1b[2m"
_RESET = "\x1b[0m"
# Other models' control tokens, which a borrowed template or formatted text may bring.
_WELL_KNOWN_CONTROLS = r"<[|｜][^\s<>]+[|｜]>|</?s>|\[/?INST\]|<(?:start|end)_of_turn>"


def _decoded(codec: Codec, tokens: np.ndarray, start: int, stop: int) -> str:
    """With the token before them, since a decoder may drop a leading space."""
    previous = max(start - 1, 0)
    before = codec.decode(tokens[previous:start].tolist())
    joined = codec.decode(tokens[previous:stop].tolist())
    if joined.startswith(before):
        return joined.removeprefix(before)
    return codec.decode(tokens[start:stop].tolist())


def _runs(flags: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int]]:
    changes = np.flatnonzero(np.diff(flags[start:stop])) + start + 1
    return itertools.pairwise([start, *changes.tolist(), stop])


def marked_text(codec: Codec, tokens: np.ndarray, is_target: np.ndarray) -> list[tuple[str, bool]]:
    """A sample's text in stretches, each with whether it is trained."""
    is_control = np.isin(tokens, list(codec.added.values()))
    look_alike = re.compile(f"{codec.special_text.pattern}|{_WELL_KNOWN_CONTROLS}")
    stretches = []
    for start, stop in _runs(is_target, 0, len(tokens)):
        text = ""
        for first, last in _runs(is_control, start, stop):
            piece = _decoded(codec, tokens, first, last)
            text += piece if is_control[first] else look_alike.sub(r"‹\g<0>›", piece)
        stretches.append((text, bool(is_target[start])))
    return stretches


def _styled(text: str, trained: bool) -> str:
    text = printable(text)
    style = _DIM
    if trained:
        text = f"⟦{text}⟧"
        style = _BOLD_GREEN
    if sys.stdout.isatty():
        return f"{style}{text}{_RESET}"
    return text


def show_samples(data: Dataset, codec: Codec, count: int) -> None:
    """The first `count` of each source."""
    print("Trained tokens stand between ⟦ and ⟧.")
    print("Letters that only look like a control token stand between ‹ and ›.")
    for part in data.train + data.evaluation:
        shown = part.records()[:count][-1].stop if part.has_pairs else count
        for row in part.rows[:shown]:
            sample = Part(part.source, part.entry, np.array([row]))
            place = printable(sample.places()[0])
            place += _SIDES[sample.column("side")[0]]
            print(f"\n--- {place}: {sample.tokens} tokens, {sample.targets} trained")
            tokens, is_target = part.entry.sample(row)
            for text, trained in marked_text(codec, tokens, is_target):
                print(_styled(text, trained), end="")
            print()
    print()
