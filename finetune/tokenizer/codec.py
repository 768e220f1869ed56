"""Conversations and texts -> tokens and targets. The rule is the same for every tokenizer."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from finetune.tokenizer.conversation import Conversation, RecordError


@dataclass(slots=True)
class Sample:
    tokens: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)  # the trained tokens


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`. As a trie, thousands of them cost no more than a few."""

    def branch(rests: list[str]) -> str:
        by_first: dict[str, list[str]] = {}
        for rest in filter(None, rests):
            by_first.setdefault(rest[0], []).append(rest[1:])
        options = "|".join(re.escape(first) + branch(tails) for first, tails in by_first.items())
        return (
            f"(?:{options})?"
            if options and "" in rests
            else f"(?:{options})"
            if len(by_first) > 1
            else options
        )

    return re.compile(branch(sorted(filter(None, texts))) or "(?!)")


class Codec:
    identity: str  # changes whenever the tokens could
    special: dict[str, int]
    added: dict[str, int]  # those, and any others that were put in after the vocabulary was learned
    eos: int
    size: int
    stop_token: int  # ends an assistant's turn
    template: str | None = None  # the user's own, if any
    has_chat = True

    def text(self, text: str) -> list[int]:
        """With the BOS that the model expects, and without EOS."""
        raise NotImplementedError

    def prompt(self, conversation: Conversation) -> list[int]:
        """What the model is given at inference, to answer this conversation."""
        raise NotImplementedError

    def turns(
        self, conversation: Conversation, notes: Counter[str]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """The inference context and the answer of each trained turn."""
        raise NotImplementedError

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    @cached_property
    def special_text(self) -> re.Pattern[str]:
        return any_of(self.special)

    def samples(self, item: Conversation | str, notes: Counter[str]) -> list[Sample]:
        """One sample, or one more each time that the template rewrites what came before a turn."""
        texts = [item] if isinstance(item, str) else [message.content for message in item.messages]
        try:
            for text in texts:
                text.isascii() or text.encode()
            if any(self.special_text.search(text) for text in texts):
                notes["special_text"] += 1
            if isinstance(item, str):
                tokens = self.text(item)
                tokens = tokens if tokens[-1:] == [self.eos] else [*tokens, self.eos]
                return [Sample(tokens, [(1, len(tokens))])]
            samples: list[Sample] = []
            for context, answer in self.turns(item, notes):
                if not samples or context[: len(samples[-1].tokens)] != samples[-1].tokens:
                    samples.append(Sample([]))
                samples[-1].tokens = context + answer
                samples[-1].spans.append((max(len(context), 1), len(context) + len(answer)))
            return samples
        except UnicodeEncodeError:
            raise RecordError(
                "the text holds half of a UTF-16 pair, such as a cut-off emoji. Remove it"
            ) from None
