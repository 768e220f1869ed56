"""Writes a Hugging Face model folder."""

import shutil
from pathlib import Path
from typing import Any

from finetune.files import write_json
from finetune.weights.base import BaseModel
from finetune.weights.formats.config_readers import for_every_reader
from finetune.weights.formats.hf_tokenizer import write_served
from finetune.weights.formats.model_card import model_card
from finetune.weights.formats.served import listed_stop_tokens as listed_stop_tokens
from finetune.weights.merge import AdapterInfo, Provenance
from finetune.weights.quantized.schemes import unquantized_config
from finetune.weights.rounding import rounded
from finetune.weights.tensors import Tensors, total_bytes, write_safetensors

SHARD_BYTES = 5 * 10**9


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
    """`config` is the model's, in Hugging Face's terms. `origin` is that of what was trained.

    `towers` take the place of those tensors of the base's files that the backbone does not have.
    """
    files = base.files
    dtype = str(base.dtype_of(tensors)).removeprefix("torch.")
    config = unquantized_config(config) | {"dtype": dtype, "torch_dtype": dtype}
    if "dtype" in (config.get("text_config") or {}):
        config["text_config"] = config["text_config"] | {"dtype": dtype}
    for path in files.folder.glob("*processor_config.json"):
        shutil.copyfile(path, folder / path.name)
    served = write_served(folder, files, info, origin)
    if served and (files.format != "hf" or not served.source):
        config["bos_token_id"] = served.tokenizer.bos_token_id
    stop_tokens = served.stop_tokens if served else []
    write_json(folder / "config.json", for_every_reader(config, stop_tokens))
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
