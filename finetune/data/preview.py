"""Prints samples as text, with their trained tokens marked."""

import itertools
import sys

import numpy as np

from finetune.data.dataset import Dataset
from finetune.data.packing import Part
from finetune.errors import printable
from finetune.tokenizer.codec import Codec

_BOLD_GREEN = "\x1b[1;32m"
_DIM = "\x1b[2m"
_RESET = "\x1b[0m"


def marked_text(codec: Codec, tokens: np.ndarray, is_target: np.ndarray) -> list[tuple[str, bool]]:
    """A sample's text in stretches, each with whether it is trained."""
    changes = np.flatnonzero(np.diff(is_target)) + 1
    stretches = []
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(tokens)]):
        # With the token before it, since a decoder may drop a leading space.
        previous = max(start - 1, 0)
        before = codec.decode(tokens[previous:start].tolist())
        joined = codec.decode(tokens[previous:stop].tolist())
        if joined.startswith(before):
            text = joined.removeprefix(before)
        else:
            text = codec.decode(tokens[start:stop].tolist())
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
    for part in data.train + data.evaluation:
        for row in part.rows[:count]:
            sample = Part(part.source, part.entry, np.array([row]))
            place = printable(sample.places()[0])
            print(f"\n--- {place}: {sample.tokens} tokens, {sample.targets} trained")
            tokens, is_target = part.entry.sample(row)
            for text, trained in marked_text(codec, tokens, is_target):
                print(_styled(text, trained), end="")
            print()
    print()
