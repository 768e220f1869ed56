"""Makes a question of each trained turn of a conversation, with its reference answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np

from finetune.data.items import Item
from finetune.data.packing import Part, units
from finetune.inference.generation import length_problem
from finetune.scoring.answers import Reference
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, RecordError
from model.backbone import Backbone

_SPARE_TOKENS = 16  # beside twice the reference
_ENOUGH_DOCUMENTS = 10


@dataclass(frozen=True)
class Question:
    record: int  # as `record_numbers` gives it
    item: Item
    conversation: Conversation  # up to the answer
    prompt: np.ndarray
    reference: Reference
    reference_tokens: list[int]  # with the token that ends them

    @property
    def asked(self) -> str:
        """The message before the answer."""
        return self.conversation.messages[-1].content

    @property
    def text(self) -> str:
        return text_since_last_answer(self.conversation)


def text_since_last_answer(conversation: Conversation) -> str:
    texts: list[str] = []
    for message in conversation.messages:
        texts = [] if message.role == "assistant" else [*texts, message.content]
    return "\n".join(texts)


def record_numbers(parts: Sequence[Part]) -> list[np.ndarray]:
    """Returns, for the samples of each part, a number that only those of one record share.

    A few long texts are too few to test over, so then each of their pieces counts as a record.
    """
    numbers = [part.column("record") for part in parts]
    if sum(len(np.unique(own)) for own in numbers) < _ENOUGH_DOCUMENTS:
        numbers = [units(part) for part in parts]
    return [own * len(parts) + number for number, own in enumerate(numbers)]


def questions_in(record: int, item: Item, codec: Codec, backbone: Backbone) -> Iterator[Question]:
    """Yields one for each trained turn, asked after the reference's own earlier turns."""
    conversation = item.content
    assert isinstance(conversation, Conversation)
    turns = codec.turns(conversation, set())
    listed = [tool["function"]["name"] for tool in conversation.tools]
    # A model without a template has the answer alone for its turns.
    messages = turns.messages if codec.has_chat else conversation.messages
    offset = len(messages) - len(turns.messages)
    for index, message in enumerate(turns.messages):
        if not message.trained or message.role != "assistant":
            continue
        turn = turns.turn_at(index)
        if problem := length_problem(backbone, len(turn.context)):
            raise RecordError(f"a {problem}")
        called = [call.name for call in message.calls]
        written = codec.decode(turn.answer[:-1])  # without the token that ends it
        yield Question(
            record,
            item,
            replace(conversation, messages=messages[: offset + index]),
            prompt=np.array(turn.context, np.int32),
            reference=Reference(written, called, tools=sorted({*listed, *called})),
            reference_tokens=turn.answer,
        )


def token_limits(lengths: Sequence[int]) -> list[int]:
    """Returns each answer's max_tokens, from the lengths of the references.

    A right answer may be longer than a short reference, so none gets less than a typical one.
    """
    typical = median_low(lengths) if lengths else 0
    return [2 * max(length, typical) + _SPARE_TOKENS for length in lengths]
