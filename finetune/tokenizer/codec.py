"""Turns conversations and texts into tokens and a loss mask, by one rule for every tokenizer."""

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
    with_reasoning_in_field,
)
from finetune.tokenizer.image_processor import ImageProcessor

FEW_TURNS = 16  # up to this many, chaining turns saves no work
CHARACTERS_A_TOKEN = 8  # more than nearly any text has
_MATCHES_NOTHING = "(?!)"
_END_OF_TEXT = re.compile("end_?of_?text")
INSTRUCTION = "[INST]"  # it opens a turn of Llama 2 and Mistral v1, which have no token for it


@dataclass(slots=True)
class TokenizedSample:
    tokens: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)  # the loss mask, as ranges


class Turn(NamedTuple):
    context: list[int]  # what the model is given at inference
    answer: list[int]
    untrained: Sequence[tuple[int, int]] = ()  # stretches of the answer that are only context

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yields the ranges of the targets, as positions in the context and answer together."""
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


def head_past_limit(conversation: Conversation, limit: int) -> Conversation | None:
    """Returns a long conversation's start, up to an answer that is probably past the limit."""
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


def _turns_within(source: TurnSource, limit: int | None, first: int = 0) -> Iterator[Turn]:
    """Yields the trained turns, except most that have no target in the first `limit` tokens.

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


def _chained_turns(
    conversation: Conversation, source_of: Callable[[Conversation], TurnSource], limit: int | None
) -> Iterator[Turn]:
    """Yields the trained turns. Those of a long conversation may come chained into one."""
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

        chain, last = _chain(source.turn_at(trained[0]), trained, without_middle, limit)
        # The template may count turns, or look further back, so check against a full rendering.
        full = source.turn_at(last)
        if chain.context + chain.answer == full.context + full.answer:
            yield chain
            first = last + 1
    yield from _turns_within(source, limit, first)


def _chain(
    first: Turn,
    trained: list[int],
    without_middle: Callable[[int, int], tuple[Turn, Turn]],
    limit: int | None,
) -> tuple[Turn, int]:
    """Chains turns while each only extends the one before. Also returns the last one's index."""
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
    """Returns a pattern for the longest of `texts`. As a trie, it is fast for thousands."""
    pattern = _trie_pattern(sorted(text for text in texts if text))
    return re.compile(pattern or _MATCHES_NOTHING)


def require_encodable(text: str) -> None:
    """Raises UnicodeEncodeError for a lone surrogate, of which tokenizers say nothing clear."""
    if not text.isascii():
        text.encode()


