"""params.json, Mistral's and Meta's, to and from ModelArgs."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief, log
from finetune.tokenizer.files import is_meta
from model.layers.rope import Rope
from model.native.args import Experts, ModelArgs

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
_READ = (*_SIZES, "rope_theta", "moe", "sliding_window", "_sliding_window", "tied_embeddings", "multiple_of",
         "ffn_dim_multiplier", "use_scaled_rope", "rope_scaling_factor")  # fmt: skip
_HARMLESS = ("lora", "max_batch_size", "max_seq_len", "max_position_embeddings", "vision_encoder")
_USUAL = {"model_type": "transformer", "norm_type": "rms_norm", "causal": True}
_REFUSED = ("yarn", "llama_4_scaling", "quantization", "quantization_args", "quantization_config", "q_lora_rank",
            "kv_lora_rank", "use_biases", "moe_args", "use_qk_norm", "rope_scaling", "vision_chunk_size")  # fmt: skip
_LLAMA_3_2_SHAPES = ((2048, 16), (3072, 28))


def _meta_sizes(params: dict[str, Any], path: Path) -> dict[str, Any]:
    hidden = int((params.get("ffn_dim_multiplier") or 1) * int(8 * params["dim"] / 3))
    derived = {
        "hidden_dim": -(-hidden // params["multiple_of"]) * params["multiple_of"],
        "n_kv_heads": params.get("n_kv_heads") or params["n_heads"],
        # Llama 2 leaves this to its tokenizer.
        "vocab_size": params["vocab_size"] if params.get("vocab_size", -1) > 0 else 32000,
    }
    if not params.get("rope_theta"):
        log.warning(f"{path} has no rope_theta. Using 10000, as Meta's code does for Llama 2.")
        derived["rope_theta"] = 10000.0
    return params | derived


def _rope(params: dict[str, Any], path: Path) -> Rope:
    if not params.get("rope_theta"):
        raise UserError(
            'there is no rope_theta, and a wrong one trains a wrong model. Add "rope_theta": 1000000.0 for Mixtral and '
            "Mistral 7B v0.2 or later, or 10000.0 for Mistral 7B v0.1."
        )
    if not params.get("use_scaled_rope"):
        return Rope(float(params["rope_theta"]))
    factor = params.get("rope_scaling_factor")
    if not factor:
        factor = 32.0 if (params["dim"], params["n_layers"]) in _LLAMA_3_2_SHAPES else 8.0
        log.warning(
            f"{path} has no rope_scaling_factor. Using {factor:g}, as this Llama's Hugging Face release does."
        )
    return Rope(float(params["rope_theta"]), "llama3", factor, 8192)


def _args(params: dict[str, Any], path: Path) -> ModelArgs:
    moe = params.get("moe") or {}
    refused = [name for name in _REFUSED if params.get(name)]
    refused += [
        f"{name} {brief(params[name])}"
        for name in _USUAL
        if params.get(name, _USUAL[name]) != _USUAL[name]
    ]
    refused += [
        f"moe.{name}"
        for name in moe
        if moe[name] and name not in ("num_experts", "num_experts_per_tok")
    ]
    if refused:
        raise UserError(
            f"{refused[0]} is not supported in this format. Try the model's Hugging Face files."
        )
    for name in params.keys() - {*_READ, *_HARMLESS, *_USUAL, *_REFUSED}:
        if params[name]:
            log.warning(
                f"{path}: {brief(name)} is unknown and ignored. Check the model with utils.verify."
            )
    params = _meta_sizes(params, path) if is_meta(params) else params
    params = {"head_dim": params["dim"] // params["n_heads"]} | params
    window = params.get("sliding_window") or params.get("_sliding_window")
    experts = Experts(
        moe.get("num_experts", 8), moe.get("num_experts_per_tok", 2), params["hidden_dim"]
    )
    return ModelArgs(
        **{name: params[name] for name in _SIZES},
        rope=_rope(params, path),
        windows=tuple(window) if isinstance(window, list) else (window or None,),
        experts=None if params.get("moe") is None else experts,
        tied=bool(params.get("tied_embeddings")),
    )


def read_params(params: dict[str, Any], path: Path) -> tuple[str, ModelArgs]:
    """The Hugging Face family that can express this model, and its arguments."""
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
    mistral = (
        "mixtral" if args.experts else "ministral" if len(set(args.windows)) > 1 else "mistral"
    )
    return "llama" if is_meta(params) else mistral, args


def params_of(args: ModelArgs) -> dict[str, Any]:
    """params.json for a model that came in another format. Refuses what mistral-inference would ignore."""
    plain = ModelArgs(**{name: getattr(args, name) for name in _SIZES}, rope=Rope(args.rope.theta))
    expressible = ("windows", "experts", "tied")
    lost = [
        f.name
        for f in fields(args)
        if f.name not in expressible and getattr(args, f.name) != getattr(plain, f.name)
    ]
    experts = args.experts
    if experts and experts != Experts(experts.count, experts.per_token, args.hidden_dim):
        lost.append("expert routing")
    if lost:
        features = ", ".join("RoPE scaling" if name == "rope" else name for name in lost)
        raise UserError(f"Mistral's format can't express this model's {features}. Use --format hf.")
    params = {name: getattr(args, name) for name in _SIZES} | {"rope_theta": args.rope.theta}
    if any(args.windows):
        params["sliding_window"] = (
            args.windows[0] if len(set(args.windows)) == 1 else list(args.windows)
        )
    if experts:
        params["moe"] = {"num_experts": experts.count, "num_experts_per_tok": experts.per_token}
    return params
