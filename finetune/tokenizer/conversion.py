"""Makes transformers tokenizers of Meta's and Mistral's own files."""

import base64
import re
from pathlib import Path
from typing import Any

_LLAMA3_SPECIAL_COUNT = 256
_LLAMA3_SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}


def from_meta_file(path: Path) -> Any:
    """Meta ships a bare file: tiktoken ranks for Llama 3, SentencePiece for Llama 2."""
    if re.match(rb"\S+ 0\r?\n", path.read_bytes()):
        return _from_tiktoken(path)
    return from_sentencepiece(path)


def from_mistral_file(path: Path) -> Any:
    """With the chat template of its version."""
    from mistral_common.integrations.chat_templates.chat_templates import (
        convert_tokenizer_to_chat_template,
    )

    template = convert_tokenizer_to_chat_template(path)
    if path.suffix == ".json":
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        # Given no template, it would take one that lies beside the file.
        tokenizer = convert_tekken_tokenizer(str(path), chat_template=template)
        tokenizer.add_bos_token = True  # the converter leaves it to the chat template
        return tokenizer
    tokenizer = from_sentencepiece(path)
    tokenizer.chat_template = template
    return tokenizer


def _from_tiktoken(path: Path) -> Any:
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = {}
    for line in path.read_bytes().splitlines():
        token, rank = line.split()
        ranks[base64.b64decode(token)] = int(rank)

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks  # tiktoken's own loader caches by path, and would serve a stale file

    special = []
    for number in range(_LLAMA3_SPECIAL_COUNT):
        name = _LLAMA3_SPECIAL.get(number, f"reserved_special_token_{number}")
        special.append(f"<|{name}|>")
    bos, eos = special[:2]
    backend = Converter(str(path), extra_special_tokens=special).converted()
    backend.post_processor = TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, len(ranks))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)


def _merges(model: Any, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to make a piece of two others, in SentencePiece's order of preference."""

    def priority(merge: tuple[str, str]) -> tuple[float, int]:
        left, right = merge
        return -model.get_score(vocab[left + right]), -len(left)

    merges = []
    for piece in vocab:
        for cut in range(1, len(piece)):
            left = piece[:cut]
            right = piece[cut:]
            if left in vocab and right in vocab:
                merges.append((left, right))
    return sorted(merges, key=priority)


def from_sentencepiece(path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    model = SentencePieceProcessor(model_file=str(path))
    vocab = {model.id_to_piece(index): index for index in range(model.vocab_size())}
    merges = _merges(model, vocab)
    backend = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    # Only at the start: Mistral's templates write the space that follows a control token.
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", model.bos_id())]
    )
    control_pieces = [piece for piece, index in vocab.items() if model.is_control(index)]
    backend.add_special_tokens([AddedToken(piece, normalized=False) for piece in control_pieces])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
