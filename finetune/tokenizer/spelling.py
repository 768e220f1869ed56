"""How a tokenizer's vocabulary writes text: as bytes in an alphabet of its own, or as it is."""

from typing import Any

SPACE_MARK = "▁"  # SentencePiece's


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's: a byte that prints stands for itself, and the others follow from U+0100."""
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
    """None if it is not written in the byte alphabet."""
    if not all(letter in _BYTE_OF for letter in token):
        return None
    return bytes(_BYTE_OF[letter] for letter in token)


def text_of(token: str, byte_level: bool) -> str:
    """A part of a character becomes U+FFFD."""
    if not byte_level:
        return token.replace(SPACE_MARK, " ")
    return (bytes_of(token) or token.encode()).decode(errors="replace")
