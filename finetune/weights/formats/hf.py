"""Writes a Hugging Face model folder."""

import shutil
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.files import read_json, write_json
from finetune.tokenizer.files import as_hf_tokenizer, copy_tokenizer, mistral_tokenizer_file
from finetune.weights.base import BaseModel
from finetune.weights.native import NativeModel
from finetune.weights.tensors import Tensors, write_safetensors

SHARD_BYTES = 5 * 10**9
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
{base_model}tags:
- shardtune
---

# {title}

Written by shardtune from `{base}`. The base model's licence applies.
"""


def context_length(base: NativeModel) -> int:
    config = base.config.get("text_config", base.config)
    stated = config.get("max_position_embeddings") or config.get("max_seq_len")
    # params.json usually states none. These are the lengths of the releases.
    llama = (
        131072
        if base.args.rope.kind == "llama3"
        else 8192
        if base.args.vocab_size > 32000
        else 4096
    )
    return stated or (llama if base.family == "llama" else 32768)


def config_for(base: BaseModel) -> dict[str, Any]:
    if base.files.format == "hf":
        return dict(base.config)
    assert isinstance(base, NativeModel)
    args, sizes = base.args, set(base.args.windows) - {None}
    if (
        len(sizes) > 1
        or (args.experts and len(set(args.windows)) > 1)
        or (sizes and base.family == "llama")
    ):
        raise UserError(
            "Hugging Face's format can't express this model's sliding windows. Use --format mistral."
        )
    config: dict[str, Any] = {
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
    }
    if base.family != "llama":
        config["sliding_window"] = next(iter(sizes), None)
    if base.family == "ministral":
        config["layer_types"] = [
            f"{'sliding' if args.window(i) else 'full'}_attention" for i in range(args.n_layers)
        ]
    if args.experts:
        config |= {
            "num_local_experts": args.experts.count,
            "num_experts_per_tok": args.experts.per_token,
        }
    if args.rope.kind == "llama3":
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": args.rope.factor,
            "low_freq_factor": args.rope.slow_turns,
            "high_freq_factor": args.rope.fast_turns,
            "original_max_position_embeddings": args.rope.original_length,
        }
    return config


def file_tensors(base: BaseModel, tensors: Tensors) -> Tensors:
    return base.stored.layout.to_file(tensors) | (
        base.stored.vision if base.files.format == "hf" else {}
    )


def write_weights(folder: Path, tensors: Tensors) -> None:
    shards: list[Tensors] = [{}]
    size = 0
    for name, lazy in tensors.items():
        if shards[-1] and size + lazy.nbytes > SHARD_BYTES:
            shards, size = [*shards, {}], 0
        shards[-1][name] = lazy
        size += lazy.nbytes
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    total = sum(lazy.nbytes for lazy in tensors.values())
    write_json(
        folder / "model.safetensors.index.json",
        {"metadata": {"total_size": total}, "weight_map": places},
    )


def write_model(
    folder: Path,
    base: BaseModel,
    tensors: Tensors,
    template: str | None,
    stop_token: int | None = None,
) -> None:
    config, source = config_for(base), base.files.folder
    dtype = str(base.dtype_of(tensors)).removeprefix("torch.")
    config |= {"dtype": dtype, "torch_dtype": dtype}
    if base.files.format == "hf" and not mistral_tokenizer_file(base.files):
        copy_tokenizer(base.files, folder, template)
    else:
        tokenizer = as_hf_tokenizer(base.files, template)
        tokenizer.save_pretrained(folder)
        config |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    write_json(folder / "config.json", config)
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    generation: dict[str, Any] = {
        name: config[name] for name in ("bos_token_id", "eos_token_id") if name in config
    }
    if (source / "generation_config.json").exists():
        generation = read_json(source / "generation_config.json")
    stops = generation.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if (
        stop_token is not None and stop_token not in stops
    ):  # or a base model taught to chat would never stop
        generation |= {"eos_token_id": [*stops, stop_token], "_from_model_config": False}
    write_json(folder / "generation_config.json", generation)
    name = base.files.name if base.files.on_hub else source.name
    card = _CARD.format(
        base_model=f"base_model: {name}\n" if base.files.on_hub else "", title=name, base=name
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
    write_weights(folder, file_tensors(base, tensors))
