"""Hugging Face configs -> ModelArgs. A family is a row of this table."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief, log
from model.layers.rope import Rope
from model.native.args import Experts, ModelArgs

_LLAMA_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention": "self_attn",
    "feed_forward": "mlp",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj",
    "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj",
}  # fmt: skip
_MIXTRAL_NAMES = {"feed_forward": "block_sparse_moe", "w1": "w1", "w2": "w2", "w3": "w3"}
_SANDWICH_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffn_norm": "post_feedforward_layernorm",
}
_FALCON_NAMES = {
    "tok_embeddings": "word_embeddings", "layers": "h", "norm": "ln_f", "attention": "self_attention",
    "wq": "query_key_value", "wk": "query_key_value", "wv": "query_key_value", "wo": "dense",
    "w1": "dense_h_to_4h", "w2": "dense_4h_to_h",
}  # fmt: skip
_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"
}  # fmt: skip
# Image-and-text models, whose language model we train.
WRAPPERS = ("gemma3", "mistral3")
_OLD_FALCON = {
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_head_kv": "num_kv_heads",
}


def _biases(c: Any) -> dict[str, Any]:
    return {"qkv_bias": c.attention_bias, "out_bias": c.attention_bias}


def _qwen3_moe(c: Any) -> dict[str, Any]:
    dense = tuple(
        i
        for i in range(c.num_hidden_layers)
        if i in c.mlp_only_layers or (i + 1) % c.decoder_sparse_step
    )
    experts = Experts(
        c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, c.norm_topk_prob, dense
    )
    return _biases(c) | {"qk_norm": True, "experts": experts}


def _gemma(c: Any) -> dict[str, Any]:
    return _biases(c) | {"norm": "rms_plus_one", "embedding_scale": c.hidden_size**0.5}


def _gemma2(c: Any) -> dict[str, Any]:
    caps = {
        "attention_softcap": c.attn_logit_softcapping,
        "logit_softcap": c.final_logit_softcapping,
    }
    return _gemma(c) | caps | {"block": "sandwich", "query_scale": c.query_pre_attn_scalar**-0.5}


def _falcon(c: Any) -> dict[str, Any]:
    two_norms = c.new_decoder_architecture and c.num_ln_in_parallel_attn != 1
    if c.new_decoder_architecture and not c.parallel_attn:
        raise UserError("new_decoder_architecture without parallel_attn is not supported.")
    return {
        "n_kv_heads": c.num_kv_heads if c.new_decoder_architecture else 1 if c.multi_query else c.num_attention_heads,
        "block": "parallel" if two_norms else "parallel_one_norm" if c.parallel_attn else "serial",
        "norm": "layer", "gated": False, "qkv_bias": c.bias, "out_bias": c.bias, "ffn_bias": c.bias,
    }  # fmt: skip


@dataclass(frozen=True)
class Family:
    flags: Callable[[Any], dict[str, Any]] = lambda _: {}
    names: dict[str, str] = field(default_factory=dict)  # where they differ from Llama's
    prefix: str = "model."
    windowed: bool = True
    gguf: str | None = None

    def part_names(self, args: ModelArgs) -> dict[str, str]:
        two_norms = (
            {"attention_norm": "ln_attn", "ffn_norm": "ln_mlp"} if args.block == "parallel" else {}
        )
        return _LLAMA_NAMES | self.names | two_norms


FAMILIES = {
    "llama": Family(lambda c: _biases(c) | {"ffn_bias": c.mlp_bias}, windowed=False, gguf="llama"),
    "mistral": Family(gguf="llama"),
    "ministral": Family(gguf="llama"),
    "mixtral": Family(
        lambda c: {
            "experts": Experts(c.num_local_experts, c.num_experts_per_tok, c.intermediate_size)
        },
        _MIXTRAL_NAMES,
        gguf="llama",
    ),
    "qwen2": Family(lambda _: {"qkv_bias": True}, gguf="qwen2"),
    "qwen3": Family(lambda c: _biases(c) | {"qk_norm": True}, gguf="qwen3"),
    "qwen3_moe": Family(_qwen3_moe, gguf="qwen3moe"),
    "gemma": Family(_gemma, windowed=False, gguf="gemma"),
    "gemma2": Family(_gemma2, _SANDWICH_NAMES, gguf="gemma2"),
    "gemma3_text": Family(
        lambda c: _gemma2(c) | {"qk_norm": True, "attention_softcap": None},
        _SANDWICH_NAMES,
        gguf="gemma3",
    ),
    "falcon": Family(_falcon, _FALCON_NAMES, "transformer.", windowed=False),
}


def _rope(p: dict[str, Any], max_length: int) -> Rope:
    kind, theta = p.get("rope_type", "default"), float(p["rope_theta"])
    if p.get("partial_rotary_factor", 1) != 1 or p.get("llama_4_scaling_beta"):
        raise UserError("partial_rotary_factor and llama_4_scaling_beta are not supported.")
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, p["factor"])
    if kind not in ("llama3", "yarn"):
        raise UserError(
            f"RoPE type {brief(kind)} is not supported. Supported: default, linear, llama3, yarn."
        )
    length = p["original_max_position_embeddings"]
    if kind == "llama3":
        return Rope(theta, kind, p["factor"], length, p["low_freq_factor"], p["high_freq_factor"])
    factor = p.get("factor") or max_length / length
    gain = 0.1 * math.log(max(factor, 1))
    paired = p.get("mscale") and p.get("mscale_all_dim")
    default = (1 + gain * p["mscale"]) / (1 + gain * p["mscale_all_dim"]) if paired else 1 + gain
    turns = p.get("beta_slow") or 1, p.get("beta_fast") or 32
    return Rope(
        theta,
        kind,
        factor,
        length,
        *turns,
        p.get("truncate", True),
        p.get("attention_factor") or default,
    )


def _first(config: Any, *names: str) -> Any:
    return next(
        (value for name in names if (value := getattr(config, name, None)) is not None), None
    )


def _args(c: Any, family: Family) -> ModelArgs:
    for name in (
        "alibi",
        "use_bidirectional_attention",
        "apply_residual_connection_post_layernorm",
    ):
        if getattr(c, name, None):
            raise UserError(f"{name} is not supported.")
    for name in (
        "attention_dropout",
        "hidden_dropout",
        "router_jitter_noise",
        "output_router_logits",
    ):
        if getattr(c, name, None):
            log.warning(
                f"config.json sets {name}, which only acts in training and is not applied here."
            )
    activation = _first(
        c,
        "hidden_activation" if c.model_type[:6] in ("gemma2", "gemma3") else "hidden_act",
        "activation",
    )
    if activation not in _ACTIVATIONS:
        raise UserError(f"activation {brief(activation)} is not supported.")
    window = getattr(c, "sliding_window", None) if family.windowed else None
    kinds = getattr(c, "layer_types", None) or ["sliding_attention"]
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise UserError(f"layer type {brief(unknown.pop())} is not supported.")
    ropes = {
        kind: _rope(c.rope_parameters.get(kind, c.rope_parameters), c.max_position_embeddings)
        for kind in ("full_attention", "sliding_attention")
    }
    args = ModelArgs(
        dim=c.hidden_size,
        n_layers=c.num_hidden_layers,
        head_dim=_first(c, "head_dim") or c.hidden_size // c.num_attention_heads,
        hidden_dim=_first(c, "ffn_hidden_size", "intermediate_size"),
        n_heads=c.num_attention_heads,
        n_kv_heads=_first(c, "num_key_value_heads", "num_attention_heads"),
        norm_eps=_first(c, "rms_norm_eps", "layer_norm_epsilon"),
        vocab_size=c.vocab_size,
        rope=ropes["full_attention"],
        window_rope=ropes["sliding_attention"] if len(set(ropes.values())) > 1 else None,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds)
        if window
        else (None,),
        tied=bool(c.tie_word_embeddings),
        activation=_ACTIVATIONS[activation],  # type: ignore[arg-type]
    )
    return replace(args, **family.flags(c))


def modernised(raw: dict[str, Any]) -> dict[str, Any]:
    """The config as today's transformers reads it, with no reference to remote code."""
    config = {name: value for name, value in raw.items() if name != "auto_map"}
    if config.get("model_type") in ("RefinedWeb", "RefinedWebModel"):
        config = {_OLD_FALCON.get(name, name): value for name, value in config.items()}
        new = raw["model_type"] == "RefinedWeb"
        config |= {
            "model_type": "falcon",
            "architectures": ["FalconForCausalLM"],
            "new_decoder_architecture": new,
        }
    return config


