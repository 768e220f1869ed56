"""A model's tokenizer, as GGUF stores it."""

import json
import re
from typing import Any

from finetune.errors import UserError
from finetune.tokenizer.files import as_hf_tokenizer
from finetune.weights.merge import AdapterInfo
from finetune.weights.native import NativeModel

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# llama.cpp has the splitting rules built in, and takes only their name. A fragment of each one's pattern:
_SPLITTERS = (
    ("tekken", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|"),
    ("llama-bpe", r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"),
    ("qwen2", r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"),
)


def _splitter(pre_tokenizer: dict[str, Any]) -> str:
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    kinds = [step.get("type") for step in steps]
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    pattern = steps[0]["pattern"].get("Regex", "") if kinds == ["Split", "ByteLevel"] else ""
    for name, fragment in _SPLITTERS:
        if fragment in pattern:
            return name
    raise UserError(
        "GGUF export doesn't know how llama.cpp names this tokenizer's splitting rule. Use --format hf."
    )


def add_vocabulary(writer: Any, base: NativeModel, info: AdapterInfo) -> None:
    tokenizer = as_hf_tokenizer(base.files, info.chat_template)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    if spec["model"]["type"] != "BPE":
        raise UserError(
            f"GGUF export needs a BPE tokenizer, and this one is {spec['model']['type']}. Use --format hf."
        )
    pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
    added = {
        token["id"]: _CONTROL if token["special"] else _USER_DEFINED
        for token in spec["added_tokens"]
    }
    merges = [
        merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]
    ]
    sentencepiece = spec["model"].get("byte_fallback")
    tokens = [pieces.get(index, f"[PAD{index}]") for index in range(base.args.vocab_size)]
    kinds = [
        added.get(index, _NORMAL if index in pieces else _UNUSED) for index in range(len(tokens))
    ]
    if sentencepiece:
        # llama.cpp joins the pair with the highest score first, so an earlier merge scores higher.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        kinds = [
            _BYTE if re.fullmatch("<0x..>", token) else kind
            for token, kind in zip(tokens, kinds, strict=True)
        ]
        tokens = [
            t.replace("▁", " ") if k == _USER_DEFINED else t
            for t, k in zip(tokens, kinds, strict=True)
        ]
        if tokenizer.unk_token_id is not None:
            kinds[tokenizer.unk_token_id] = _UNKNOWN
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(spec["pre_tokenizer"] or {}))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    ids = {kind: getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "unk", "pad")}
    for kind, index in (ids | {"eot": info.stop_token}).items():
        if index is not None and index < len(tokens):
            getattr(writer, f"add_{kind}_token_id")(index)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
