"""Tokens from a transformers tokenizer and its chat template."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from finetune.errors import UserError
from finetune.tokenizer.codec import Codec, any_of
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
        self.backend, self.template = tokenizer.backend_tokenizer, template
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos, self.size = tokenizer.eos_token_id, len(tokenizer)
        added = self.backend.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self.special_ids = set(self.special.values())
        self.added = {
            token.content: index for index, token in added.items() if token.content.strip()
        }
        self._added_text = any_of(token.content for token in added.values())
        self._cut_before = {
            t.content for t in added.values() if not (t.lstrip or t.normalized or t.single_word)
        }
        self._remembered = lru_cache(512)(self._encode_piece)
        marked = tokenizer.encode("a")
        self.bos = marked[:1] if marked[0] != self._encode_piece("a")[0] else []

        sources = template or tokenizer.chat_template or {}
        sources = {"default": sources} if isinstance(sources, str) else sources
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
        text.isascii() or text.encode()  # a lone surrogate gets its own message
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _pieces(self, text: str) -> list[str]:
        """Cuts where the tokenizer itself does, so that text which comes again needs no tokenizing."""
        cuts = [
            match.start()
            for match in self._added_text.finditer(text)
            if match[0] in self._cut_before
        ]
        return [
            text[start:stop]
            for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)
            if start < stop
        ]

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for piece in self._pieces(text):
            tokens += (
                self._remembered if len(piece) < _REMEMBERED_CHARACTERS else self._encode_piece
            )(piece)
        return tokens

    def text(self, text: str) -> list[int]:
        tokens = self._encode_piece(text)
        return tokens if tokens[: len(self.bos)] == self.bos else self.bos + tokens

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)

    def _continuation(self, context: str, answer: str) -> list[int]:
        """The answer's tokens, given that the context's are fixed already."""
        tail = "".join(self._pieces(context)[-1:])
        # Joined, unless a token would straddle the boundary. The anchors keep SentencePiece from adding a space.
        for before in (tail, "\n", "0"):
            start, whole = self.encode(before), self.encode(before + answer)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self.encode(answer)

    @cached_property
    def _exchange(self) -> str:
        exchange = [
            {"role": "user", "content": "probe_in"},
            {"role": "assistant", "content": "probe_out"},
        ]
        try:
            return self.templates["default"].render(exchange, [], False) if self.has_chat else ""
        except RecordError:
            return ""

    @cached_property
    def _turn_end(self) -> int | None:
        after = self.encode(self._exchange.partition("probe_out")[2])
        return next(
            (
                token
                for ids in (self.special_ids, self.added.values())
                for token in after
                if token in ids
            ),
            None,
        )

    def misfits(self) -> Iterator[str]:
        """Where a template that was written for another model doesn't suit this tokenizer."""
        if self._exchange and self.encode(self._exchange)[: len(self.bos)] != self.bos:
            yield f"does not start with {self.decode(self.bos)}, as this model expects. Put {{{{ bos_token }}}} first"
        if foreign := sorted(
            {marker for marker in _MARKER.findall(self._exchange) if marker not in self.added}
        ):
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
        # Some templates end a tool call with a token of its own.
        ends = (token for token in backwards if token in self.special_ids)
        end = self._turn_end if self._turn_end in backwards else next(ends, None)
        if end is None:
            raise RecordError(
                "the chat template writes no token that ends this turn. Set chat_template"
            )
        return tokens[: len(tokens) - backwards.index(end)]

    def _template_for(self, conversation: Conversation) -> Template:
        return self.templates[
            "tool_use" if conversation.tools and "tool_use" in self.templates else "default"
        ]

    def prompt(self, conversation: Conversation) -> list[int]:
        if not self.has_chat:
            return self.text("\n\n".join(message.content for message in conversation.messages))
        template = self._template_for(conversation)
        return self.encode(
            template.render(template.messages(conversation), conversation.tools, True)
        )

    def turns(
        self, conversation: Conversation, notes: Counter[str]
    ) -> Iterator[tuple[list[int], list[int]]]:
        if not self.has_chat:
            *asked, answer = conversation.messages
            if (
                not conversation.is_pair
                or conversation.tools
                or any(m.role == "assistant" for m in asked)
            ):
                raise SetupError(
                    "the model has no chat template. Set chat_template to a Jinja file or an instruct model"
                )
            notes["joined"] += 1
            yield (
                self.prompt(Conversation(asked)),
                [*self._continuation(asked[-1].content, answer.content), self.eos],
            )
            return
        template = self._template_for(conversation)
        keeps_reasoning, messages = template.check(conversation), template.messages(conversation)
        for index, message in enumerate(conversation.messages):
            if message.trained:
                context, answer_text = template.turn(messages, conversation.tools, index)
                keeps_reasoning &= "</think>" in answer_text or "</think>" not in message.content
                yield self.encode(context), self._answer(context, answer_text)
        notes["reasoning_dropped"] += not keeps_reasoning