def read_hf_config(raw: dict[str, Any], path: Path) -> tuple[str, ModelArgs]:
    """The family's name and the model's arguments."""
    from transformers import AutoConfig

    kind = raw.get("model_type")
    try:
        if raw.get("quantization_config"):
            method = brief(raw["quantization_config"].get("quant_method"))
            raise UserError(
                f"the checkpoint is quantised ({method}). Use the 16-bit model, with `quantize: nf4`."
            )
        if kind not in (*FAMILIES, *WRAPPERS):
            raise UserError(
                f"architecture {brief(kind)} is not supported. Supported: {', '.join(FAMILIES)}."
            )
        for name in raw.get("architectures") or []:
            if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
                raise UserError(f"{brief(name)} is not a causal language model.")
        whole = AutoConfig.for_model(**raw)
        text = whole.text_config if kind in WRAPPERS else whole
        if text.model_type not in FAMILIES:
            raise UserError(
                f"language model {text.model_type} is not supported. Supported: {', '.join(FAMILIES)}."
            )
        # Mistral Small 3 states no tying and has a head of its own, though its wrapper's default is to tie.
        owner = text if kind == "mistral3" and "tie_word_embeddings" not in raw else whole
        args = replace(_args(text, FAMILIES[text.model_type]), tied=bool(owner.tie_word_embeddings))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Exception as error:
        raise UserError(
            f"{path} is not a valid config ({brief(error)}). Get the file again."
        ) from error
    if "rope_theta" not in str(raw):
        log.warning(
            f"{path} has no rope_theta. Using {args.rope.theta:g}, as transformers does for {kind}."
        )
    return text.model_type, args
