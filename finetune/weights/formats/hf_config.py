"""Hugging Face's config.json for a native model, whichever format it came in."""

from typing import Any

from finetune.errors import UserError
from finetune.weights.native import NativeModel
from model.native.args import ModelArgs

_TEKKEN_SIZE = 131072
_SMALL_3_THETA = 1e8
_CONTEXT_BY_DIM = {6144: 65536, 12288: 131072}  # Mixtral 8x22B and Mistral Large 2


def _mistrals_context(args: ModelArgs) -> int:
    is_small_3 = args.rope.theta == _SMALL_3_THETA and not any(args.windows)
    if args.vocab_size == _TEKKEN_SIZE and not is_small_3:  # Nemo, and what followed it
        return 131072
    return _CONTEXT_BY_DIM.get(args.dim, 32768)


def context_length(base: NativeModel) -> int:
    config = base.config.get("text_config", base.config)
    if stated := config.get("max_position_embeddings") or config.get("max_seq_len"):
        return stated
    # params.json usually states none. These are the lengths of the releases.
    if base.family != "llama":
        return _mistrals_context(base.args)
    if base.args.rope.kind == "llama3":  # Llama 3.1 and later
        return 131072
    if base.args.vocab_size > 32000:  # Llama 3
        return 8192
    return 4096


def config_for(base: NativeModel) -> dict[str, Any]:
    if base.files.format == "hf":
        return base.config
    args = base.args
    config = {
        "architectures": [f"{base.family.capitalize()}ForCausalLM"],
        "model_type": base.family,
        "hidden_size": args.dim,
        "num_hidden_layers": args.n_layers,
        "head_dim": args.head_dim,
        "intermediate_size": args.hidden_dim,
        "num_attention_heads": args.n_heads,
        "num_key_value_heads": args.n_kv_heads,
        "rms_norm_eps": args.norm_eps,
        "vocab_size": args.vocab_size,
        "rope_theta": args.rope.theta,
        "max_position_embeddings": context_length(base),
        "hidden_act": "silu",
        "tie_word_embeddings": args.tied,
        **_window_keys(base),
    }
    if args.experts:
        config["num_local_experts"] = args.experts.count
        config["num_experts_per_tok"] = args.experts.per_token
    if args.rope.kind == "llama3":
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": args.rope.factor,
            "low_freq_factor": args.rope.slow_turns,
            "high_freq_factor": args.rope.fast_turns,
            "original_max_position_embeddings": args.rope.original_length,
        }
    return config


def _window_keys(base: NativeModel) -> dict[str, Any]:
    args = base.args
    sizes = {window for window in args.windows if window is not None}
    layers_differ = len(set(args.windows)) > 1
    is_llama = base.family == "llama"
    if len(sizes) > 1 or (args.experts and layers_differ) or (is_llama and sizes):
        raise UserError(
            "Hugging Face's format can't express this model's sliding windows. "
            "Use --format mistral."
        )
    if is_llama:
        return {}
    keys: dict[str, Any] = {"sliding_window": max(sizes, default=None)}
    if base.family == "ministral":
        windows = [args.window(layer) for layer in range(args.n_layers)]
        keys["layer_types"] = [
            "sliding_attention" if window else "full_attention" for window in windows
        ]
    return keys
