"""Tokens from mistral-common, for SentencePiece and Tekken."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import mistral_common
from mistral_common.protocol.instruct import chunk, messages, tool_calls
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer

from finetune.errors import UserError, brief
from finetune.io.files import file_digest
from finetune.tokenizer.codec import Codec, Turn, TurnSource
from finetune.tokenizer.conversation import (
    Conversation,
    Message,
    RecordError,
    SetupError,
    no_place_for_reasoning,
)
from finetune.tokenizer.vocabulary import SPACE_MARK, fallback_byte


class MistralCodec(Codec):
    answer_header = "[/INST]"

    def __init__(self, path: Path, extension_advice: str) -> None:
        try:
            instruct: Any = MistralTokenizer.from_file(path).instruct_tokenizer
        except Exception as error:
            raise UserError(
                f"{path} is not a Mistral tokenizer ({brief(error)}). Get the file again."
            ) from error
        self.instruct = instruct
        self.raw = instruct.tokenizer
        self.advice = extension_advice
        self.version = int(self.raw.version.value[1:])
        self.validator = get_validator(self.raw.version, ValidationMode.finetuning)
        self.normalizer = get_normalizer(self.raw.version, self.raw.model_settings_builder)
        self.eos = self.raw.eos_id
        self.stop_token = self.eos
        self.size = self.raw.n_words
        self.special_ids = set(self.raw.special_ids)
        self.special = {self.raw.id_to_piece(index): index for index in self.special_ids}
        self.added = self.special
        self.template_names = set()
        self.identity = f"{file_digest(path)} v{self.version} {mistral_common.__version__}"

        # Each turn's context repeats the earlier turns.
        self._encode = self.raw.encode
        cached = lru_cache(256)(self._encode)
        self.raw.encode = lambda text, bos, eos: list(cached(text, bos, eos))
        # The library decodes every result, only to show it.
        self.instruct.decode = lambda *_, **__: ""
        if self.version < 7:
            self._allow_text_before_calls()
        self._tools = lru_cache(64)(self._checked_tools)

    def _allow_text_before_calls(self) -> None:
        """Writes such turns as v7 does. The library refuses them before v7, but data has them."""
        self.validator._allow_tool_call_and_content = True
        self.normalizer._allow_tool_call_and_content = True
        encode = self.instruct.encode_assistant_message

        def encode_both(message: Any, is_before_last_user_message: bool) -> list[int]:
            if not (message.content and message.tool_calls):
                return encode(message, is_before_last_user_message)
            only_text = messages.AssistantMessage(content=message.content)
            only_calls = messages.AssistantMessage(tool_calls=message.tool_calls)
            text = encode(only_text, is_before_last_user_message)
            calls = encode(only_calls, is_before_last_user_message)
            if not calls:  # v2 leaves old calls out
                return text
            return text[:-1] + calls  # without the EOS between them

        self.instruct.encode_assistant_message = encode_both

    def is_formatted(self, text: str) -> bool:
        """Returns whether it starts with a control token. In other text, <s> is HTML."""
        return self.special_text.match(text.lstrip()) is not None

    def text(self, text: str) -> list[int]:
        if not self.is_formatted(text):
            return self._encode(text, bos=True, eos=False)
        tokens = self.continuation("", text.lstrip())
        return tokens if tokens[0] == self.raw.bos_id else [self.raw.bos_id, *tokens]

    def continuation(self, prompt: str, text: str) -> list[int]:
        tokens = []
        position = 0
        for match in self.special_text.finditer(text):
            tokens += self._between_controls(text[position : match.start()])
            tokens.append(self.special[match[0]])
            position = match.end()
        return tokens + self._between_controls(text[position:])

    def _between_controls(self, text: str) -> list[int]:
        if isinstance(self.raw, SentencePieceTokenizer):
            text = text.removeprefix(" ")  # it writes one of its own
        return self._encode(text, bos=False, eos=False)

    def decode(self, tokens: list[int]) -> str:
        """Decodes between special tokens, since the library drops them or gives raw pieces."""
        parts = []
        for is_special, run in groupby(tokens, self.special_ids.__contains__):
            if is_special:
                parts += [self.raw.id_to_piece(token) for token in run]
            else:
                parts.append(self.raw.decode(list(run)))
        return "".join(parts)

    def token_bytes(self) -> list[bytes]:
        return list(map(self._bytes_of, range(self.size)))

    def _bytes_of(self, token: int) -> bytes:
        if token in self.special_ids:
            return self.raw.id_to_piece(token).encode()
        if not isinstance(self.raw, SentencePieceTokenizer):
            return self.raw.id_to_byte_piece(token)
        piece = self.raw.id_to_piece(token)
        text = self.decode([token]) if token == self.raw.unk_id else piece.replace(SPACE_MARK, " ")
        return fallback_byte(piece) or text.encode()

    def _checked_tools(self, serialised: str) -> list[Any]:
        tools = []
        for tool in json.loads(serialised):
            function: Any = {"description": "", "parameters": {}}
            for key, value in tool["function"].items():
                if key in tool_calls.Function.model_fields:
                    function[key] = value
            tools.append(tool_calls.Tool(function=function))
        self.validator._validate_tools(tools)
        return tools

    def _message(self, message: Message, as_target: bool = False) -> Any:
        if message.role == "tool":
            return messages.ToolMessage(
                content=message.content, tool_call_id=message.call_id, name=message.name
            )
        if message.role == "user":
            return messages.UserMessage(content=message.content)
        if message.role != "assistant":
            return messages.SystemMessage(content=message.content)
        calls = []
        for call in message.calls:
            fields = call.as_openai(text_arguments=True)
            # Before v13 the server adds a call's id after the model has written the call.
            if as_target and self.version < 13:
                fields["id"] = "null"
            calls.append(tool_calls.ToolCall(**fields))
        content: Any = message.content or None
        if message.reasoning and "[THINK]" in self.special:
            content = [
                chunk.ThinkChunk(thinking=message.reasoning),
                chunk.TextChunk(text=message.content),
            ]
        return messages.AssistantMessage(content=content, tool_calls=calls or None)

    def _context(self, converted: list[Any], tools: list[Any]) -> list[int]:
        request: Any = ChatCompletionRequest.model_construct(
            messages=converted, tools=tools or None
        )
        normalized = self.normalizer.from_chat_completion_request(request)
        return self.instruct.encode_instruct(normalized).tokens

    def keeps_think_tags(self, conversation: Conversation) -> bool:
        return "[THINK]" not in self.special

    def chat_prompt(self, conversation: Conversation) -> list[int]:
        turns = conversation.with_nine_character_ids().messages
        self._require_tokens_for_tools(conversation)
        with self._as_record_error():
            tools = self._tools(json.dumps(conversation.tools)) if conversation.tools else []
            return self._context([self._message(message) for message in turns], tools)

    def _require_tokens_for_tools(self, conversation: Conversation) -> None:
        has_calls = any(message.calls for message in conversation.messages)
        if self.version == 1 and (conversation.tools or has_calls):
            raise SetupError(f"Mistral's v1 tokenizer has no tokens for tools. {self.advice}")

    def chat_turns(self, conversation: Conversation, notes: set[str]) -> TurnSource:
        turns = _merged_answers(conversation.with_nine_character_ids().messages)
        self._require_tokens_for_tools(conversation)
        trains_reasoning = any(message.reasoning.strip() and message.trained for message in turns)
        has_no_place = trains_reasoning and "[THINK]" not in self.special
        if has_no_place and not conversation.is_of_an_earlier_run:
            raise no_place_for_reasoning(conversation)
        if self.version < 7 and any(message.content and message.calls for message in turns):
            notes.add("text_before_call")
        with self._as_record_error():
            tools = self._tools(json.dumps(conversation.tools)) if conversation.tools else []
            converted = [self._message(message) for message in turns]
            self.validator.validate_messages(converted)

        def turn_at(index: int) -> Turn:
            with self._as_record_error():
                target = converted[index]
                if turns[index].calls:
                    target = self._message(turns[index], as_target=True)
                context = self._context(converted[:index], tools)
                return Turn(context, self.instruct.encode_assistant_message(target, False))

        return TurnSource(turns, turn_at)

    @contextmanager
    def _as_record_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RecordError(
                f"Mistral's v{self.version} format can't express it: {brief(error).rstrip('.')}"
            ) from error


def _merged_answers(turns: list[Message]) -> list[Message]:
    """Merges consecutive assistant messages into one turn, as mistral-common does."""
    merged: list[Message] = []
    for message in turns:
        follows_answer = bool(merged) and merged[-1].role == "assistant"
        if message.role != "assistant" or not follows_answer:
            merged.append(message)
            continue
        previous = merged[-1]
        if message.trained != previous.trained:
            raise RecordError(
                "two assistant messages in a row are one turn to Mistral, so give them one weight"
            )
        content = "\n\n".join(text for text in (previous.content, message.content) if text)
        reasoning = previous.reasoning + message.reasoning
        merged[-1] = replace(message, content=content, reasoning=reasoning)
    return merged
