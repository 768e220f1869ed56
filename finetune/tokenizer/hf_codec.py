"""Tokens from a transformers tokenizer and its chat template."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from finetune.errors import UserError
from finetune.tokenizer.codec import Codec, Turn, any_of, require_encodable, starts_with
from finetune.tokenizer.conversation import Conversation, RecordError, SetupError
from finetune.tokenizer.template import Template

_REMEMBERED_CHARACTERS = 2**15
_MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")


class HfCodec(Codec):
    def __init__(self, tokenizer: Any, template: str | None, today: date, origin: str) -> None:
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
        self._remembered = lru_cache(512)(self._encode_piece)

        first_token = tokenizer.encode("a")[0]
        adds_bos = first_token != self._encode_piece("a")[0]
        self.bos = [first_token] if adds_bos else []

        sources = template or tokenizer.chat_template or {}
        if isinstance(sources, str):
            sources = {"default": sources}
        self.templates = {
            name: Template(source, tokenizer.special_tokens_map, today, origin)
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        self.has_chat = "default" in self.templates
        dated = today if "strftime_now" in str(sources) else None
        parts = (
            self.backend.to_str(),
            sorted(sources.items()),
            tokenizer.special_tokens_map,
            self.bos,
            dated,
        )
        self.identity = hashlib.sha256(repr(parts).encode()).hexdigest()

    def _encode_piece(self, text: str) -> list[int]:
        require_encodable(text)
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _pieces(self, text: str) -> list[str]:
        """Cuts where the tokenizer does, so that text which comes again needs no tokenizing."""
        cuts = [0]
        for match in self._added_text.finditer(text):
            if match[0] in self._cut_before:
                cuts.append(match.start())
        cuts.append(len(text))
        return [text[start:stop] for start, stop in itertools.pairwise(cuts) if start < stop]

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for piece in self._pieces(text):
            if len(piece) < _REMEMBERED_CHARACTERS:
                tokens += self._remembered(piece)
            else:
                tokens += self._encode_piece(piece)
        return tokens

    def text(self, text: str) -> list[int]:
        tokens = self._encode_piece(text)
        if starts_with(tokens, self.bos):
            return tokens
        return self.bos + tokens

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)

    def _continuation(self, context: str, answer: str) -> list[int]:
        """The answer's tokens, given that the context's are fixed already."""
        pieces = self._pieces(context)
        last_piece = pieces[-1] if pieces else ""
        # Joined to the context, unless a token would straddle the boundary. The other two anchors
        # keep SentencePiece from adding a space.
        for anchor in (last_piece, "\n", "0"):
            anchor_tokens = self.encode(anchor)
            joined = self.encode(anchor + answer)
            if starts_with(joined, anchor_tokens):
                return joined[len(anchor_tokens) :]
        return self.encode(answer)

    @cached_property
    def _exchange(self) -> str:
        """A question and an answer as the template writes them, or nothing if it can't."""
        if not self.has_chat:
            return ""
        exchange = [
            {"role": "user", "content": "probe_in"},
            {"role": "assistant", "content": "probe_out"},
        ]
        try:
            return self.templates["default"].render(exchange, tools=[], prompt=False)
        except RecordError:
            return ""

    @cached_property
    def _turn_end(self) -> int | None:
        """The first special token after an answer, or else the first added one."""
        _, _, after_answer = self._exchange.partition("probe_out")
        tokens = self.encode(after_answer)
        for candidates in (self.special_ids, self.added.values()):
            for token in tokens:
                if token in candidates:
                    return token
        return None

    def misfits(self) -> Iterator[str]:
        """Where a template that was written for another model doesn't suit this tokenizer."""
        if self._exchange and not starts_with(self.encode(self._exchange), self.bos):
            yield (
                f"does not start with {self.decode(self.bos)}, as this model expects. "
                "Put {{ bos_token }} first"
            )
        foreign = sorted(set(_MARKER.findall(self._exchange)) - self.added.keys())
        if foreign:
            yield (
                f"writes {' '.join(foreign)}, which this model reads as ordinary text. "
                "Add them with utils.extend_model_vocab --add_tokens"
            )

    @property
    def stop_token(self) -> int:  # type: ignore[override]
        return self.eos if self._turn_end is None else self._turn_end

    def _answer(self, context: str, text: str) -> list[int]:
        """Up to and including the one token that ends the turn."""
        if self._turn_end is None:
            return [*self._continuation(context, text.rstrip()), self.eos]
        tokens = self._continuation(context, text)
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

    def _template_for(self, conversation: Conversation) -> Template:
        if conversation.tools and "tool_use" in self.templates:
            return self.templates["tool_use"]
        return self.templates["default"]

    def prompt(self, conversation: Conversation) -> list[int]:
        if not self.has_chat:
            return self.text("\n\n".join(message.content for message in conversation.messages))
        template = self._template_for(conversation)
        messages = template.messages(conversation)
        return self.encode(template.render(messages, conversation.tools, prompt=True))

    def _joined_turn(self, conversation: Conversation, notes: Counter[str]) -> Turn:
        """A prompt and its completion, for a model without a chat template."""
        *asked, answer = conversation.messages
        has_history = any(message.role == "assistant" for message in asked)
        if not conversation.is_pair or conversation.tools or has_history:
            raise SetupError(
                "the model has no chat template. "
                "Set chat_template to a Jinja file or an instruct model"
            )
        notes["joined"] += 1
        context = self.prompt(Conversation(asked))
        completion = self._continuation(asked[-1].content, answer.content)
        return Turn(context, [*completion, self.eos])

    def turns(self, conversation: Conversation, notes: Counter[str]) -> Iterator[Turn]:
        if not self.has_chat:
            yield self._joined_turn(conversation, notes)
            return
        template = self._template_for(conversation)
        keeps_reasoning = template.check(conversation)
        messages = template.messages(conversation)
        for index, message in enumerate(conversation.messages):
            if not message.trained:
                continue
            context, answer = template.turn(messages, conversation.tools, index)
            if "</think>" in message.content and "</think>" not in answer:
                keeps_reasoning = False
            yield Turn(self.encode(context), self._answer(context, answer))
        if not keeps_reasoning:
            notes["reasoning_dropped"] += 1
