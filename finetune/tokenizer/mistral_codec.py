"""Tokens from mistral-common, for SentencePiece and Tekken."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import mistral_common
from mistral_common.protocol.instruct import chunk, messages, tool_calls
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from finetune.errors import UserError, brief
from finetune.files import file_digest
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError, SetupError


class MistralCodec(Codec):
    def __init__(self, path: Path, extension_advice: str) -> None:
        try:
            instruct: Any = MistralTokenizer.from_file(path).instruct_tokenizer
        except Exception as error:
            raise UserError(
                f"{path} is not a Mistral tokenizer ({brief(error)}). Get the file again."
            ) from error
        self.instruct, self.raw, self.advice = instruct, instruct.tokenizer, extension_advice
        self.version = int(self.raw.version.value[1:])
        self.validator = get_validator(self.raw.version, ValidationMode.finetuning)
        self.normalizer = get_normalizer(self.raw.version, self.raw.model_settings_builder)
        self.eos = self.stop_token = self.raw.eos_id
        self.size = self.raw.n_words
        self.special_ids = set(self.raw.special_ids)
        self.special = self.added = {
            self.raw.id_to_piece(index): index for index in self.special_ids
        }
        self.identity = f"{file_digest(path)} v{self.version} {mistral_common.__version__}"
        # Each turn's context repeats the earlier turns, and the library decodes every result only to show it.
        self._encode = self.raw.encode
        remembered = lru_cache(256)(self._encode)
        self.raw.encode = lambda text, bos, eos: list(remembered(text, bos, eos))
        self.instruct.decode = lambda *_, **__: ""
        if self.version < 7:
            self._allow_text_before_calls()
        self._tools = lru_cache(64)(self._checked_tools)

    def _allow_text_before_calls(self) -> None:
        """Ordinary tool data has such turns, and the library refuses them before v7. Write them as v7 does."""
        self.validator._allow_tool_call_and_content = (
            self.normalizer._allow_tool_call_and_content
        ) = True
        encode = self.instruct.encode_assistant_message

        def encode_both(message: Any, is_before_last_user_message: bool) -> list[int]:
            if not (message.content and message.tool_calls):
                return encode(message, is_before_last_user_message)
            text = encode(
                messages.AssistantMessage(content=message.content), is_before_last_user_message
            )
            calls = encode(
                messages.AssistantMessage(tool_calls=message.tool_calls),
                is_before_last_user_message,
            )
            return text[:-1] + calls if calls else text  # v2 leaves old calls out

        self.instruct.encode_assistant_message = encode_both

    def text(self, text: str) -> list[int]:
        return self._encode(text, True, False)

    def decode(self, tokens: list[int]) -> str:
        """Run by run: the library decodes SentencePiece either without control tokens or as raw pieces."""
        parts, run = list[str](), list[int]()
        for token in tokens:
            if token in self.special_ids:
                parts, run = [*parts, self.raw.decode(run), self.raw.id_to_piece(token)], []
            else:
                run.append(token)
        return "".join([*parts, self.raw.decode(run)])

    def _checked_tools(self, serialised: str) -> list[Any]:
        functions = [
            {"description": "", "parameters": {}} | tool["function"]
            for tool in json.loads(serialised)
        ]
        known = tool_calls.Function.model_fields
        tools = [
            tool_calls.Tool(function={k: v for k, v in f.items() if k in known})
            for f in functions  # type: ignore[arg-type]
        ]
        self.validator._validate_tools(tools)
        return tools

    def _message(self, message: Message, as_target: bool = False) -> Any:
        if message.role == "tool":
            return messages.ToolMessage(
                content=message.content, tool_call_id=message.call_id, name=message.name
            )
        if message.role != "assistant":
            return (messages.UserMessage if message.role == "user" else messages.SystemMessage)(
                content=message.content
            )
        # Before v11 the server adds a call's id after the model has written the call.
        without_id: dict[str, Any] = {"id": "null"} if as_target and self.version < 11 else {}
        calls = [
            tool_calls.ToolCall(**call.as_openai(text_arguments=True) | without_id)
            for call in message.calls
        ]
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
        return self.instruct.encode_instruct(
            self.normalizer.from_chat_completion_request(request)
        ).tokens

    def prompt(self, conversation: Conversation) -> list[int]:
        return self._context([self._message(message) for message in conversation.messages], [])

    def turns(
        self, conversation: Conversation, notes: Counter[str]
    ) -> Iterator[tuple[list[int], list[int]]]:
        turns = _joined_answers(conversation.with_nine_character_ids().messages)
        if self.version == 1 and (conversation.tools or any(message.calls for message in turns)):
            raise SetupError(f"Mistral's v1 tokenizer has no tokens for tools. {self.advice}")
        if "[THINK]" not in self.special and any(
            message.reasoning and message.trained for message in turns
        ):
            notes["reasoning_dropped"] += 1
        notes["text_before_call"] += self.version < 7 and any(
            message.content and message.calls for message in turns
        )
        try:
            tools = self._tools(json.dumps(conversation.tools)) if conversation.tools else []
            converted = [self._message(message) for message in turns]
            self.validator.validate_messages(converted)
            for index, message in enumerate(turns):
                if message.trained:
                    answer = (
                        self._message(message, as_target=True)
                        if message.calls
                        else converted[index]
                    )
                    yield (
                        self._context(converted[:index], tools),
                        self.instruct.encode_assistant_message(answer, False),
                    )
        except Exception as error:
            raise RecordError(
                f"Mistral's v{self.version} format can't express it: {brief(error).rstrip('.')}"
            ) from error


def _joined_answers(turns: list[Message]) -> list[Message]:
    """mistral-common makes one turn of assistant messages that follow each other."""
    joined: list[Message] = []
    for message in turns:
        if message.role != "assistant" or not joined or joined[-1].role != "assistant":
            joined.append(message)
        elif message.trained != joined[-1].trained:
            raise RecordError(
                "two assistant messages in a row are one turn to Mistral, so give them one weight"
            )
        else:
            content = "\n\n".join(filter(None, (joined[-1].content, message.content)))
            joined[-1] = replace(
                message, content=content, reasoning=joined[-1].reasoning + message.reasoning
            )
    return joined
