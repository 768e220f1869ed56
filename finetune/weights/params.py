"""Converts Mistral's and Meta's params.json to `ModelArgs`, and back."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief, log
from finetune.tokenizer.files import is_meta
from model.layers.rope import Rope
from model.native.args import ExpertArgs, ModelArgs

_SIZES = (
    "dim",
    "n_layers",
    "head_dim",
    "hidden_dim",
    "n_heads",
    "n_kv_heads",
    "norm_eps",
    "vocab_size",
)
_READ = (
    *_SIZES,
    "rope_theta",
    "moe",
    "sliding_window",
    "_sliding_window",
    "tied_embeddings",
    "multiple_of",
    "ffn_dim_multiplier",
    "use_scaled_rope",
    "rope_scaling_factor",
)
_HARMLESS = ("lora", "max_batch_size", "max_seq_len", "max_position_embeddings", "vision_encoder")
_USUAL = {"model_type": "transformer", "norm_type": "rms_norm", "causal": True}
_REFUSED = (
    "yarn",
    "llama_4_scaling",
    "quantization",
    "quantization_args",
    "quantization_config",
    "q_lora_rank",
    "kv_lora_rank",
    "use_biases",
    "moe_args",
    "use_qk_norm",
    "rope_scaling",
    "vision_chunk_size",
)
_MOE_KEYS = ("num_experts", "num_experts_per_tok")
_LLAMA_3_2_SHAPES = ((2048, 16), (3072, 28))  # dim and n_layers
_LLAMA_2_VOCAB_SIZE = 32000


def _with_metas_sizes(params: dict[str, Any], path: Path) -> dict[str, Any]:
    """Fills in what Meta's code derives."""
    multiplier = params.get("ffn_dim_multiplier") or 1
    hidden_dim = int(multiplier * int(8 * params["dim"] / 3))
    multiples = -(-hidden_dim // params["multiple_of"])  # rounded up
    filled = dict(params)
    filled["hidden_dim"] = multiples * params["multiple_of"]
    filled["n_kv_heads"] = params.get("n_kv_heads") or params["n_heads"]
    if params.get("vocab_size", -1) <= 0:  # Llama 2 leaves it to its tokenizer
        filled["vocab_size"] = _LLAMA_2_VOCAB_SIZE
    if not params.get("rope_theta"):
        log.warning(f"{path} has no rope_theta. Using 10000, as Meta's code does for Llama 2.")
        filled["rope_theta"] = 10000.0
    return filled


def _rope(params: dict[str, Any], path: Path) -> Rope:
    if not params.get("rope_theta"):
        raise UserError(
            "there is no rope_theta, and a wrong one trains a wrong model. "
            'Add "rope_theta": 1000000.0 for Mixtral and Mistral 7B v0.2 or later, '
            "or 10000.0 for Mistral 7B v0.1."
        )
    if not params.get("use_scaled_rope"):
        return Rope(float(params["rope_theta"]))
    factor = params.get("rope_scaling_factor")
    if not factor:
        is_llama_3_2 = (params["dim"], params["n_layers"]) in _LLAMA_3_2_SHAPES
        factor = 32.0 if is_llama_3_2 else 8.0
        log.warning(
            f"{path} has no rope_scaling_factor. "
            f"Using {factor:g}, as this Llama's Hugging Face release does."
        )
    return Rope(float(params["rope_theta"]), kind="llama3", factor=factor, original_length=8192)


def _check_keys(params: dict[str, Any]) -> None:
    refused = [name for name in _REFUSED if params.get(name)]
    for name, usual in _USUAL.items():
        if params.get(name, usual) != usual:
            refused.append(f"{name} {brief(params[name])}")
    moe = params.get("moe") or {}
    for name in moe:
        if moe[name] and name not in _MOE_KEYS:
            refused.append(f"moe.{name}")
    if refused:
        raise UserError(
            f"{refused[0]} is not supported in this format. Try the model's Hugging Face files."
        )


def require_known_keys(params: dict[str, Any], path: Path) -> None:
    """Refuses an unknown key, which could change what the model computes without any sign."""
    known = {*_READ, *_HARMLESS, *_USUAL, *_REFUSED}
    if unknown := [name for name, value in params.items() if value and name not in known]:
        raise UserError(
            f"{path} has unknown key(s): {brief(', '.join(unknown))}. Use the model's Hugging Face "
            "files, or remove the key(s) if they don't change what the model computes."
        )


def _args(params: dict[str, Any], path: Path) -> ModelArgs:
    _check_keys(params)
    if is_meta(params):
        params = _with_metas_sizes(params, path)
    params = {"head_dim": params["dim"] // params["n_heads"]} | params
    experts = None
    if params.get("moe") is not None:
        moe = params["moe"] or {}
        count, per_token = moe.get("num_experts", 8), moe.get("num_experts_per_tok", 2)
        experts = ExpertArgs(count, per_token, params["hidden_dim"])
    window = params.get("sliding_window") or params.get("_sliding_window") or None
    sizes = {name: params[name] for name in _SIZES}
    return ModelArgs(
        **sizes,
        rope=_rope(params, path),
        windows=tuple(window) if isinstance(window, list) else (window,),
        experts=experts,
        tied=bool(params.get("tied_embeddings")),
    )


def _family(params: dict[str, Any], args: ModelArgs) -> str:
    if is_meta(params):
        return "llama"
    if args.experts:
        return "mixtral"
    if len(set(args.windows)) > 1:
        return "ministral"
    return "mistral"


def read_params(params: dict[str, Any], path: Path) -> tuple[str, ModelArgs]:
    """Returns the Hugging Face family that can express this model, and its arguments."""
    try:
        args = _args(params, path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except KeyError as error:
        raise UserError(
            f"{path} has no {error.args[0]}. Get the model's own params.json again."
        ) from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"{path} holds a value of the wrong kind ({error}). Get the file again."
        ) from error
    return _family(params, args), args


def _sizes_of(args: ModelArgs) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _SIZES}


def _inexpressible(args: ModelArgs) -> list[str]:
    """Returns the features of this model that params.json has no key for."""
    expressed = ModelArgs(
        **_sizes_of(args),
        rope=Rope(args.rope.theta),
        windows=args.windows,
        experts=args.experts,
        tied=args.tied,
    )
    features = []
    for field in fields(args):
        if getattr(args, field.name) != getattr(expressed, field.name):
            features.append("RoPE scaling" if field.name == "rope" else field.name)
    experts = args.experts
    if experts and experts != ExpertArgs(experts.count, experts.per_token, args.hidden_dim):
        features.append("expert routing")
    return features


def params_of(args: ModelArgs) -> dict[str, Any]:
    """Returns a params.json for the arguments, and refuses what mistral-inference would ignore."""
    if features := ", ".join(_inexpressible(args)):
        raise UserError(f"Mistral's format can't express this model's {features}. Use --format hf.")
    params = _sizes_of(args) | {"rope_theta": args.rope.theta}
    if any(args.windows):
        layers_differ = len(set(args.windows)) > 1
        params["sliding_window"] = list(args.windows) if layers_differ else args.windows[0]
    if args.experts:
        params["moe"] = {
            "num_experts": args.experts.count,
            "num_experts_per_tok": args.experts.per_token,
        }
    return params
