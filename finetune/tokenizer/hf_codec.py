"""Tokens from a transformers tokenizer and its chat template."""

import hashlib
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from finetune.errors import UserError
from finetune.io.image_sources import BadImage
from finetune.io.images import CheckedImage, checked
from finetune.tokenizer import probes
from finetune.tokenizer.answers import Answer, AnswerFinder, uncut_messages
from finetune.tokenizer.codec import (
    INSTRUCTION,
    Codec,
    TokenizedSample,
    Turn,
    TurnSource,
    any_of,
    require_encodable,
    starts_with,
    text_of,
)
from finetune.tokenizer.conversation import (
    OPEN,
    Conversation,
    Message,
    RecordError,
    SetupError,
    no_place_for_reasoning,
    with_reasoning_apart,
)
from finetune.tokenizer.omissions import OmissionCheck, Rewriter
from finetune.tokenizer.template import (
    REMEDY,
    Template,
    by_name,
    exchange_text,
    find_turn_end,
    names_in,
    reserved_name_problem,
)
from finetune.tokenizer.vocabulary import MARK, Letters, bytes_of, fallback_byte, is_byte_level

_MAX_CACHED_CHARACTERS = 2**15
_TEMPLATE_NAMES = ("default", "tool_use")
_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]>|<(?:start|end)_of_turn>")
# Data writes these on purpose: around reasoning, or around calls that no template writes for it.
_NOTATION = re.compile(r"</?(?:think|tools|tool_call|tool_response)>|<\|tool_call\|>")
# Mistral's servers add this to a call after the model has written it.
_CALL_ID = re.compile(r"\[CALL_ID\][^\[]*(?=\[ARGS\])")


class _Chat(NamedTuple):
    """A template with one set of template_kwargs, and what has been learned of it."""

    template: Template
    finder: AnswerFinder
    omissions: OmissionCheck
    rewriter: Rewriter


def _leaves_bos_to_its_template(tokenizer: Any, today: date) -> bool:
    """Returns whether the template writes BOS once, as Gemma 4's does. SmolLM2's repeats it."""
    source = by_name(tokenizer.chat_template).get("default")
    if not source or not tokenizer.bos_token:
        return False
    try:
        text = exchange_text(Template(source, tokenizer.special_tokens_map, today, "the model"))
    except UserError:  # chat_template may be set because the model's own is broken
        return False
    return text.startswith(tokenizer.bos_token) and text.count(tokenizer.bos_token) == 1


def _images_of(messages: list[Message]) -> list[CheckedImage]:
    images = []
    for source in Conversation(messages).images:
        try:
            images.append(checked(source))
        except BadImage as problem:
            raise RecordError(f"the image {source.name} {problem}") from None
    return images


