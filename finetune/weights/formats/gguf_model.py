"""Writes GGUF for llama.cpp, a tensor at a time."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.errors import UserError, log, need
from finetune.files import atomic, require_space
from finetune.weights.families import FAMILIES
from finetune.weights.formats.gguf_vocabulary import add_vocabulary
from finetune.weights.formats.hf import context_length
from finetune.weights.layout import reorder_rope
from finetune.weights.merge import AdapterInfo
from finetune.weights.native import NativeModel
from finetune.weights.tensors import Lazy, Tensors
from model.layers.rope import Rope, frequencies
from model.native.args import ModelArgs

gguf = need("gguf", "--format gguf", "gguf")

_NAMES = {
    "tok_embeddings": "token_embd", "norm": "output_norm", "output": "output",
    "attention_norm": "attn_norm", "ffn_norm": "ffn_norm",
    "post_attention_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm",
    "wq": "attn_q", "wk": "attn_k", "wv": "attn_v", "wo": "attn_output", "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm", "w1": "ffn_gate", "w2": "ffn_down", "w3": "ffn_up", "gate": "ffn_gate_inp",
}  # fmt: skip
# llama.cpp fixes these for each architecture: every nth layer has no window, and the 27B model's own query scale.
_GEMMA = {"gemma2": (2, 46), "gemma3": (6, 62)}


def _unsupported(architecture: str | None, args: ModelArgs) -> str | None:
    """What llama.cpp would compute differently for this model, if anything."""
    if architecture is None:
        return "architecture"
    if args.activation != ("gelu_tanh" if architecture.startswith("gemma") else "silu"):
        return "activation"
    if (args.out_bias or args.ffn_bias) and architecture != "llama":
        return "biases"
    if architecture.startswith("gemma") and not args.tied:
        return "untied head"
    if args.experts and (args.experts.dense_layers or not args.experts.renormalize):
        return "expert routing"
    rope = args.rope
    plain_yarn = (1, 32, True, 1 + 0.1 * math.log(rope.factor))
    if (
        rope.kind == "yarn"
        and (rope.slow_turns, rope.fast_turns, rope.truncate, rope.amplitude) != plain_yarn
    ):
        return "YaRN settings"
    if rope.kind == "llama3" and architecture != "llama":
        return "RoPE scaling"
    if architecture in _GEMMA:
        period, large = _GEMMA[architecture]
        if any(
            bool(args.window(layer)) != bool((layer + 1) % period) for layer in range(args.n_layers)
        ):
            return "pattern of sliding windows"
        if (
            args.query_scale
            != (args.dim / args.n_heads if args.n_layers == large else args.head_dim) ** -0.5
        ):
            return "query scale"
    return None


def _add_settings(writer: Any, base: NativeModel, architecture: str) -> None:
    args, rope, length = base.args, base.args.rope, context_length(base)
    window = min(filter(None, args.windows), default=length)
    if architecture in _GEMMA:
        writer.add_sliding_window(window)
    elif window < length:
        log.warning(
            f"llama.cpp has no sliding window for this family, so the file's context is {window} tokens."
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


def _stacked(parts: list[Lazy]) -> Tensor:
    return torch.stack([part.load() for part in parts])


def _file_tensors(args: ModelArgs, tensors: Tensors, architecture: str) -> Tensors:
    if architecture == "llama":
        tensors = reorder_rope(tensors, args.head_dim, interleave=True)
    result = {}
    for name, lazy in tensors.items():
        *path, module, kind = name.split(".")
        theirs = (f"blk.{path[1]}." if path else "") + _NAMES[module]
        if "experts" not in path:
            folded = args.norm == "rms_plus_one" and module.endswith("norm")
            result[f"{theirs}.{kind}"] = lazy.map(lambda gain: gain + 1) if folded else lazy
        elif args.experts and path[-1] == "0":
            parts = [
                tensors[name.replace(".experts.0.", f".experts.{n}.")]
                for n in range(args.experts.count)
            ]
            result[f"{theirs}_exps.{kind}"] = Lazy(
                (len(parts), *lazy.shape), lazy.dtype, partial(_stacked, parts)
            )
    if args.rope.kind == "llama3":
        stretch = frequencies(Rope(args.rope.theta), args.head_dim) / frequencies(
            args.rope, args.head_dim
        )
        result["rope_freqs.weight"] = Lazy.of(stretch)
    return result


def _storage(name: str, lazy: Lazy, wanted: str) -> Any:
    if len(lazy.shape) == 1 or "ffn_gate_inp" in name:
        return gguf.GGMLQuantizationType.F32
    return gguf.GGMLQuantizationType[
        "F16" if wanted == "q8_0" and lazy.shape[-1] % 32 else wanted.upper()
    ]


def write_gguf(
    out: Path, base: NativeModel, tensors: Tensors, info: AdapterInfo, wanted: str
) -> None:
    architecture = FAMILIES[base.family].gguf
    if feature := _unsupported(architecture, base.args):
        raise UserError(
            f"GGUF export can't express this {base.family} model's {feature}. Use --format hf."
        )
    assert architecture
    tensors = _file_tensors(base.args, tensors, architecture)
    kinds = {name: _storage(name, lazy, wanted) for name, lazy in tensors.items()}
    byte_shapes = {
        name: gguf.quant_shape_to_byte_shape(lazy.shape, kinds[name])
        for name, lazy in tensors.items()
    }
    require_space(out, sum(map(math.prod, byte_shapes.values())), "the GGUF file")
    with atomic(out) as path:
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_name(Path(base.files.name).name)
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if wanted == "f32" else f"MOSTLY_{wanted.upper()}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_settings(writer, base, architecture)
        add_vocabulary(writer, base, info)
        for name, shape in byte_shapes.items():
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, lazy in tensors.items():
            writer.write_tensor_data(gguf.quantize(lazy.load().contiguous().numpy(), kinds[name]))
        writer.close()
