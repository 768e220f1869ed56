"""Conversations and texts -> tokens and targets. The rule is the same for every tokenizer."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from finetune.tokenizer.conversation import Conversation, Message, RecordError

_MATCHES_NOTHING = "(?!)"


@dataclass(slots=True)
class TokenizedSample:
    tokens: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)  # the trained tokens


class Turn(NamedTuple):
    context: list[int]  # what the model is given at inference
    answer: list[int]
    untrained: Sequence[tuple[int, int]] = ()  # stretches of the answer that are only context

    def spans(self) -> Iterator[tuple[int, int]]:
        """The targets, as positions in the context and the answer together."""
        offset = len(self.context)
        position = max(offset, 1)  # nothing predicts a sample's first token
        for start, stop in self.untrained:
            if position < offset + start:
                yield position, offset + start
            position = max(position, offset + stop)
        yield position, offset + len(self.answer)


def turns_within(
    messages: list[Message], turn_at: Callable[[int], Turn], limit: int | None
) -> Iterator[Turn]:
    """The trained turns, without most of those that have no target in the first `limit` tokens.

    A context can shrink: templates drop old reasoning and calls. But it only grows while tool
    results come in, and from one user message's answer to the next's.
    """
    is_full = False
    previous_role = ""
    for index, message in enumerate(messages):
        if message.role == "assistant" and previous_role != "tool":
            is_full = False
        if message.trained and not is_full:
            turn = turn_at(index)
            yield turn  # even past the limit, so that the caller sees that there was more
            is_full = limit is not None and len(turn.context) >= limit
            if is_full and previous_role == "user":
                return
        previous_role = message.role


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
    template_names: set[str]  # the template_kwargs that could have an effect

    def text(self, text: str) -> list[int]:
        """With the BOS that the model expects, and without EOS."""
        raise NotImplementedError

    def prompt(self, conversation: Conversation) -> list[int]:
        """What the model is given at inference, to answer this conversation."""
        raise NotImplementedError

    def turns(
        self, conversation: Conversation, notes: Counter[str], limit: int | None = None
    ) -> Iterator[Turn]:
        """Each trained turn."""
        raise NotImplementedError

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def loses_characters(self, text: str) -> bool:
        """Whether the tokens would decode to something else than the text."""
        return False

    @cached_property
    def special_text(self) -> re.Pattern[str]:
        return any_of(self.special)

    def samples(
        self, item: Conversation | str, notes: Counter[str], limit: int | None = None
    ) -> list[TokenizedSample]:
        """One sample, and one more each time that the template rewrites an earlier turn.

        With a `limit`, a conversation's samples are complete only that far. If any was cut
        short, one is still longer than the limit.
        """
        try:
            if isinstance(item, str):
                self._check_texts([item], notes)
                return [self._text_sample(item)]
            self._check_texts(_texts_of(item), notes)
            if not self.template_names.issuperset(item.template_kwargs):
                notes["unread_template_kwargs"] += 1
            return self._conversation_samples(item, notes, limit)
        except UnicodeEncodeError:
            raise RecordError(
                "the text holds half of a UTF-16 pair, such as a cut-off emoji. Remove it"
            ) from None

    def _check_texts(self, texts: list[str], notes: Counter[str]) -> None:
        for text in texts:
            require_encodable(text)
        if any(self.special_text.search(text) for text in texts):
            notes["special_text"] += 1
        if any(self.loses_characters(text) for text in texts):
            notes["lost_characters"] += 1

    @cached_property
    def _end_texts(self) -> tuple[str, ...]:
        ends = (self.eos, self.stop_token)
        return tuple(text for text, token in self.added.items() if token in ends)

    def _text_sample(self, text: str) -> TokenizedSample:
        """Text that a template has written ends with its own end token, and often a new line."""
        stripped = text.rstrip()
        if stripped.endswith(self._end_texts):
            tokens = self.text(stripped)
            if tokens[-1] in (self.eos, self.stop_token):
                return TokenizedSample(tokens, [(1, len(tokens))])
        tokens = self.text(text)
        if tokens[-1:] != [self.eos]:
            tokens = [*tokens, self.eos]
        return TokenizedSample(tokens, [(1, len(tokens))])

    def _conversation_samples(
        self, conversation: Conversation, notes: Counter[str], limit: int | None
    ) -> list[TokenizedSample]:
        samples: list[TokenizedSample] = []
        for turn in self.turns(conversation, notes, limit):
            if not samples or not starts_with(turn.context, samples[-1].tokens):
                samples.append(TokenizedSample([]))
            sample = samples[-1]
            sample.tokens = turn.context + turn.answer
            sample.spans += turn.spans()
        return samples


def _texts_of(conversation: Conversation) -> list[str]:
    texts = []
    for message in conversation.messages:
        texts += [message.content, message.reasoning]
        texts += [
            json.dumps(call.arguments, ensure_ascii=False, default=str) for call in message.calls
        ]
    return [text for text in texts if text]
