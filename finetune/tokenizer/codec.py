"""Conversations and texts -> tokens and targets. The rule is the same for every tokenizer."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from finetune.errors import brief
from finetune.tokenizer.conversation import (
    Conversation,
    Message,
    RecordError,
    SetupError,
    ignoring,
    with_one_thought,
)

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


_MATCHES_NOTHING = "(?!)"
_END_OF_TEXT = re.compile("end_?of_?text")
INSTRUCTION = "[INST]"  # it opens a turn of Llama 2 and Mistral v1, which have no token for it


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
    answer_header: str  # what its chat format writes before an answer
    template_names: set[str]  # the template_kwargs that could have an effect

    def text(self, text: str) -> list[int]:
        """With the BOS that the model expects, and without EOS."""
        raise NotImplementedError

    def is_formatted(self, text: str) -> bool:
        """Whether a plain text means its control tokens, and does not only mention them."""
        raise NotImplementedError

    def continuation(self, prompt: str, text: str) -> list[int]:
        """The tokens of formatted text that follows a formatted prompt."""
        raise NotImplementedError

    def keeps_think_tags(self, conversation: Conversation) -> bool:
        """False if the model thinks between other tags than <think> and </think>."""
        raise NotImplementedError

    def chat_prompt(self, conversation: Conversation) -> list[int]:
        """As `prompt`, for a conversation that the chat format has yet to write."""
        raise NotImplementedError

    def chat_turns(self, conversation: Conversation, notes: set[str]) -> TurnSource:
        """As `turns`, for a conversation that the chat format has yet to write."""
        raise NotImplementedError

    def prompt(self, conversation: Conversation) -> list[int]:
        """What the model is given at inference, to answer this conversation."""
        if self._has_formatted_prompt(conversation):
            return self.text(conversation.messages[0].content)
        return self.chat_prompt(self._with_plain_answers(conversation))

    def turns(self, conversation: Conversation, notes: set[str]) -> TurnSource:
        """Makes any of its turns, and adds to `notes` what the user should hear of them."""
        if self._has_formatted_prompt(conversation):
            turn = self._formatted_turn(*conversation.messages)
            return TurnSource(conversation.messages, lambda _: turn)
        conversation = self._with_plain_answers(conversation)
        self._note_control_text(text_of(conversation), notes)
        return self.chat_turns(conversation, notes)

    def _has_formatted_prompt(self, conversation: Conversation) -> bool:
        """Whether it is a pair whose prompt has been through the chat format already."""
        roles = [message.role for message in conversation.messages[:2]]
        if not conversation.is_pair or "user" not in roles:
            return False
        prompt, *answers = conversation.messages[roles.index("user") :]
        start = prompt.content.lstrip()
        if not (self.special_text.match(start) or start.startswith(INSTRUCTION)):
            return False
        text = prompt.content + "".join(answer.content for answer in answers[:1])
        if self.answer_header.strip() not in text or not (self.has_chat or roles[0] == "user"):
            return False
        has_more = roles[0] != "user" or len(answers) > 1 or conversation.tools
        if has_more or any(answer.calls or answer.reasoning for answer in answers):
            raise RecordError(
                "the prompt is in the model's chat format already, which leaves no place for a "
                "system prompt, tools, calls, reasoning or more turns. Give the prompt's plain text"
            )
        return True

    def _formatted_turn(self, question: Message, answer: Message) -> Turn:
        prompt, text = question.content, answer.content
        header = self.answer_header
        if header.strip() and text.lstrip().startswith(header):
            before, _, text = text.partition(header)
            prompt += before + header
        tokens = self.continuation(prompt, text.rstrip())
        if not tokens or not (tokens[-1] in self.special_ids or tokens[-1] == self.stop_token):
            tokens = [*self.continuation(prompt, text), self.stop_token]
        return Turn(self.text(prompt), tokens)

    def _with_plain_answers(self, conversation: Conversation) -> Conversation:
        """An answer's text may be as some model generated it, with a thought and an end token."""
        keeps_think_tags = self.keeps_think_tags(conversation)
        messages = [
            self.without_end_token(with_one_thought(message, keeps_think_tags))
            if message.role == "assistant" and ("<" in message.content or "[" in message.content)
            else message
            for message in conversation.messages
        ]
        return replace(conversation, messages=messages)

    def without_end_token(self, answer: Message) -> Message:
        """mistral-common reads no token in a message, so there the answer stays as it is."""
        return answer

    def _note_control_text(self, text: str, notes: set[str]) -> None:
        for control in set(self.special_text.findall(text)):
            notes.add("special_text")
            if not self.has_letters_for(control):
                raise RecordError(
                    f"it holds {control}, which this model's tokenizer can only read as a control "
                    "token. Reword it"
                )

    def has_letters_for(self, control: str) -> bool:
        return True

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def byte_count(self, tokens: list[int]) -> int:
        """Of their text in UTF-8, without special tokens."""
        text = self.decode([token for token in tokens if token not in self.special_ids])
        return len(text.replace("\ufffd", "?").encode())  # a byte of a character that was cut

    def lost_characters(self, text: str) -> set[str]:
        """Those whose tokens would decode to something else."""
        return set()

    @cached_property
    def special_text(self) -> re.Pattern[str]:
        """Matches the text of the tokens that only the chat format may write."""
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
                return [self._text_sample(item, notes)]
            if not self.template_names.issuperset(item.template_kwargs):
                self._require_text_to_be_read(item)
                notes["unread_template_kwargs"] += 1
            return self._conversation_samples(item, notes, limit)
        except UnicodeEncodeError:
            raise RecordError(
                "the text holds half of a UTF-16 pair, such as a cut-off emoji. Remove it"
            ) from None

    def _require_text_to_be_read(self, conversation: Conversation) -> None:
        """A variable that is one word is a switch. Any other holds text, which would be lost."""
        for name, value in conversation.template_kwargs.items():
            is_text = len(value.split()) > 1 if isinstance(value, str) else False
            is_listed = isinstance(value, list | dict) and bool(value)
            if (is_text or is_listed) and name not in self.template_names:
                flag = ignoring(conversation.ignored, "chat_template_kwargs")
                raise SetupError(
                    f"its chat_template_kwargs hold {brief(name, 40)}, which this model's chat "
                    f"format doesn't read. Move that text into a message, or add {flag} to the "
                    "command"
                )

    def _require_every_character(self, text: str) -> None:
        require_encodable(text)
        if lost := self.lost_characters(text):
            codes = ", ".join(f"U+{ord(character):04X}" for character in sorted(lost)[:5])
            raise RecordError(
                "it holds characters that this model's tokenizer drops or garbles "
                f"(such as {codes}). Replace or remove them"
            )

    @cached_property
    def end_texts(self) -> tuple[str, ...]:
        """The texts of the tokens that end a turn or a document."""
        return tuple(
            text
            for text, token in self.added.items()
            if token in (self.eos, self.stop_token) or _END_OF_TEXT.search(text)
        )

    def _text_sample(self, text: str, notes: Counter[str]) -> TokenizedSample:
        """Text that a template has written ends with its own end token, and often a new line."""
        self._require_every_character(text)
        if not self.is_formatted(text):
            found: set[str] = set()
            self._note_control_text(text, found)
            notes.update(found)
        stripped = text.rstrip()
        if stripped.endswith(self.end_texts):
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
        self._require_every_character(text_of(conversation))
        notes: set[str] = set()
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


def text_of(conversation: Conversation) -> str:
    """All that the record gives a chat format to write."""
    tools = conversation.tools
    texts = [json.dumps(tools, ensure_ascii=False, default=str)] if tools else []
    for message in conversation.messages:
        texts += [message.content, message.reasoning]
        texts += [
            json.dumps([call.name, call.arguments], ensure_ascii=False, default=str)
            for call in message.calls
        ]
    return "\n".join(texts)
