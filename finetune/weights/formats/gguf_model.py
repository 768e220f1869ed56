"""Writes GGUF for llama.cpp, a tensor at a time."""

import math
from dataclasses import dataclass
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
from finetune.weights.formats.hf_config import context_length
from finetune.weights.formats.served import Served
from finetune.weights.layout import reorder_rope
from finetune.weights.native import NativeModel
from finetune.weights.tensors import Lazy, Tensors
from model.layers.rope import Rope, frequencies
from model.native.args import ModelArgs

gguf = need("gguf", "--format gguf", "gguf")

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
_Q8_BLOCK = 32  # numbers in a row that share a scale


@dataclass(frozen=True)
class _Gemma:
    """What llama.cpp fixes for an architecture, and does not read from the file."""

    window_period: int  # the last layer of every so many has no window
    layers_of_27b: int  # that model has a query scale of its own


_GEMMAS = {
    "gemma2": _Gemma(window_period=2, layers_of_27b=46),
    "gemma3": _Gemma(window_period=6, layers_of_27b=62),
}


def _unsupported(architecture: str | None, args: ModelArgs) -> str | None:
    """What llama.cpp would compute differently for this model, if anything."""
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


def _add_settings(writer: Any, base: NativeModel, architecture: str) -> None:
    args = base.args
    rope = args.rope
    length = context_length(base)
    window = min(filter(None, args.windows), default=length)
    if architecture in _GEMMAS:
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


def _stacked(parts: list[Lazy]) -> Tensor:
    return torch.stack([part.load() for part in parts])


def _stacked_experts(tensors: Tensors, first: str, count: int) -> Lazy:
    """`first` names a tensor of expert 0. GGUF holds all the experts' as one."""
    names = [first.replace(".experts.0.", f".experts.{number}.") for number in range(count)]
    parts = [tensors[name] for name in names]
    return Lazy((count, *parts[0].shape), parts[0].dtype, partial(_stacked, parts))


def _file_tensors(args: ModelArgs, tensors: Tensors, architecture: str) -> Tensors:
    if architecture == "llama":
        tensors = reorder_rope(tensors, args.head_dim, interleave=True)
    in_file = {}
    for name, lazy in tensors.items():
        *parents, module, kind = name.split(".")
        theirs = _NAMES[module]
        if parents:
            layer = parents[1]
            theirs = f"blk.{layer}.{theirs}"
        if args.experts and "experts" in parents:
            if parents[-1] == "0":
                stacked = _stacked_experts(tensors, name, args.experts.count)
                in_file[f"{theirs}_exps.{kind}"] = stacked
        elif args.norm == "rms_plus_one" and module.endswith("norm"):
            in_file[f"{theirs}.{kind}"] = lazy.map(lambda gain: gain + 1)  # llama.cpp adds none
        else:
            in_file[f"{theirs}.{kind}"] = lazy
    if args.rope.kind == "llama3":
        plain = frequencies(Rope(args.rope.theta), args.head_dim)
        stretched = frequencies(args.rope, args.head_dim)
        in_file["rope_freqs.weight"] = Lazy.of(plain / stretched)
    return in_file


def _tensor_type(name: str, lazy: Lazy, wanted: str) -> Any:
    is_router = _NAMES["gate"] in name
    if len(lazy.shape) == 1 or is_router:
        return gguf.GGMLQuantizationType.F32
    if wanted == "q8_0" and lazy.shape[-1] % _Q8_BLOCK:
        return gguf.GGMLQuantizationType.F16
    return gguf.GGMLQuantizationType[wanted.upper()]


def _file_type(wanted: str) -> Any:
    if wanted == "f32":
        return gguf.LlamaFileType.ALL_F32
    return gguf.LlamaFileType[f"MOSTLY_{wanted.upper()}"]


class _CheckedArray(np.ndarray):
    """NumPy's own tofile hides why a write failed, and at a file's end that it did."""

    def tofile(self, fid: Any, sep: str = "", format: str = "") -> None:
        fid.write(self.data)


def architecture_of(base: NativeModel) -> str:
    architecture = FAMILIES[base.family].gguf
    if feature := _unsupported(architecture, base.args):
        raise UserError(
            f"GGUF export can't express this {base.family} model's {feature}. Use --format hf."
        )
    assert architecture
    return architecture


def write_gguf(
    out: Path,
    base: NativeModel,
    tensors: Tensors,
    served: Served,
    wanted: str,
    title: str,
    metadata: dict[str, str],
) -> None:
    architecture = architecture_of(base)
    tensors = _file_tensors(base.args, tensors, architecture)
    kinds = {}
    byte_shapes = {}
    for name, lazy in tensors.items():
        kinds[name] = _tensor_type(name, lazy, wanted)
        byte_shapes[name] = gguf.quant_shape_to_byte_shape(lazy.shape, kinds[name])
    require_space(out, sum(math.prod(shape) for shape in byte_shapes.values()), "the GGUF file")
    with atomic(out, new=True) as path:
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_name(title)
        for key, text in metadata.items():
            writer.add_string(key, text)
        writer.add_file_type(_file_type(wanted))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_settings(writer, base, architecture)
        add_vocabulary(writer, served, base.args.vocab_size)
        for name, shape in byte_shapes.items():
            writer.add_tensor_info(
                name,
                tensor_shape=shape,
                tensor_dtype=np.dtype(np.uint8),
                tensor_nbytes=math.prod(shape),
                raw_dtype=kinds[name],
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, lazy in tensors.items():
            array = gguf.quantize(lazy.load().contiguous().numpy(), kinds[name])
            writer.write_tensor_data(array.view(_CheckedArray))
        writer.close()
