"""The native backbone's families, and their tensors' names and row orders in each file format."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.weights.tensors import Lazy, Tensors, concatenated
from model.native.args import ExpertArgs, ModelArgs

Flags = dict[str, Any]  # fields of ModelArgs

_LLAMA_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention": "self_attn",
    "feed_forward": "mlp",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_MIXTRAL_NAMES = {"feed_forward": "block_sparse_moe", "w1": "w1", "w2": "w2", "w3": "w3"}
_SANDWICH_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffn_norm": "post_feedforward_layernorm",
}
_FALCON_NAMES = {
    "tok_embeddings": "word_embeddings",
    "layers": "h",
    "norm": "ln_f",
    "attention": "self_attention",
    "wq": "query_key_value",
    "wk": "query_key_value",
    "wv": "query_key_value",
    "wo": "dense",
    "w1": "dense_h_to_4h",
    "w2": "dense_4h_to_h",
}
# Image-and-text models, whose language model we train.
WRAPPERS = ("gemma3", "mistral3")
_ROTATED_ROWS = re.compile(r"\.w[qk]\.(weight|bias|lora\.B|lora\.magnitude)$")
_HEADS_IN_FUSED = {"wq": slice(None, -2), "wk": slice(-2, -1), "wv": slice(-1, None)}


def _attention_biases(config: Any) -> Flags:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _llama(config: Any) -> Flags:
    return _attention_biases(config) | {"ffn_bias": config.mlp_bias}


def _mixtral(config: Any) -> Flags:
    experts = ExpertArgs(
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        hidden_dim=config.intermediate_size,
    )
    return {"experts": experts}


def _qwen2(config: Any) -> Flags:
    return {"qkv_bias": True}


def _qwen3(config: Any) -> Flags:
    return _attention_biases(config) | {"qk_norm": True}


def _qwen3_moe(config: Any) -> Flags:
    dense_layers = []
    for layer in range(config.num_hidden_layers):
        if layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step != 0:
            dense_layers.append(layer)
    experts = ExpertArgs(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        hidden_dim=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        dense_layers=tuple(dense_layers),
    )
    return _qwen3(config) | {"experts": experts}


def _gemma(config: Any) -> Flags:
    return {
        **_attention_biases(config),
        "norm": "rms_plus_one",
        "embedding_scale": config.hidden_size**0.5,
    }


def _gemma2(config: Any) -> Flags:
    return {
        **_gemma(config),
        "attention_softcap": config.attn_logit_softcapping,
        "logit_softcap": config.final_logit_softcapping,
        "block": "sandwich",
        "query_scale": config.query_pre_attn_scalar**-0.5,
    }


def _gemma3(config: Any) -> Flags:
    return _gemma2(config) | {"qk_norm": True, "attention_softcap": None}


def _falcon(config: Any) -> Flags:
    if config.new_decoder_architecture and not config.parallel_attn:
        raise UserError("new_decoder_architecture without parallel_attn is not supported.")
    if config.new_decoder_architecture:
        n_kv_heads = config.num_kv_heads
    elif config.multi_query:
        n_kv_heads = 1
    else:
        n_kv_heads = config.num_attention_heads

    has_two_norms = config.new_decoder_architecture and config.num_ln_in_parallel_attn != 1
    if has_two_norms:
        block = "parallel"
    elif config.parallel_attn:
        block = "parallel_one_norm"
    else:
        block = "serial"
    return {
        "n_kv_heads": n_kv_heads,
        "block": block,
        "norm": "layer",
        "gated": False,
        "qkv_bias": config.bias,
        "out_bias": config.bias,
        "ffn_bias": config.bias,
    }


@dataclass(frozen=True)
class Family:
    flags: Callable[[Any], Flags] = lambda config: {}  # reads them from transformers' config
    names: dict[str, str] = field(default_factory=dict)  # where they differ from Llama's
    prefix: str = "model."
    windowed: bool = True
    gguf: str | None = None  # llama.cpp's name for the architecture


FAMILIES = {
    "llama": Family(_llama, windowed=False, gguf="llama"),
    "mistral": Family(gguf="llama"),
    "ministral": Family(gguf="llama"),
    "mixtral": Family(_mixtral, names=_MIXTRAL_NAMES, gguf="llama"),
    "qwen2": Family(_qwen2, gguf="qwen2"),
    "qwen3": Family(_qwen3, gguf="qwen3"),
    "qwen3_moe": Family(_qwen3_moe, gguf="qwen3moe"),
    "gemma": Family(_gemma, windowed=False, gguf="gemma"),
    "gemma2": Family(_gemma2, names=_SANDWICH_NAMES, gguf="gemma2"),
    "gemma3_text": Family(_gemma3, names=_SANDWICH_NAMES, gguf="gemma3"),
    "falcon": Family(_falcon, names=_FALCON_NAMES, prefix="transformer.", windowed=False),
}


def has_rotated_rows(name: str) -> bool:
    return _ROTATED_ROWS.search(name) is not None


def reorder_rope(tensors: Tensors, head_dim: int, interleave: bool) -> Tensors:
    """Reorders the rows of q and k to the interleaved RoPE layout, or back from it.

    Mistral, Meta and GGUF rotate adjacent rows. Hugging Face pairs rows half a head apart.
    """
    halves = (2, head_dim // 2) if interleave else (head_dim // 2, 2)

    def reorder(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)

    reordered = dict(tensors)
    for name in filter(has_rotated_rows, tensors):
        reordered[name] = tensors[name].map(reorder)
    return reordered


@dataclass(frozen=True)
class FileLayout:
    """How Hugging Face's files hold a backbone's tensors. This class keeps every name as it is."""

    def name(self, ours: str) -> str:
        """Returns a tensor's name in the files. Tensors that share one are fused by rows."""
        return ours

    def rows_in_fused(self, name: str) -> Tensor:
        raise NotImplementedError("a layout that fuses tensors needs this")

    def groups(self, names: list[str]) -> dict[str, list[str]]:
        """Maps each name in the files to the backbone's tensors that it holds."""
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self.name(name), []).append(name)
        return groups

    def split(self, fused: Lazy, name: str) -> Lazy:
        rows = self.rows_in_fused(name)
        return fused.map(lambda tensor: tensor[rows], (len(rows), *fused.shape[1:]))

    def fuse(self, parts: Tensors) -> Lazy:
        if len(parts) == 1:
            return next(iter(parts.values()))
        order = torch.cat([self.rows_in_fused(name) for name in parts]).argsort()
        return concatenated(list(parts.values())).map(lambda tensor: tensor[order])

    def to_file(self, tensors: Tensors) -> Tensors:
        in_file = {}
        for theirs, ours in self.groups(list(tensors)).items():
            in_file[theirs] = self.fuse({name: tensors[name] for name in ours})
        return in_file


@dataclass(frozen=True)
class HfLayout(FileLayout):
    """The native backbone's tensors, under their family's names."""

    family: str
    args: ModelArgs
    prefix: str | None = None  # in place of the family's
    head: str = "lm_head"

    def name(self, ours: str) -> str:
        parts = ours.split(".")
        if parts[0] == "output":
            return ".".join([self.head, *parts[1:]])
        family = FAMILIES[self.family]
        names = _LLAMA_NAMES | family.names
        if self.args.block == "parallel":
            names |= {"attention_norm": "ln_attn", "ffn_norm": "ln_mlp"}
        renamed = ".".join(names.get(part, part) for part in parts)
        return (self.prefix or family.prefix) + renamed

    def rows_in_fused(self, name: str) -> Tensor:
        """Returns the rows of q, k or v in Falcon's matrix, which groups them by KV head."""
        args = self.args
        (projection,) = _HEADS_IN_FUSED.keys() & name.split(".")
        rows = torch.arange((args.n_heads + 2 * args.n_kv_heads) * args.head_dim)
        by_key_head = rows.view(args.n_kv_heads, -1, args.head_dim)
        return by_key_head[:, _HEADS_IN_FUSED[projection]].flatten()
