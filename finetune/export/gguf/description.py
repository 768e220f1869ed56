"""A model's architecture and tokenizer, as GGUF stores them."""

import re
from abc import ABC, abstractmethod
from typing import Any

from gguf import TokenType

from finetune.errors import UserError, log
from finetune.export.hf_tokenizer import adds_bos, spec_of
from finetune.tokenizer.template import exchange_text
from finetune.weights.served import ServingConfig, as_listed
from finetune.weights.tensors import Tensors

# llama.cpp has the splitting rules built in, and takes only their name. Each is known here by a
# fragment of its pattern.
_PRE_TOKENIZERS = {
    "tekken": r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|",
    "llama-bpe": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
    "qwen2": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|",
    "qwen35": r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|",
    "gpt-4o": r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|",
}
# Servers find Gemma 4's reasoning and calls by these, so they must show in what it generates.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')


class Architecture(ABC):
    """A model as llama.cpp sees it. Creating one refuses what llama.cpp would compute wrongly."""

    name: str  # llama.cpp's
    context_length: int

    @abstractmethod
    def add_settings(self, writer: Any) -> None:
        """Gives the model's sizes and constants to a `gguf.GGUFWriter`."""

    @abstractmethod
    def file_tensors(self, tensors: Tensors) -> Tensors:
        """Returns the backbone's tensors with the names and layouts that GGUF gives them."""


def cannot_express(family: str, feature: str) -> UserError:
    return UserError(f"GGUF export can't express this {family} model's {feature}. Use --format hf.")


def add_vocabulary(writer: Any, served: ServingConfig, rows: int, architecture: str) -> None:
    tokenizer = served.tokenizer
    templates = served.templates
    spec = spec_of(served)
    model = spec["model"]
    if model["type"] != "BPE":
        raise UserError(
            f"GGUF export needs a BPE tokenizer, and this one is {model['type']}. Use --format hf."
        )
    tokens, kinds = _tokens_and_kinds(tokenizer, spec["added_tokens"], rows)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    is_sentencepiece = model.get("byte_fallback")
    if is_sentencepiece and architecture == "gemma4":
        writer.add_tokenizer_model("gemma4")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_add_space_prefix(False)
        _mark_as_sentencepiece(tokens, kinds, tokenizer.unk_token_id)
    elif is_sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(_runtime_adds_spaces(served))
        if template_needs_space(served):
            templates = {name: "{{ ' ' }}" + source for name, source in templates.items()}
        _mark_as_sentencepiece(tokens, kinds, tokenizer.unk_token_id)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(spec["pre_tokenizer"] or {}))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    stop_setters = (writer.add_eot_token_id, writer.add_eom_token_id)
    special_ids = [
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_eos_token_id, tokenizer.eos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        *zip(stop_setters, _other_stops(served), strict=False),
    ]
    for add, index in special_ids:
        if index is not None and index < len(tokens):
            add(index)
    writer.add_add_bos_token(runtime_adds_bos(served))
    if templates:
        writer.add_chat_template(as_listed(templates))


def runtime_adds_bos(served: ServingConfig) -> bool:
    """Says whether servers should add BOS, which they then do for every chat as well."""
    chat = _sample_chat(served)
    chat_has_bos = not chat or chat.startswith(served.tokenizer.bos_token or "")
    return adds_bos(served.tokenizer) and chat_has_bos


def _runtime_adds_spaces(served: ServingConfig) -> bool:
    """Says whether llama.cpp should add a space at the start and after every control token."""
    tokenizer = served.tokenizer
    if _sample_chat(served):
        return _adds_space(tokenizer, tokenizer.eos_token or "")
    return _adds_space(tokenizer, "")


def template_needs_space(served: ServingConfig) -> bool:
    """Says whether the trained text began with a space that the runtime will not add."""
    tokenizer = served.tokenizer
    starts_with_text = not _sample_chat(served).startswith((" ", *tokenizer.get_added_vocab()))
    return _adds_space(tokenizer, "") and not _runtime_adds_spaces(served) and starts_with_text


def _sample_chat(served: ServingConfig) -> str:
    """Returns a short rendered chat, which is empty for a model without a template."""
    template = served.default_template()
    return exchange_text(template) if template else ""


def _adds_space(tokenizer: Any, opening: str) -> bool:
    return "".join(tokenizer.tokenize(f"{opening}a")).endswith("▁a")


def _other_stops(served: ServingConfig) -> list[int]:
    """Returns the two stop tokens that GGUF can hold beside EOS, the turn's end first."""
    eos = served.tokenizer.eos_token_id
    stops = dict.fromkeys([served.turn_end, *served.stop_tokens])
    others = [token for token in stops if token is not None and token != eos]
    if left_out := served.tokenizer.convert_ids_to_tokens(others[2:]):
        log.warning(
            f"GGUF has no place for more stop tokens: {' '.join(map(str, left_out))}. "
            "llama.cpp stops at them only if it knows their names."
        )
    return others[:2]


def _tokens_and_kinds(
    tokenizer: Any, added_tokens: list[dict[str, Any]], rows: int
) -> tuple[list[str], list[TokenType]]:
    """Returns a token and its type for each embedding row. The rows may outnumber the tokens."""
    pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
    kind_of = dict.fromkeys(pieces, TokenType.NORMAL)
    for token in added_tokens:
        is_hidden = token["special"] and token["content"] not in _SHOWN
        kind_of[token["id"]] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    tokens = [pieces.get(index, f"[PAD{index}]") for index in range(rows)]
    kinds = [kind_of.get(index, TokenType.UNUSED) for index in range(rows)]
    return tokens, kinds


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Scores the tokens so that an earlier merge is higher, which llama.cpp applies first."""
    first_merge: dict[str, int] = {}
    for number, (left, right) in enumerate(merges):
        first_merge.setdefault(left + right, number)
    return [-float(first_merge.get(token, len(merges))) for token in tokens]


def _mark_as_sentencepiece(tokens: list[str], kinds: list[TokenType], unknown: int | None) -> None:
    """Marks the byte and unknown tokens, and restores added tokens' spaces, in place."""
    for index, token in enumerate(tokens):
        if re.fullmatch("<0x..>", token):
            kinds[index] = TokenType.BYTE
        elif kinds[index] == TokenType.USER_DEFINED:
            tokens[index] = token.replace("▁", " ")
    if unknown is not None:
        kinds[unknown] = TokenType.UNKNOWN


def _pre_tokenizer_name(pre_tokenizer: dict[str, Any]) -> str:
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    kinds = [step.get("type") for step in steps]
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Split", "ByteLevel"]:
        pattern = steps[0]["pattern"].get("Regex", "")
        for name, fragment in _PRE_TOKENIZERS.items():
            if fragment in pattern:
                return name
    raise UserError(
        "GGUF export doesn't know how llama.cpp names this tokenizer's splitting rule. "
        "Use --format hf."
    )
