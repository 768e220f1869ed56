"""Writes a Hugging Face model folder."""

import shutil
from pathlib import Path
from typing import Any

from finetune.files import read_json, write_json
from finetune.hub import ModelFiles
from finetune.tokenizer.files import as_hf_tokenizer, copy_tokenizer, mistral_tokenizer_file
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo
from finetune.weights.quantized.schemes import unquantized_config
from finetune.weights.tensors import Tensors, total_bytes, write_safetensors

SHARD_BYTES = 5 * 10**9
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
{base_model}tags:
- shardtune
---

# {name}

Written by shardtune from `{name}`. The base model's licence applies.
"""


def write_model(
    folder: Path, base: BaseModel, config: dict[str, Any], tensors: Tensors, info: AdapterInfo
) -> None:
    """`config` is the model's, in Hugging Face's terms."""
    files = base.files
    dtype = str(base.dtype_of(tensors)).removeprefix("torch.")
    config = unquantized_config(config) | {"dtype": dtype, "torch_dtype": dtype}
    if "dtype" in (config.get("text_config") or {}):
        config["text_config"] = config["text_config"] | {"dtype": dtype}
    if files.format == "hf" and not mistral_tokenizer_file(files):
        copy_tokenizer(files, folder, info.chat_template)
    else:
        tokenizer = as_hf_tokenizer(files, info.chat_template)
        tokenizer.save_pretrained(folder)
        config["bos_token_id"] = tokenizer.bos_token_id
        config["eos_token_id"] = tokenizer.eos_token_id
    write_json(folder / "config.json", config)
    for path in files.folder.glob("*processor_config.json"):
        shutil.copyfile(path, folder / path.name)
    generation = _generation_config(files, config, info.stop_token)
    write_json(folder / "generation_config.json", generation)
    (folder / "README.md").write_text(_model_card(files), encoding="utf-8")
    write_weights(folder, file_tensors(base, tensors))


def _generation_config(
    files: ModelFiles, config: dict[str, Any], stop_token: int | None
) -> dict[str, Any]:
    path = files.folder / "generation_config.json"
    if path.exists():
        generation = read_json(path)
    else:
        generation = {key: config[key] for key in ("bos_token_id", "eos_token_id") if key in config}
    stops = listed_stop_tokens(generation)
    # Without this, a base model that was taught to chat would never stop.
    if stop_token is not None and stop_token not in stops:
        generation["eos_token_id"] = [*stops, stop_token]
        generation["_from_model_config"] = False
    return generation


def listed_stop_tokens(generation_config: dict[str, Any]) -> list[int]:
    """Its eos_token_id may be one id, several, or missing."""
    listed = generation_config.get("eos_token_id")
    if listed is None:
        return []
    if isinstance(listed, list):
        return listed
    return [listed]


def _model_card(files: ModelFiles) -> str:
    if files.on_hub:
        return _CARD.format(base_model=f"base_model: {files.name}\n", name=files.name)
    return _CARD.format(base_model="", name=files.folder.name)


def file_tensors(base: BaseModel, tensors: Tensors) -> Tensors:
    in_file = base.stored.layout.to_file(tensors)
    if base.files.format == "hf":  # another format has other names for the vision tower
        in_file |= base.stored.vision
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