class Codec:
    """A model's tokenizer and chat format. A subclass encodes turns, and this makes samples."""

    identity: str  # changes whenever the tokens could
    special: dict[str, int]
    special_ids: set[int]
    added: dict[str, int]  # the special tokens, and any others added to the learned vocabulary
    eos: int
    size: int
    stop_token: int  # ends an assistant's turn
    has_chat = True
    has_mistral_twin = False  # the model has Mistral's tokenizer too, which a refusal suggests
    answer_header: str  # what its chat format writes before an answer
    template_names: set[str]  # the template_kwargs that could have an effect
    image_processor: ImageProcessor | None = None
    why_no_images = "this model's chat format has no place for images. Choose another model"

    def text(self, text: str) -> list[int]:
        """Encodes plain text, with the BOS that the model expects and without EOS."""
        raise NotImplementedError

    def is_formatted(self, text: str) -> bool:
        """Returns whether a text's control tokens are meant as such, and not only mentioned."""
        raise NotImplementedError

    def continuation(self, prompt: str, text: str) -> list[int]:
        """Encodes formatted text that follows a formatted prompt."""
        raise NotImplementedError

    def keeps_think_tags(self, conversation: Conversation) -> bool:
        """Returns False if the model reasons between other tags than <think> and </think>."""
        raise NotImplementedError

    def chat_prompt(self, conversation: Conversation) -> list[int]:
        """Implements `prompt` for a conversation that is not in the chat format yet."""
        raise NotImplementedError

    def chat_turns(self, conversation: Conversation, notes: set[str]) -> TurnSource:
        """Implements `turns` for a conversation that is not in the chat format yet."""
        raise NotImplementedError

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the tokens that the model is given at inference, to answer the conversation."""
        self._require_place_for_images(conversation)
        if self._has_formatted_prompt(conversation):
            return self.text(conversation.messages[0].content)
        return self.chat_prompt(self._with_plain_answers(conversation))

    def turns(self, conversation: Conversation, notes: set[str]) -> TurnSource:
        """Returns a source of the conversation's turns, and adds any warnings to `notes`."""
        self._require_place_for_images(conversation)
        if self._has_formatted_prompt(conversation):
            turn = self._formatted_turn(*conversation.messages)
            return TurnSource(conversation.messages, lambda _: turn)
        conversation = self._with_plain_answers(conversation)
        self._note_control_text(text_of(conversation), notes)
        return self.chat_turns(conversation, notes)

    def _require_place_for_images(self, conversation: Conversation) -> None:
        if not conversation.images:
            return
        if self.image_processor is None:
            raise SetupError(
                f"it has an image, but {self.why_no_images}. To leave out a column of "
                "images, add it to data.ignore_fields"
            )
        if not self.has_chat:
            raise SetupError(
                "it has an image, and the model has no chat template to place it. "
                "Set chat_template to a Jinja file or an instruct model"
            )

    def _has_formatted_prompt(self, conversation: Conversation) -> bool:
        """Returns whether it is a prompt-completion record already in the chat format."""
        roles = [message.role for message in conversation.messages[:2]]
        if not conversation.is_prompt_completion or "user" not in roles or conversation.images:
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
        """Takes the reasoning and the end token out of answers that were pasted as generated."""
        keeps_think_tags = self.keeps_think_tags(conversation)
        messages = [
            self.without_end_token(with_reasoning_in_field(message, keeps_think_tags))
            if message.role == "assistant" and ("<" in message.content or "[" in message.content)
            else message
            for message in conversation.messages
        ]
        return replace(conversation, messages=messages)

    def without_end_token(self, answer: Message) -> Message:
        """Strips a typed end token. By default it stays, since mistral-common reads it as text."""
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
        """Returns whether a control token's text can be encoded as ordinary text."""
        return True

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def decode_sampled(self, tokens: list[int]) -> str:
        """Decodes tokens that a model drew. Those that only pad its head have no text."""
        return self.decode([token for token in tokens if token < self.size])

    def decode_after(self, prompt: list[int], tokens: list[int]) -> str:
        """Decodes tokens that continue a text, whose first space `decode` may strip."""
        start = self.decode(prompt)
        whole = self.decode(prompt + tokens)
        return whole[len(start) :] if whole.startswith(start) else self.decode(tokens)

    def token_bytes(self) -> list[bytes]:
        """Returns the bytes that each token adds to a text that it continues."""
        raise NotImplementedError

    def byte_count(self, tokens: list[int]) -> int:
        """Returns the length of the tokens' text in UTF-8, without special tokens."""
        text = self.decode([token for token in tokens if token not in self.special_ids])
        return len(text.replace("\ufffd", "?").encode())  # a byte of a character that was cut

    def lost_characters(self, text: str) -> set[str]:
        """Returns the characters of `text` whose tokens would decode to something else."""
        return set()

    @cached_property
    def special_text(self) -> re.Pattern[str]:
        """Matches the text of the tokens that only the chat format may write."""
        return any_of(self.special)

    def samples(
        self, item: Conversation | str, notes: Counter[str], limit: int | None = None
    ) -> list[TokenizedSample]:
        """Returns one sample, and one more each time that the template rewrites an earlier turn.

        With a `limit`, a conversation's samples are complete only that far. If any was cut short,
        one is still longer than the limit.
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
        """Refuses an unread template variable that holds text. One word is only a switch."""
        for name, value in conversation.template_kwargs.items():
            is_text = isinstance(value, str) and len(value.split()) > 1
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
        """Encodes a text with one end token, which formatted text may have already."""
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
        """Returns the turns and their notes, skipping the messages that lie past the limit."""
        if limit and (head := head_past_limit(conversation, limit)):
            turns, notes = self._encode_turns(head, limit)
            if len(turns[-1].context) >= limit:
                return turns, notes
        return self._encode_turns(conversation, limit)

    def _encode_turns(
        self, conversation: Conversation, limit: int | None
    ) -> tuple[list[Turn], set[str]]:
        self._require_every_character(text_of(conversation))
        notes: set[str] = set()
        return list(_chained_turns(conversation, partial(self.turns, notes=notes), limit)), notes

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
        notes.update(found)
        return samples


def text_of(conversation: Conversation) -> str:
    """Returns all the text that the conversation gives a chat format to write."""
    tools = conversation.tools
    texts = [json.dumps(tools, ensure_ascii=False, default=str)] if tools else []
    for message in conversation.messages:
        texts += [*message.texts, message.reasoning]
        texts += [
            json.dumps([call.name, call.arguments], ensure_ascii=False, default=str)
            for call in message.calls
        ]
    return "\n".join(texts)
