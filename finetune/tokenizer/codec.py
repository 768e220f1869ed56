"""Conversations and texts -> tokens and targets. The rule is the same for every tokenizer."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from finetune.tokenizer.conversation import Conversation, RecordError

_MATCHES_NOTHING = "(?!)"


@dataclass(slots=True)
class TokenizedSample:
    tokens: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)  # the trained tokens


class Turn(NamedTuple):
    context: list[int]  # what the model is given at inference
    answer: list[int]


def _trie_pattern(texts: list[str]) -> str:
    tails_by_first: dict[str, list[str]] = {}
    for text in texts:
        if text:
            tails_by_first.setdefault(text[0], []).append(text[1:])
    branches = [re.escape(first) + _trie_pattern(tails) for first, tails in tails_by_first.items()]
    pattern = "|".join(branches)
    if branches and "" in texts:
        return f"(?:{pattern})?"
    if len(branches) > 1:
        return f"(?:{pattern})"
    return pattern


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`. As a trie, thousands of them cost no more than a few."""
    pattern = _trie_pattern(sorted(text for text in texts if text))
    return re.compile(pattern or _MATCHES_NOTHING)


def starts_with(tokens: list[int], prefix: list[int]) -> bool:
    return tokens[: len(prefix)] == prefix


def require_encodable(text: str) -> None:
    """Raises UnicodeEncodeError for a lone surrogate, of which tokenizers say nothing clear."""
    if not text.isascii():
        text.encode()


class Codec:
    identity: str  # changes whenever the tokens could
    special: dict[str, int]
    added: dict[str, int]  # those, and any others that were put in after the vocabulary was learned
    eos: int
    size: int
    stop_token: int  # ends an assistant's turn
    has_chat = True

    def text(self, text: str) -> list[int]:
        """With the BOS that the model expects, and without EOS."""
        raise NotImplementedError

    def prompt(self, conversation: Conversation) -> list[int]:
        """What the model is given at inference, to answer this conversation."""
        raise NotImplementedError

    def turns(self, conversation: Conversation, notes: Counter[str]) -> Iterator[Turn]:
        """Each trained turn."""
        raise NotImplementedError

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    @cached_property
    def special_text(self) -> re.Pattern[str]:
        return any_of(self.special)

    def samples(self, item: Conversation | str, notes: Counter[str]) -> list[TokenizedSample]:
        """One sample, and one more each time that the template rewrites an earlier turn."""
        try:
            if isinstance(item, str):
                self._check_texts([item], notes)
                return [self._text_sample(item)]
            self._check_texts([message.content for message in item.messages], notes)
            return self._conversation_samples(item, notes)
        except UnicodeEncodeError:
            raise RecordError(
                "the text holds half of a UTF-16 pair, such as a cut-off emoji. Remove it"
            ) from None

    def _check_texts(self, texts: list[str], notes: Counter[str]) -> None:
        for text in texts:
            require_encodable(text)
        if any(self.special_text.search(text) for text in texts):
            notes["special_text"] += 1

    def _text_sample(self, text: str) -> TokenizedSample:
        tokens = self.text(text)
        if tokens[-1:] != [self.eos]:
            tokens = [*tokens, self.eos]
        return TokenizedSample(tokens, [(1, len(tokens))])

    def _conversation_samples(
        self, conversation: Conversation, notes: Counter[str]
    ) -> list[TokenizedSample]:
        samples: list[TokenizedSample] = []
        for context, answer in self.turns(conversation, notes):
            if not samples or not starts_with(context, samples[-1].tokens):
                samples.append(TokenizedSample([]))
            sample = samples[-1]
            sample.tokens = context + answer
            first_target = max(len(context), 1)  # nothing predicts a sample's first token
            sample.spans.append((first_target, len(sample.tokens)))
        return samples
