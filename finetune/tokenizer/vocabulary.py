"""How a vocabulary writes text, and how a control token's text is tokenized as plain letters."""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from finetune.tokenizer.conversation import IMAGE_MARK, Call, Conversation

SPACE_MARK = "▁"  # SentencePiece's
# Inside a token's text, it hides the token from the template and the tokenizer. It is made of
# letters and digits, which no filter of a template escapes.
MARK = "q7zx0k4vj9w2hq5"
_FALLBACK = re.compile("<0x[0-9A-F]{2}>")


def _byte_alphabet() -> dict[str, int]:
    """Returns GPT-2's alphabet: a printable byte is itself, and the others follow from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(0x100 + number): byte for number, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}


def is_byte_level(backend: Any) -> bool:
    decoder = backend.decoder
    return decoder is not None and b"ByteLevel" in decoder.__getstate__()


def in_byte_alphabet(text: str) -> str:
    return "".join(_LETTER_OF[byte] for byte in text.encode())


def bytes_of(token: str) -> bytes | None:
    """Returns the token's bytes, or None if it is not written in the byte alphabet."""
    try:
        return bytes([_BYTE_OF[letter] for letter in token])
    except KeyError:
        return None


def fallback_byte(token: str) -> bytes | None:
    """Returns the byte of a token such as SentencePiece's <0xE3>, or None for any other."""
    return bytes.fromhex(token[3:5]) if _FALLBACK.fullmatch(token) else None


def text_of(token: str, byte_level: bool) -> str:
    """Returns the text that a token stands for. A part of a character becomes U+FFFD."""
    if not byte_level:
        return token.replace(SPACE_MARK, " ")
    return (bytes_of(token) or token.encode()).decode(errors="replace")


class Letters:
    """Marks control tokens' text in a record, so that it is encoded as ordinary text."""

    def __init__(self, backend: Any, controls: re.Pattern[str]) -> None:
        self._backend = backend
        self._controls = controls

    @cached_property
    def backend(self) -> Any:
        """Returns a copy of the tokenizer that removes the marks after it finds added tokens."""
        from tokenizers import Tokenizer

        spec = json.loads(self._backend.to_str())
        steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}]
        if spec["normalizer"]:
            steps.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return Tokenizer.from_str(json.dumps(spec))

    def marked(self, value: Any) -> Any:
        """Returns a text or a JSON value with a mark inside each control token's text."""
        if isinstance(value, str):
            return self._controls.sub(lambda found: found[0][0] + MARK + found[0][1:], value)
        if isinstance(value, list):
            return [self.marked(item) for item in value]
        if isinstance(value, dict):
            return {self.marked(name): self.marked(item) for name, item in value.items()}
        return value

    def conversation(self, conversation: Conversation) -> Conversation:
        marked = self.marked
        messages = [
            replace(
                message,
                content=IMAGE_MARK.join(marked(message.texts)),
                reasoning=marked(message.reasoning),
                name=marked(message.name),
                calls=[Call(marked(c.name), marked(c.arguments), c.id) for c in message.calls],
            )
            for message in conversation.messages
        ]
        return replace(conversation, messages=messages, tools=marked(conversation.tools))
