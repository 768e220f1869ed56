"""Estimates the size of the data for the rules, without tokenizing all of it."""

import heapq
import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from finetune.data.column_roles import LostFields
from finetune.data.items import Item, read_items
from finetune.data.problems import Causes
from finetune.data.records.prompts import with_bare_answer
from finetune.data.sources.source import Source
from finetune.errors import BadData
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError

_TOKENIZED = 200  # a survey tokenizes this many first records, and as many longest conversations
_EXCERPT_CHARACTERS = 20_000  # tokenized of each of those first records
# Without a tokenizer, these err on the long side.
_TOKENS_PER_CHARACTER = 1 / 3
_TEMPLATE_TOKENS = 64
_CHARACTERS_FOR_AN_IMAGE = 2000  # only to choose the conversations that are measured


@dataclass(frozen=True)
class Survey:
    """Estimates of the data's size, made without tokenizing all of it."""

    conversations: int
    longest_conversation: int  # in tokens
    text_tokens: np.ndarray  # of each plain text, roughly
    targets: int  # roughly
    tokens_by_source: list[int]  # roughly

    def records(self, seq_len: int) -> int:
        """Returns the number of records, counting each piece of a long text as one."""
        return self.conversations + int(np.ceil(self.text_tokens / seq_len).sum())


def _characters(conversation: Conversation, only_trained: bool = False) -> int:
    count = 0 if only_trained else len(json.dumps(conversation.tools, default=str))
    for message in conversation.messages:
        if message.trained or not only_trained:
            count += len(message.content) + len(message.reasoning)
            count += sum(len(call.name) + len(str(call.arguments)) for call in message.calls)
    return count


def _measured(conversation: Conversation, codec: Codec | None) -> tuple[int, int]:
    """Returns the tokens of its longest sample, and how many of those are images'."""
    if codec:
        with suppress(RecordError):  # tokenizing the whole file names it
            samples = codec.samples(conversation, Counter())
            tokens = max((sample.tokens for sample in samples), key=len, default=[])
            return len(tokens), sum(token < 0 for token in tokens) if conversation.images else 0
    return math.ceil(_characters(conversation) * _TOKENS_PER_CHARACTER) + _TEMPLATE_TOKENS, 0


def _tokens_per_character(texts: list[str], codec: Codec | None) -> float:
    text = "\n".join(texts).encode(errors="ignore").decode()
    if codec is None or not text:
        return _TOKENS_PER_CHARACTER
    return len(codec.text(text)) / len(text)


def _longer_side(item: Item) -> Conversation:
    """Returns a preference pair's longer side, as a conversation, since neither is ever split."""
    sides = []
    for side in (item.content, item.rejected or ""):
        if isinstance(side, str):
            side = Conversation(
                [Message("user", "."), Message("assistant", side, trained=True)],
                is_prompt_completion=True,
            )
        sides.append(side)
    return max(sides, key=_characters)


def survey(sources: list[Source], codec: Codec | None, on_error: str | None = None) -> Survey:
    """Measures settled sources. Without `on_error`, their faults are left to tokenizing."""
    lost = LostFields()
    longest: list[tuple[int, int, Conversation]] = []  # a heap
    excerpts: list[str] = []
    text_sizes: list[int] = []
    conversations = 0
    trained_characters = 0
    characters_by_source = []
    images_by_source = []
    for source in sources:
        faults = Causes()
        characters_by_source.append(0)
        images_by_source.append(0)
        before = conversations + len(text_sizes)
        for item in read_items(source, faults, lost):
            content = item.content if item.rejected is None else _longer_side(item)
            if source.mapping.prompts and isinstance(content, Conversation):
                content = with_bare_answer(content, is_real=False)
            if isinstance(content, str):
                text_sizes.append(len(content))
                characters_by_source[-1] += len(content)
                excerpt = content[:_EXCERPT_CHARACTERS]
            else:
                conversations += 1
                trained_characters += _characters(content, only_trained=True)
                push = heapq.heappush if len(longest) < _TOKENIZED else heapq.heappushpop
                size = _characters(content)
                images = len(content.images)
                push(longest, (size + _CHARACTERS_FOR_AN_IMAGE * images, conversations, content))
                images_by_source[-1] += images
                characters_by_source[-1] += size
                excerpt = content.messages[-1].content[:_EXCERPT_CHARACTERS]
            if len(excerpts) < _TOKENIZED:
                excerpts.append(excerpt)
        if on_error is None:
            continue
        is_empty = conversations + len(text_sizes) == before
        if faults.messages() and (on_error == "stop" or is_empty):
            remedy = "Fix these." if is_empty else "Fix these, or add --data.on_error skip."
            raise BadData("\n".join([*faults.messages(), remedy]))
        if is_empty:
            raise BadData(f"{source.name} holds no records to train on. Check the file.")
    if on_error:
        lost.require_none()
    rate = _tokens_per_character(excerpts, codec)
    text_tokens = np.ceil(np.array(text_sizes) * rate)
    measured = [(*_measured(item, codec), len(item.images)) for *_, item in longest]
    shown = sum(images for _, tokens, images in measured if tokens)
    image_rate = sum(tokens for _, tokens, _ in measured) / max(shown, 1)
    by_source = zip(characters_by_source, images_by_source, strict=True)
    return Survey(
        conversations,
        longest_conversation=max((length for length, *_ in measured), default=0),
        text_tokens=text_tokens,
        targets=round(trained_characters * rate + text_tokens.sum()),
        tokens_by_source=[math.ceil(size * rate + n * image_rate) for size, n in by_source],
    )
