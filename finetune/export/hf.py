"""Writes a Hugging Face model folder, with a config that transformers 4 and 5 both read."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.export.hf_tokenizer import write_served
from finetune.export.model_card import model_card
from finetune.io.files import write_json
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo, Provenance
from finetune.weights.native import NativeModel
from finetune.weights.quantized.declared import sections
from finetune.weights.quantized.schemes import unquantized_config
from finetune.weights.rounding import rounded
from finetune.weights.tensors import Tensors, total_bytes, write_safetensors
from model.native.args import ModelArgs

Config = dict[str, Any]

SHARD_BYTES = 5 * 10**9
# transformers 4's key for the sliding windows' theta, where RoPE differs by type of layer.
_WINDOW_THETA_KEYS = {"gemma3_text": "rope_local_base_freq", "olmo3": "rope_theta"}
_NOT_OF_SCALING = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_TEKKEN_SIZE = 131072
_SMALL_3_THETA = 1e8
_CONTEXT_BY_DIM = {6144: 65536, 12288: 131072}  # Mixtral 8x22B and Mistral Large 2


def write_model(
    folder: Path,
    base: BaseModel,
    config: dict[str, Any],
    tensors: Tensors,
    info: AdapterInfo,
    origin: Path | None = None,
    provenance: Provenance | None = None,
    towers: Tensors | None = None,
) -> None:
    """Writes a model folder, given a config in Hugging Face's terms.

    `origin` is where the trained tensors came from. `towers` replace those tensors of the base's
    files that the backbone does not have.
    """
    files = base.files
    dtype = str(base.dtype_of(tensors)).removeprefix("torch.")
    config = unquantized_config(config) | {"dtype": dtype, "torch_dtype": dtype}
    if "dtype" in (config.get("text_config") or {}):
        config["text_config"] = config["text_config"] | {"dtype": dtype}
    served = write_served(folder, files, info, origin)
    if served and (files.format != "hf" or not served.source):
        config["bos_token_id"] = served.tokenizer.bos_token_id
    stop_tokens = served.stop_tokens if served else []
    write_json(folder / "config.json", _for_transformers_4_and_5(config, stop_tokens))
    (folder / "README.md").write_text(model_card(files, provenance), encoding="utf-8")
    write_weights(folder, file_tensors(base, tensors, towers))


def file_tensors(base: BaseModel, tensors: Tensors, towers: Tensors | None = None) -> Tensors:
    in_file = base.stored.layout.to_file(tensors)
    if base.files.format == "hf":  # another format has other names for the vision tower
        in_file |= base.stored.vision
        for name, lazy in (towers or {}).items():
            in_file[name] = rounded(name, lazy, in_file[name].dtype)
    return in_file


def write_weights(folder: Path, tensors: Tensors) -> None:
    shards = _in_shards(tensors)
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    file_of: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, shard)
        file_of |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total_bytes(tensors)}, "weight_map": file_of}
    write_json(folder / "model.safetensors.index.json", index)


def _in_shards(tensors: Tensors) -> list[Tensors]:
    shards: list[Tensors] = [{}]
    size = 0
    for name, lazy in tensors.items():
        if shards[-1] and size + lazy.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = lazy
        size += lazy.nbytes
    return shards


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


def context_length(base: NativeModel) -> int:
    config = base.config.get("text_config", base.config)
    if stated := config.get("max_position_embeddings") or config.get("max_seq_len"):
        return stated
    # params.json usually states none. These are the lengths of the releases.
    if base.family != "llama":
        return _mistral_context_length(base.args)
    if base.args.rope.kind == "llama3":  # Llama 3.1 and later
        return 131072
    if base.args.vocab_size > 32000:  # Llama 3
        return 8192
    return 4096


def _mistral_context_length(args: ModelArgs) -> int:
    is_small_3 = args.rope.theta == _SMALL_3_THETA and not any(args.windows)
    if args.vocab_size == _TEKKEN_SIZE and not is_small_3:  # Nemo, and what followed it
        return 131072
    return _CONTEXT_BY_DIM.get(args.dim, 32768)


def _for_transformers_4_and_5(config: Config, stop_tokens: list[int]) -> Config:
    def set_stop_tokens(section: Config) -> None:
        is_text_model = "text_config" in section or "vocab_size" in section
        listed = section.get("eos_token_id")
        if stop_tokens and is_text_model and stop_tokens not in (listed, [listed]):
            section["eos_token_id"] = stop_tokens[0] if len(stop_tokens) == 1 else stop_tokens

    for change in (_add_older_rope_keys, _add_older_expert_count, set_stop_tokens):
        config = _changed_if_harmless(config, change)
    return config


def _changed_if_harmless(config: Config, change: Callable[[Config], None]) -> Config:
    """Applies a change to every section, unless version 5 then fails or reads another RoPE."""
    changed = copy.deepcopy(config)
    for section in sections(changed):
        change(section)
    if changed == config or _rope_as_read(changed) != _rope_as_read(config):
        return config
    return changed


def _rope_as_read(config: Config) -> list[Any] | None:
    """Returns each section's RoPE as transformers 5 reads it, or None if it refuses the config."""
    from transformers import AutoConfig

    try:
        read = AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
    except Exception:
        return None
    return [section.get("rope_parameters") for section in sections(read)]


def _add_older_rope_keys(section: Config) -> None:
    """Adds the keys of version 4, which ignores rope_parameters and takes its default theta."""
    rope = section.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    window_key = _WINDOW_THETA_KEYS.get(section.get("model_type", ""))
    if window_key and "full_attention" in rope:
        if window_theta := (rope.get("sliding_attention") or {}).get("rope_theta"):
            section[window_key] = window_theta
        rope = rope["full_attention"] or {}
    if "rope_theta" not in rope:
        return
    section["rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        section["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if rope.get("rope_type", "default") != "default" or rope.keys() - _NOT_OF_SCALING:
        section["rope_scaling"] = dict(rope)
        if window_key:  # version 5 would give this to every layer, over their own parameters
            del section["rope_parameters"]


def _add_older_expert_count(section: Config) -> None:
    is_qwen = str(section.get("model_type")).startswith("qwen")
    if is_qwen and "num_local_experts" in section:
        section["num_experts"] = section["num_local_experts"]
