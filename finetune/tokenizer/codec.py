"""Conversations and texts -> tokens and targets. The rule is the same for every tokenizer."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial

from finetune.tokenizer.conversation import Conversation, RecordError
from finetune.tokenizer.turns import Turn, TurnSource, joined_turns, likely_enough, starts_with

_MATCHES_NOTHING = "(?!)"


@dataclass(slots=True)
class TokenizedSample:
    tokens: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)  # the trained tokens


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


def require_encodable(text: str) -> None:
    """Raises UnicodeEncodeError for a lone surrogate, of which tokenizers say nothing clear."""
    if not text.isascii():
        text.encode()


class Codec:
    identity: str  # changes whenever the tokens could
    special: dict[str, int]
    special_ids: set[int]
    added: dict[str, int]  # those, and any others that were put in after the vocabulary was learned
    eos: int
    size: int
    stop_token: int  # ends an assistant's turn
    has_chat = True
    has_mistral_twin = False  # the model has Mistral's tokenizer too, which a refusal suggests
    template_names: set[str]  # the template_kwargs that could have an effect

    def text(self, text: str) -> list[int]:
        """With the BOS that the model expects, and without EOS."""
        raise NotImplementedError

    def prompt(self, conversation: Conversation) -> list[int]:
        """What the model is given at inference, to answer this conversation."""
        raise NotImplementedError

    def turns(self, conversation: Conversation, notes: set[str]) -> TurnSource:
        """Makes any of its turns, and adds to `notes` what the user should hear of them."""
        raise NotImplementedError

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def byte_count(self, tokens: list[int]) -> int:
        """Of their text in UTF-8, without special tokens."""
        text = self.decode([token for token in tokens if token not in self.special_ids])
        return len(text.replace("\ufffd", "?").encode())  # a byte of a character that was cut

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
                notes.update(self._text_notes([item]))
                return [self._text_sample(item)]
            if not self.template_names.issuperset(item.template_kwargs):
                notes["unread_template_kwargs"] += 1
            return self._conversation_samples(item, notes, limit)
        except UnicodeEncodeError:
            raise RecordError(
                "the text holds half of a UTF-16 pair, such as a cut-off emoji. Remove it"
            ) from None

    def _text_notes(self, texts: list[str]) -> set[str]:
        notes = set()
        joined = "\n".join(texts)
        require_encodable(joined)
        if self.special_text.search(joined):
            notes.add("special_text")
        if any(self.loses_characters(text) for text in texts):
            notes.add("lost_characters")
        return notes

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

    def _trained_turns(
        self, conversation: Conversation, limit: int | None
    ) -> tuple[list[Turn], set[str]]:
        """With their notes. What follows an answer to the user past the limit has no target."""
        if limit and (start := likely_enough(conversation, limit)):
            turns, notes = self._turns_of_all(start, limit)
            if len(turns[-1].context) >= limit:
                return turns, notes
        return self._turns_of_all(conversation, limit)

    def _turns_of_all(
        self, conversation: Conversation, limit: int | None
    ) -> tuple[list[Turn], set[str]]:
        notes = self._text_notes(_texts_of(conversation))
        return list(joined_turns(conversation, partial(self.turns, notes=notes), limit)), notes

    def _conversation_samples(
        self, conversation: Conversation, notes: Counter[str], limit: int | None
    ) -> list[TokenizedSample]:
        samples: list[TokenizedSample] = []
        turns, found = self._trained_turns(conversation, limit)
        for turn in turns:
            if not samples or not starts_with(turn.context, samples[-1].tokens):
                samples.append(TokenizedSample([]))
            sample = samples[-1]
            sample.tokens = turn.context + turn.answer
            sample.spans += turn.spans()
        for note in found:
            notes[note] += 1
        return samples


def _texts_of(conversation: Conversation) -> list[str]:
    texts = []
    for message in conversation.messages:
        texts += [message.content, message.reasoning]
        texts += [
            json.dumps(call.arguments, ensure_ascii=False, default=str) for call in message.calls
        ]
    return [text for text in texts if text]
