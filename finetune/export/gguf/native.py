"""Describes the families of the native backbone to llama.cpp."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import torch

from finetune.errors import log
from finetune.export.gguf.description import Architecture, cannot_express
from finetune.export.hf import context_length
from finetune.weights.base import BaseModel
from finetune.weights.families import FAMILIES, reorder_rope
from finetune.weights.native import NativeModel
from finetune.weights.tensors import Lazy, Tensors
from model.layers.rope import Rope, frequencies
from model.native.args import ModelArgs

_NAMES = {
    "tok_embeddings": "token_embd",
    "norm": "output_norm",
    "output": "output",
    "attention_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "post_attention_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "wq": "attn_q",
    "wk": "attn_k",
    "wv": "attn_v",
    "wo": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "w1": "ffn_gate",
    "w2": "ffn_down",
    "w3": "ffn_up",
    "gate": "ffn_gate_inp",
}


@dataclass(frozen=True)
class _Gemma:
    """What llama.cpp fixes for an architecture, and does not read from the file."""

    window_period: int  # the last layer of every so many has no window
    layers_of_27b: int  # that model has a query scale of its own


_GEMMAS = {
    "gemma2": _Gemma(window_period=2, layers_of_27b=46),
    "gemma3": _Gemma(window_period=6, layers_of_27b=62),
}


class NativeArchitecture(Architecture):
    def __init__(self, base: NativeModel, trained_on: BaseModel | None = None) -> None:
        """Takes the same model on the transformers backbone as `trained_on`, if that trained."""
        name = FAMILIES[base.family].gguf
        if feature := _unsupported(name, base.args):
            raise cannot_express(base.family, feature)
        assert name
        self.name = name
        self.base = base
        self.trained_on = trained_on
        self.context_length = context_length(base)

    def add_settings(self, writer: Any) -> None:
        args = self.base.args
        length = self.context_length
        rope = args.rope
        window = min(filter(None, args.windows), default=length)
        if self.name in _GEMMAS:
            writer.add_sliding_window(window)
        elif window < length:
            log.warning(
                "llama.cpp has no sliding window for this family, "
                f"so the file's context is {window} tokens."
            )
            length = window
        writer.add_context_length(length)
        writer.add_embedding_length(args.dim)
        writer.add_block_count(args.n_layers)
        writer.add_feed_forward_length(args.hidden_dim)
        writer.add_head_count(args.n_heads)
        writer.add_head_count_kv(args.n_kv_heads)
        writer.add_key_length(args.head_dim)
        writer.add_value_length(args.head_dim)
        writer.add_rope_dimension_count(args.head_dim)
        writer.add_layer_norm_rms_eps(args.norm_eps)
        writer.add_vocab_size(args.vocab_size)
        writer.add_rope_freq_base(rope.theta)
        if args.window_rope:
            writer.add_rope_freq_base_swa(args.window_rope.theta)
        if rope.kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
            writer.add_rope_scaling_factor(rope.factor)
        if rope.kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope.original_length)
        if args.experts:
            writer.add_expert_count(args.experts.count)
            writer.add_expert_used_count(args.experts.per_token)
            writer.add_expert_feed_forward_length(args.experts.hidden_dim)
        if args.attention_softcap:
            writer.add_attn_logit_softcapping(args.attention_softcap)
        if args.logit_softcap:
            writer.add_final_logit_softcapping(args.logit_softcap)

    def file_tensors(self, tensors: Tensors) -> Tensors:
        args = self.base.args
        if self.trained_on:
            tensors = self.base.stored_in(self.trained_on.stored.layout.to_file(tensors)).tensors
        if self.name == "llama":
            tensors = reorder_rope(tensors, args.head_dim, interleave=True)
        in_file = {}
        for name, lazy in tensors.items():
            *parents, module, kind = name.split(".")
            theirs = _NAMES[module]
            if parents:
                theirs = f"blk.{parents[1]}.{theirs}"
            if args.experts and "experts" in parents:
                if parents[-1] == "0":
                    stacked = _stacked_experts(tensors, name, args.experts.count)
                    in_file[f"{theirs}_exps.{kind}"] = stacked
            elif args.norm == "rms_plus_one" and module.endswith("norm"):
                # llama.cpp does not add the 1.
                in_file[f"{theirs}.{kind}"] = lazy.to(torch.float32).map(lambda gain: gain + 1)
            else:
                in_file[f"{theirs}.{kind}"] = lazy
        if args.rope.kind == "llama3":
            plain = frequencies(Rope(args.rope.theta), args.head_dim)
            stretched = frequencies(args.rope, args.head_dim)
            in_file["rope_freqs.weight"] = Lazy.of(plain / stretched)
        return in_file


def _unsupported(architecture: str | None, args: ModelArgs) -> str | None:
    """Returns what llama.cpp would compute differently for this model, if anything."""
    if architecture is None:
        return "architecture"
    is_gemma = architecture.startswith("gemma")
    activation = "gelu_tanh" if is_gemma else "silu"
    if args.activation != activation:
        return "activation"
    if (args.out_bias or args.ffn_bias) and architecture != "llama":
        return "biases"
    if is_gemma and not args.tied:
        return "untied head"
    if args.experts and (args.experts.dense_layers or not args.experts.renormalize):
        return "expert routing"
    if args.rope.kind == "yarn" and not _is_plain_yarn(args.rope):
        return "YaRN settings"
    if args.rope.kind == "llama3" and architecture != "llama":
        return "RoPE scaling"
    if architecture in _GEMMAS:
        return _unsupported_in_gemma(_GEMMAS[architecture], args)
    return None


def _is_plain_yarn(rope: Rope) -> bool:
    return (
        rope.slow_turns == 1
        and rope.fast_turns == 32
        and rope.truncate
        and rope.amplitude == 1 + 0.1 * math.log(rope.factor)
    )


def _unsupported_in_gemma(fixed: _Gemma, args: ModelArgs) -> str | None:
    for layer in range(args.n_layers):
        needs_window = (layer + 1) % fixed.window_period != 0
        if bool(args.window(layer)) != needs_window:
            return "pattern of sliding windows"
    query_width: float = args.head_dim
    if args.n_layers == fixed.layers_of_27b:
        query_width = args.dim / args.n_heads
    if args.query_scale != query_width**-0.5:
        return "query scale"
    return None


def _stacked_experts(tensors: Tensors, first: str, count: int) -> Lazy:
    """Returns all experts' tensors as one, (experts, out, in). `first` names that of expert 0."""
    names = [first.replace(".experts.0.", f".experts.{number}.") for number in range(count)]
    parts = [tensors[name] for name in names]
    dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    shape = (count, *parts[0].shape)
    return Lazy(shape, dtype, lambda: torch.stack([part.load() for part in parts]))
