"""Reads the tokens that a user lists, and names those that would not do what was meant."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief, log
from finetune.io.files import DamagedFile, read_text
from finetune.tokenizer.vocabulary import SPACE_MARK, bytes_of, is_byte_level, text_of

_NAMED = 8
_WORDPIECE_ENDING = re.compile(r"##[^\W\dA-Z_]+")


def read_tokens(path: Path) -> list[str]:
    """Reads a token from each line. Leading spaces are kept, and trailing ones are not."""
    try:
        text = read_text(path)
    except (UnicodeError, DamagedFile) as error:
        raise UserError(f"--add_tokens: {path} is not UTF-8. Save it as UTF-8.") from error
    lines = [line.rstrip().lstrip("\t") for line in text.splitlines()]
    tokens = list(dict.fromkeys(line for line in lines if line))
    if not tokens:
        raise UserError(f"--add_tokens: {path} is empty. Write one token a line.")
    return tokens


def _listed(entries: list[str]) -> str:
    more = f", and {len(entries) - _NAMED:,} more" if len(entries) > _NAMED else ""
    return ", ".join(entries[:_NAMED]) + more


def _quoted(token: str) -> str:
    return repr(token[:40])


def _decoded_entry(token: str) -> str | None:
    """Returns the text that the token stands for, if it was copied from a vocabulary file."""
    if token.startswith(SPACE_MARK) and token.strip(SPACE_MARK):
        return text_of(token, byte_level=False)
    if bytes_of(token) is None:
        return None
    text = text_of(token, byte_level=True)
    is_whole = "\ufffd" not in text and text.replace("\n", "").isprintable()
    return text if text != token and (is_whole or text.startswith(" ")) else None


def _refuse_vocabulary_entries(tokens: list[str]) -> None:
    meanings = {token: text for token in tokens if (text := _decoded_entry(token))}
    if meanings:
        listed = _listed([f"{_quoted(token)} for {_quoted(t)}" for token, t in meanings.items()])
        raise UserError(
            f"--add_tokens: text would never produce {len(meanings):,} token(s), since they are "
            f"written as in a tokenizer's vocabulary: {listed}. Write them as they stand in text, "
            "or learn a language's tokens with --from_data."
        )


def _refuse_known(tokens: list[str], tokenizer: Any) -> None:
    known = tokenizer.get_vocab()
    present = []
    for token in tokens:
        is_one = token.startswith(" ") and len(tokenizer.tokenize(token)) == 1
        if token in known or is_one:
            present.append(token)
    if present:
        raise UserError(
            f"--add_tokens: the model already has {brief(', '.join(present))}. "
            "Remove them from the file."
        )


def _is_unlike_text(token: str) -> bool:
    is_decomposed = not unicodedata.is_normalized("NFC", token)
    return is_decomposed or "\t" in token or _WORDPIECE_ENDING.fullmatch(token) is not None


def _word_cut_by(token: str, words: str) -> str | None:
    """Returns the first word that the token would split. `words` has one on each line."""
    start = words.find(token)
    while start >= 0:
        stop = start + len(token)
        cuts_before = token[0].isalpha() and words[start - 1].isalpha()
        if cuts_before or (token[-1].isalpha() and words[stop].isalpha()):
            return words[words.rfind("\n", 0, start) + 1 : words.find("\n", stop)]
        start = words.find(token, start + 1)
    return None


def _warn_of_cut_words(tokens: list[str], tokenizer: Any) -> None:
    """Warns of tokens that would split the vocabulary's words, naming the commonest of those."""
    backend = tokenizer.backend_tokenizer
    byte_level = is_byte_level(backend)
    vocabulary = backend.get_vocab(with_added_tokens=False)
    texts = (text_of(token, byte_level) for token in sorted(vocabulary, key=vocabulary.get))
    words = "\n".join(["", *(text for text in texts if text[:1] == " " and text[1:].isalpha()), ""])
    cuts = []
    for token in tokens:
        if word := _word_cut_by(token, words):
            cuts.append(f"{_quoted(token)} cuts {_quoted(word.strip())}")
    if cuts:
        log.warning(
            f"An added token is found inside words too: {_listed(cuts)}. The model would have to "
            "learn such words again. Leave those tokens out, or learn tokens with --from_data."
        )


def check_tokens(tokens: list[str], tokenizer: Any) -> None:
    _refuse_vocabulary_entries(tokens)
    _refuse_known(tokens, tokenizer)
    if odd := [_quoted(token) for token in tokens if _is_unlike_text(token)]:
        log.warning(
            f"Ordinary text may never produce {_listed(odd)}. A token matches only as it is "
            "written, with any tab, any ## and any accent that is apart from its letter."
        )
    _warn_of_cut_words(tokens, tokenizer)
