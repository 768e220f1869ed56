"""Converts Hugging Face's config.json to the native backbone's `ModelArgs`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief, log
from finetune.weights.families import FAMILIES, WRAPPERS, Family
from model.layers.gate import Activation
from model.layers.rope import Rope
from model.native.args import ModelArgs

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

_OLD_FALCON = {
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_head_kv": "num_kv_heads",
}
_REFUSED_KEYS = ("alibi", "use_bidirectional_attention", "apply_residual_connection_post_layernorm")
_TRAINING_KEYS = ("attention_dropout", "hidden_dropout", "router_jitter_noise")


class NotNative(UserError):
    """The config is valid, but the native backbone can't express it."""


def _rope(config: Any, layer_type: str) -> Rope:
    # Most families have one set of parameters for every type of layer.
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    kind = parameters.get("rope_type", "default")
    theta = float(parameters["rope_theta"])
    if parameters.get("partial_rotary_factor", 1) != 1 or parameters.get("llama_4_scaling_beta"):
        raise UserError("partial_rotary_factor and llama_4_scaling_beta are not supported.")
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, factor=parameters["factor"])
    if kind == "llama3":
        return Rope(
            theta,
            kind,
            original_length=parameters["original_max_position_embeddings"],
            factor=parameters["factor"],
            slow_turns=parameters["low_freq_factor"],
            fast_turns=parameters["high_freq_factor"],
        )
    if kind == "yarn":
        return _yarn(theta, parameters, config.max_position_embeddings)
    raise UserError(
        f"RoPE type {brief(kind)} is not supported. Supported: default, linear, llama3, yarn."
    )


def _yarn(theta: float, parameters: dict[str, Any], max_length: int) -> Rope:
    original_length = parameters["original_max_position_embeddings"]
    factor = parameters.get("factor") or max_length / original_length
    gain = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        amplitude = (1 + gain * parameters["mscale"]) / (1 + gain * parameters["mscale_all_dim"])
    else:
        amplitude = 1 + gain
    return Rope(
        theta,
        kind="yarn",
        factor=factor,
        original_length=original_length,
        slow_turns=parameters.get("beta_slow") or 1,
        fast_turns=parameters.get("beta_fast") or 32,
        truncate=parameters.get("truncate", True),
        amplitude=parameters.get("attention_factor") or amplitude,
    )


def _first_set(config: Any, *names: str) -> Any:
    """Returns the first of these attributes that is set. Families name one setting differently."""
    for name in names:
        value = getattr(config, name, None)
        if value is not None:
            return value
    return None


def _activation(config: Any) -> Activation:
    key = "hidden_act"
    if config.model_type.startswith(("gemma2", "gemma3")):
        key = "hidden_activation"
    name = _first_set(config, key, "activation")
    if name not in _ACTIVATIONS:
        raise UserError(f"activation {brief(name)} is not supported.")
    return _ACTIVATIONS[name]


def _windows(config: Any, family: Family) -> tuple[int | None, ...]:
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if unknown := set(layer_types) - {"sliding_attention", "full_attention"}:
        raise UserError(f"layer type {brief(unknown.pop())} is not supported.")
    window = getattr(config, "sliding_window", None)
    if not family.windowed or not window:
        return (None,)
    return tuple(window if kind == "sliding_attention" else None for kind in layer_types)


def _args(config: Any, family: Family) -> ModelArgs:
    for name in _REFUSED_KEYS:
        if getattr(config, name, None):
            raise UserError(f"{name} is not supported.")
    for name in _TRAINING_KEYS:
        if getattr(config, name, None):
            log.warning(
                f"config.json sets {name}, which only acts in training and is not applied here."
            )
    activation = _activation(config)
    windows = _windows(config, family)
    rope = _rope(config, "full_attention")
    window_rope = _rope(config, "sliding_attention")
    args = ModelArgs(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        head_dim=_first_set(config, "head_dim") or config.hidden_size // config.num_attention_heads,
        hidden_dim=_first_set(config, "ffn_hidden_size", "intermediate_size"),
        n_heads=config.num_attention_heads,
        n_kv_heads=_first_set(config, "num_key_value_heads", "num_attention_heads"),
        norm_eps=_first_set(config, "rms_norm_eps", "layer_norm_epsilon"),
        vocab_size=config.vocab_size,
        rope=rope,
        window_rope=None if window_rope == rope else window_rope,
        windows=windows,
        tied=bool(config.tie_word_embeddings),
        activation=activation,
    )
    return replace(args, **family.flags(config))


def modernised(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with Falcon's legacy keys renamed, and no reference to remote code."""
    config = {name: value for name, value in raw.items() if name != "auto_map"}
    if config.get("model_type") in ("RefinedWeb", "RefinedWebModel"):
        config = {_OLD_FALCON.get(name, name): value for name, value in config.items()}
        config["model_type"] = "falcon"
        config["architectures"] = ["FalconForCausalLM"]
        config["new_decoder_architecture"] = raw["model_type"] == "RefinedWeb"
    return config


def _refuse_other_models(raw: dict[str, Any]) -> None:
    kind = raw.get("model_type")
    if kind not in (*FAMILIES, *WRAPPERS):
        raise UserError(
            f"architecture {brief(kind)} is not supported. Supported: {', '.join(FAMILIES)}."
        )
    for name in raw.get("architectures") or []:
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise UserError(f"{brief(name)} is not a causal language model.")


def _language_model(raw: dict[str, Any], parsed: Any) -> tuple[str, ModelArgs]:
    """Returns the language model's family and arguments. `parsed` is `raw` as an AutoConfig."""
    kind = raw["model_type"]
    text = parsed.text_config if kind in WRAPPERS else parsed
    family = text.model_type
    if family not in FAMILIES:
        raise UserError(
            f"language model {family} is not supported. Supported: {', '.join(FAMILIES)}."
        )
    args = _args(text, FAMILIES[family])
    if kind == "mistral3" and "tie_word_embeddings" not in raw:
        # Mistral Small 3 has an untied head, though its wrapper's default is to tie.
        return family, args
    return family, replace(args, tied=bool(parsed.tie_word_embeddings))


def read_hf_config(raw: dict[str, Any], path: Path) -> tuple[str, ModelArgs]:
    """Returns the family's name and the model's arguments, or raises `NotNative`."""
    from transformers import AutoConfig

    try:
        _refuse_other_models(raw)
        family, args = _language_model(raw, AutoConfig.for_model(**raw))
    except UserError as error:
        raise NotNative(f"{path}: {error}") from None
    except Exception as error:
        raise UserError(
            f"{path} is not a valid config ({brief(error)}). Get the file again."
        ) from error
    if "rope_theta" not in str(raw):
        log.warning(
            f"{path} has no rope_theta. "
            f"Using {args.rope.theta:g}, as transformers does for {raw['model_type']}."
        )
    return family, args