class HfCodec(Codec):
    def __init__(
        self,
        tokenizer: Any,
        template: str | dict[str, str] | None,
        today: date,
        origin: str,
        template_kwargs: dict[str, Any] | None = None,
        new_tokens: range = range(0),
    ) -> None:
        """Wraps a fast tokenizer. `new_tokens` are those that the user added, to write in data."""
        if tokenizer.eos_token_id is None or not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{origin} needs a tokenizer.json, and an eos_token in its tokenizer_config.json."
            )
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos = tokenizer.eos_token_id
        self.size = len(tokenizer)

        added = self.backend.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self.special_ids = set(self.special.values())
        self.added = {
            token.content: index for index, token in added.items() if token.content.strip()
        }
        self._added_text = any_of(token.content for token in added.values())
        self._cut_before = {
            token.content
            for token in added.values()
            if not (token.lstrip or token.normalized or token.single_word)
        }
        self._new_tokens = new_tokens
        self._encode_cached = lru_cache(512)(self._encode_piece)
        self._kept_characters: set[str] = set()
        self._lost_characters: set[str] = set()

        first_token = tokenizer.encode("a")[0]
        adds_bos = first_token != self._encode_piece("a")[0]
        self.bos = [first_token] if adds_bos else []

        sources = by_name(template or tokenizer.chat_template)
        self._sources = {name: text for name, text in sources.items() if name in _TEMPLATE_NAMES}
        self.template_names = names_in(self._sources.values())
        self._variables = {**tokenizer.special_tokens_map, **(template_kwargs or {})}
        self._today = today
        self._origin = origin
        self._chat = lru_cache(64)(self._open_chat)
        for name in self._sources:
            self._chat(name, "{}")  # a broken template is reported before any record
        self.has_chat = "default" in self._sources
        if not self.bos and _leaves_bos_to_its_template(tokenizer, today):
            self.bos = [tokenizer.bos_token_id]
        dated = today if "strftime_now" in str(sources) else None
        parts: tuple[Any, ...] = (
            self.backend.to_str(),
            sorted(sources.items()),
            tokenizer.special_tokens_map,
            self.bos,
            dated,
            new_tokens,
        )
        if template_kwargs:
            parts += (sorted(template_kwargs.items()),)
        self.identity = hashlib.sha256(repr(parts).encode()).hexdigest()

    def _open_chat(self, name: str, serialised_kwargs: str) -> _Chat:
        variables = self._variables | json.loads(serialised_kwargs)
        template = Template(self._sources[name], variables, self._today, self._origin)
        finder = AnswerFinder(template)
        return _Chat(template, finder, OmissionCheck(finder), Rewriter(template))

    def _chat_for(self, conversation: Conversation) -> _Chat:
        kwargs = conversation.template_kwargs
        if problem := reserved_name_problem(kwargs):
            raise RecordError(problem)
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        return self._chat(name, json.dumps(kwargs, default=str) if kwargs else "{}")

    def samples(
        self, item: Conversation | str, notes: Counter[str], limit: int | None = None
    ) -> list[TokenizedSample]:
        try:
            return super().samples(item, notes, limit)
        except RecordError as error:
            if self.has_mistral_twin and REMEDY in str(error):
                advice = "Or set tokenizer: mistral, since Mistral's own format takes more"
                raise type(error)(f"{error}. {advice}") from error
            raise

    def _encode_piece(self, text: str) -> list[int]:
        require_encodable(text)
        backend = self._letters.backend if MARK in text else self.backend
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _pieces(self, text: str) -> list[str]:
        """Splits where the tokenizer does, so that repeated pieces are encoded from the cache."""
        cuts = [0]
        for match in self._added_text.finditer(text):
            if match[0] in self._cut_before:
                cuts.append(match.start())
        cuts.append(len(text))
        return [text[start:stop] for start, stop in itertools.pairwise(cuts) if start < stop]

    def encode(self, text: str) -> list[int]:
        return self._encode_pieces(self._pieces(text))

    def _encode_pieces(self, pieces: list[str]) -> list[int]:
        tokens: list[int] = []
        for piece in pieces:
            if len(piece) < _MAX_CACHED_CHARACTERS:
                tokens += self._encode_cached(piece)
            else:
                tokens += self._encode_piece(piece)
        return tokens

    @cached_property
    def special_text(self) -> re.Pattern[str]:
        """Matches the special tokens, and any other added one that frames a turn."""
        controls = {text for text, token in self.special.items() if token not in self._new_tokens}
        controls |= self.added.keys() & set(_MARKER.findall(self._exchange))
        return any_of(text for text in controls if text.strip() and not _NOTATION.fullmatch(text))

    @cached_property
    def _letters(self) -> Letters:
        return Letters(self.backend, self.special_text)

    def has_letters_for(self, control: str) -> bool:
        return self.added[control] not in self._encode_pieces([self._letters.marked(control)])

    @cached_property
    def _separator(self) -> re.Pattern[str]:
        """Matches an end token between documents, and not a mention of one or HTML's </s>."""
        return re.compile(rf"""(?<![ "'`(])(?!</s>){any_of(self.end_texts).pattern}""")

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        """Matches a control token at the end of a text, with no space before it."""
        return re.compile(rf"(?<! )({self.special_text.pattern})\Z")

    def is_formatted(self, text: str) -> bool:
        text = text.strip()
        is_opened = self._added_text.match(text) is not None or text.startswith(INSTRUCTION)
        is_closed = text.endswith(self.end_texts) or bool(self._closing.search(text))
        return is_opened or is_closed or bool(self._separator.search(text))

    def text(self, text: str) -> list[int]:
        if self.special_text.search(text) and not self.is_formatted(text):
            text = self._letters.marked(text)
        tokens = self._encode_piece(text)
        if starts_with(tokens, self.bos):
            return tokens
        return self.bos + tokens

    def decode(self, tokens: list[int]) -> str:
        if self.image_processor and min(tokens, default=0) < 0:
            placeholder = self.image_processor.placeholder
            tokens = [placeholder if token < 0 else token for token in tokens]
        return self.backend.decode(tokens, skip_special_tokens=False)

    def token_bytes(self) -> list[bytes]:
        backend = self.backend
        tokens = range(max(backend.get_vocab().values()) + 1)  # the ids may have gaps
        pieces = [backend.id_to_token(token) or "" for token in tokens]
        if is_byte_level(backend):
            written = [bytes_of(piece) or piece.encode() for piece in pieces]
            for token, added in backend.get_added_tokens_decoder().items():
                written[token] = added.content.encode()
            return written
        anchor = self._encode_piece("a")[-1:]  # a decoder treats a text's first token differently
        start = len(self.decode(anchor))
        pairs = [[*anchor, token] for token in tokens]
        texts = [text[start:] for text in backend.decode_batch(pairs, skip_special_tokens=False)]
        return [
            (text != piece and fallback_byte(piece)) or text.encode()
            for piece, text in zip(pieces, texts, strict=True)
        ]

    @cached_property
    def _byte_counts(self) -> list[int] | None:
        """Returns each token's length in bytes, or None unless the vocabulary is byte-level."""
        if not is_byte_level(self.backend):
            return None
        written = enumerate(self.token_bytes())
        return [0 if token in self.special_ids else len(each) for token, each in written]

    def byte_count(self, tokens: list[int]) -> int:
        if counts := self._byte_counts:
            return sum(counts[token] for token in tokens)
        return super().byte_count(tokens)

    def lost_characters(self, text: str) -> set[str]:
        if self._kept_characters.issuperset(text):
            return set()
        characters = set(text) - self._kept_characters
        for character in characters - self._lost_characters:
            typed = f"a{character}a"  # a decoder may strip the ends
            decoded = self.decode(self._encode_piece(typed)).strip(" ")
            if unicodedata.normalize("NFKC", decoded) == unicodedata.normalize("NFKC", typed):
                self._kept_characters.add(character)
            else:
                self._lost_characters.add(character)
        return self._lost_characters & characters

    def continuation(self, prompt: str, text: str) -> list[int]:
        return self._continuation("".join(self._pieces(prompt)[-1:]), text)

    def _continuation(self, last_piece: str, answer: str) -> list[int]:
        """Returns the answer's tokens, given that those of the context's last piece are fixed."""
        # It is encoded with the context, unless a token would straddle the boundary. The other two
        # anchors keep SentencePiece from adding a space.
        for anchor in (last_piece, "\n", "0"):
            anchor_tokens = self._encode_pieces([anchor])
            tokens = self.encode(anchor + answer)
            if starts_with(tokens, anchor_tokens):
                return tokens[len(anchor_tokens) :]
        return self.encode(answer)

    @cached_property
    def _exchange(self) -> str:
        return exchange_text(self._chat("default", "{}").template) if self.has_chat else ""

    @cached_property
    def _turn_end(self) -> int | None:
        """The special token, or else the added one, with which the template ends a turn."""
        if not self.has_chat:
            return None
        template = self._chat("default", "{}").template
        for markers in (self.special_ids, set(self.added.values())):
            token = find_turn_end(template, self.encode, markers, self.eos)
            if token is not None:
                return token
        return None

    @property
    def answer_header(self) -> str:  # type: ignore[override]
        if not self.has_chat:
            return ""
        layout = self._chat("default", "{}").finder.layout
        header = layout.header.partition(OPEN)[0]
        return header if header.strip() else layout.prompt.removesuffix(layout.prefill)

    def keeps_think_tags(self, conversation: Conversation) -> bool:
        return not (
            self.has_chat and self._chat_for(conversation).template.has_other_reasoning_tags
        )

    def mismatches(self) -> Iterator[str]:
        """Yields each way in which another model's template doesn't suit this tokenizer."""
        if self._exchange and not starts_with(self.encode(self._exchange), self.bos):
            yield (
                f"does not start with {self.decode(self.bos)}, as this model expects. "
                "Put {{ bos_token }} first"
            )
        foreign = sorted(set(_MARKER.findall(self._exchange)) - self.added.keys())
        if foreign:
            yield (
                f"writes {' '.join(foreign)}, which this model reads as ordinary text. "
                "Add them with finetune extend-model-vocab --add_tokens"
            )

    @property
    def stop_token(self) -> int:  # type: ignore[override]
        return self.eos if self._turn_end is None else self._turn_end

    def _answer(self, last_piece: str, text: str) -> list[int]:
        """Returns the answer's tokens, up to and including the one that ends the turn."""
        if self._turn_end is None:
            return [*self._continuation(last_piece, text.rstrip()), self.eos]
        tokens = self._continuation(last_piece, text)
        backwards = tokens[::-1]
        if self._turn_end in backwards:
            return tokens[: len(tokens) - backwards.index(self._turn_end)]
        # Some templates end a tool call with a token of its own.
        for from_end, token in enumerate(backwards):
            if token in self.special_ids:
                return tokens[: len(tokens) - from_end]
        raise RecordError(
            "the chat template writes no token that ends this turn. Set chat_template"
        )

    def _context(self, text: str, messages: list[Message]) -> tuple[list[int], str]:
        """Encodes these messages' rendering, with their images. Also returns its last piece."""
        images = _images_of(messages)
        if not images:
            pieces = self._pieces(text)
            return self._encode_pieces(pieces), "".join(pieces[-1:])
        processor = self.image_processor
        assert processor
        first, *after_marks = text.split(processor.mark)
        if len(after_marks) != len(images):
            raise SetupError(
                f"the chat template writes {processor.mark} {len(after_marks)} time(s) for "
                f"{len(images)} image(s). {REMEDY}"
            )
        beside = [each for message in messages if message.images for each in message.texts]
        if not all(each.strip() in text for each in beside):
            raise SetupError(f"the chat template would drop the text beside an image. {REMEDY}")
        written = [processor.text_for(image.size) for image in images]
        pieces = self._pieces(first + "".join(map(str.__add__, written, after_marks)))
        tokens = np.array(self._encode_pieces(pieces))
        counts = [self.encode(text).count(processor.placeholder) for text in written]
        is_image = tokens == processor.placeholder
        if not all(counts) or is_image.sum() != sum(counts):
            raise RecordError(
                "its text holds the model's image token, or an image gives no tokens. Reword the "
                "text, or check that the tokenizer and the processor are this model's"
            )
        tokens[is_image] = np.repeat([image.id for image in images], counts)
        return tokens.tolist(), pieces[-1]

    def _turn(self, answer: Answer, earlier: list[Message]) -> Turn:
        context, last_piece = self._context(answer.context, earlier)

        def encoded(text: str) -> list[int]:
            return self._continuation(last_piece, _CALL_ID.sub("", text))

        tokens = self._answer(last_piece, _CALL_ID.sub("", answer.text))
        untrained = []
        for start, stop in answer.unmarked:
            # A token that is partly marked is trained, and so is the one that ends the turn.
            first = len(encoded(answer.text[:start]))
            last = len(commonprefix([encoded(answer.text[:stop]), tokens[:-1]]))
            if first < last:
                untrained.append((first, last))
        return Turn(context, tokens, untrained)

    def without_end_token(self, answer: Message) -> Message:
        """Strips an end token that was typed for another trainer, and would be doubled here."""
        text = answer.content
        end = ""
        while found := [token for token in self.end_texts if text.rstrip().endswith(token)]:
            end = found[0]
            text = text.rstrip().removesuffix(end)
        if not end or self.special_text.search(text):  # as in HTML's <s>9</s>
            return answer
        if text.endswith(" ") or not text:
            raise RecordError(
                f"an answer ends with {end}, which may be its end token or a mention of that. "
                "Remove it, or put quotes around it"
            )
        return replace(answer, content=text)

    def _as_letters(self, conversation: Conversation) -> Conversation:
        if conversation.is_of_an_earlier_run or not self.special_text.search(text_of(conversation)):
            return conversation
        return self._letters.conversation(conversation)

    def chat_prompt(self, conversation: Conversation) -> list[int]:
        if not self.has_chat:
            return self.text("\n\n".join(message.content for message in conversation.messages))
        chat = self._chat_for(conversation)
        conversation = self._as_letters(chat.rewriter.rewritten(conversation))
        messages = chat.template.messages(conversation.messages)
        text = chat.template.render(messages, conversation.tools, prompt=True)
        return self._context(text, conversation.messages)[0]

    def _plain_turn(self, conversation: Conversation) -> Turn:
        """Encodes a prompt-completion record for a model without a chat template."""
        *asked, answer = conversation.messages
        has_history = any(message.role == "assistant" for message in asked)
        if not conversation.is_prompt_completion or conversation.tools or has_history:
            raise SetupError(
                "the model has no chat template. "
                "Set chat_template to a Jinja file or an instruct model"
            )
        if answer.reasoning.strip() and not conversation.is_of_an_earlier_run:
            raise no_place_for_reasoning(conversation)
        context = self.chat_prompt(Conversation(asked))
        written = self._as_letters(conversation).messages[-1].content
        completion = self.continuation(asked[-1].content, written)
        return Turn(context, [*completion, self.eos])

    def chat_turns(self, conversation: Conversation, notes: set[str]) -> TurnSource:
        if not self.has_chat:
            turn = self._plain_turn(conversation)
            notes.add("joined")
            return TurnSource(conversation.messages[-1:], lambda _: turn)
        chat = self._chat_for(conversation)
        rewritten = chat.rewriter.rewritten(conversation)
        written = self._as_letters(rewritten)
        messages = uncut_messages(chat.template, written.messages)
        shape = probes.shape_of(written)

        def turn_at(index: int) -> Turn:
            message = written.messages[index]
            keeps_field = chat.omissions.check_turn(shape[: index + 1], bool(written.tools))
            answer = chat.finder.find(messages, written.tools, index, message)
            reasoning = with_reasoning_apart(message).reasoning.strip()
            is_written = keeps_field if message.reasoning else reasoning in answer.text
            if not reasoning or is_written or conversation.is_of_an_earlier_run:
                return self._turn(answer, written.messages[:index])
            if restored := chat.finder.with_dropped_reasoning(answer, reasoning):
                return self._turn(restored, written.messages[:index])
            raise no_place_for_reasoning(conversation, chat.template.switch_that_is_off)

        return TurnSource(rewritten.messages, turn_at)
