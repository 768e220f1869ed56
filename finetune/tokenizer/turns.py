"""Goes through a conversation's trained turns, at a cost that follows the tokens kept."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from finetune.tokenizer.conversation import Conversation, Message, RecordError

FEW_TURNS = 16  # up to here, writing out every turn's whole context costs no more
CHARACTERS_A_TOKEN = 8  # more than nearly any text has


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


class TurnSource(NamedTuple):
    messages: list[Message]  # as the format counts them
    turn_at: Callable[[int], Turn]


def starts_with(tokens: list[int], prefix: list[int]) -> bool:
    return tokens[: len(prefix)] == prefix


def likely_enough(conversation: Conversation, limit: int) -> Conversation | None:
    """A long conversation's start, up to an answer to the user that is probably past the limit."""
    messages = conversation.messages
    if len(messages) <= 2 * FEW_TURNS:
        return None
    characters = 0
    for index in range(1, len(messages) // 2):
        previous = messages[index - 1]
        characters += len(previous.content)
        is_past = characters > CHARACTERS_A_TOKEN * limit
        ends_a_turn = messages[index + 1].role != "assistant"
        if is_past and previous.role == "user" and messages[index].trained and ends_a_turn:
            return replace(conversation, messages=messages[: index + 1])
    return None


def turns_within(source: TurnSource, limit: int | None, first: int = 0) -> Iterator[Turn]:
    """The trained turns, without most of those that have no target in the first `limit` tokens.

    A context can shrink: templates drop old reasoning and calls. But it only grows while tool
    results come in, and from one user message's answer to the next's.
    """
    is_full = False
    previous_role = ""
    for index, message in enumerate(source.messages):
        if message.role == "assistant" and previous_role != "tool":
            is_full = False
        if message.trained and index >= first and not is_full:
            turn = source.turn_at(index)
            yield turn  # even past the limit, so that the caller sees that there was more
            is_full = limit is not None and len(turn.context) >= limit
            if is_full and previous_role == "user":
                return
        previous_role = message.role


def joined_turns(
    conversation: Conversation, source_of: Callable[[Conversation], TurnSource], limit: int | None
) -> Iterator[Turn]:
    """As `turns_within`, but the turns of a long conversation may come joined as one."""
    source = source_of(conversation)
    trained = [index for index, message in enumerate(source.messages) if message.trained]
    first = 0
    if len(trained) > FEW_TURNS:
        roles = [message.role for message in source.messages]
        opening = source.messages[: roles.index("assistant")]

        def without_middle(start: int, stop: int) -> tuple[Turn, Turn]:
            messages = opening + source.messages[start : stop + 1]
            short = source_of(replace(conversation, messages=messages))
            return short.turn_at(len(opening)), short.turn_at(len(messages) - 1)

        joined, last = _chain(source.turn_at(trained[0]), trained, without_middle, limit)
        # The template may count turns, or look further back, so the whole has the last word.
        whole = source.turn_at(last)
        if joined.context + joined.answer == whole.context + whole.answer:
            yield joined
            first = last + 1
    yield from turns_within(source, limit, first)


def _chain(
    first: Turn,
    trained: list[int],
    without_middle: Callable[[int, int], tuple[Turn, Turn]],
    limit: int | None,
) -> tuple[Turn, int]:
    """Joins turns for as long as each only adds to the one before. Also gives the last's index."""
    answer = list(first.answer)
    untrained = list(first.untrained)
    last = trained[0]
    for index in trained[1:]:
        if limit is not None and len(first.context) + len(answer) >= limit:
            break
        try:
            before, turn = without_middle(last, index)
        except RecordError:
            break  # the whole conversation will give it again, with the right message numbers
        known = before.context + before.answer
        if not starts_with(turn.context, known):
            break
        gap = turn.context[len(known) :]
        untrained.append((len(answer), len(answer) + len(gap)))
        answer += gap
        untrained += [(len(answer) + start, len(answer) + stop) for start, stop in turn.untrained]
        answer += turn.answer
        last = index
    return Turn(first.context, answer, untrained), last
