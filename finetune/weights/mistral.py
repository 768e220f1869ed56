"""Writes models in Mistral's format, and reads and writes its adapters."""

from pathlib import Path
from typing import TypeGuard

import torch

from finetune.errors import UserError, log
from finetune.io.files import write_json
from finetune.tokenizer.files import copy_tokenizer, mistral_tokenizer_file, saved_template
from finetune.tokenizer.template import by_name
from finetune.weights import provenance
from finetune.weights.base import BaseModel, read_optional_json
from finetune.weights.families import reorder_rope
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.native import NativeModel
from finetune.weights.params import params_of
from finetune.weights.privacy import as_metadata, read_info
from finetune.weights.quantized.schemes import refuse_quantized_tensors, unquantized_config
from finetune.weights.rounding import rounded
from finetune.weights.served import templates_in, with_defaults, write_templates
from finetune.weights.tensors import Tensors, open_tensors, read_metadata, write_safetensors
from model.lora import adapter_name, parse_adapter_name
from model.native.projections import PROJECTIONS

ADAPTER_FILE = "lora.safetensors"
_MISTRAL_SCALING = 2.0  # mistral-inference applies it to every adapter that it loads
_TRAINED_SCALING_KEY = "shardtune.trained_scaling"  # in the file's metadata
_SUFFIXES = {"A": ".lora_A.weight", "B": ".lora_B.weight", "magnitude": ".lora_magnitude"}


def is_format_of(base: BaseModel) -> TypeGuard[NativeModel]:
    """Says whether the base is in Mistral's format, which only the native backbone reads."""
    return isinstance(base, NativeModel) and base.files.format == "mistral"


def _their_name(ours: str) -> str:
    parsed = parse_adapter_name(ours)
    if parsed is None:
        return ours
    module, part = parsed
    return module + _SUFFIXES[part]


def _our_name(theirs: str) -> str:
    for part, suffix in _SUFFIXES.items():
        if theirs.endswith(suffix):
            return adapter_name(theirs.removesuffix(suffix), part)
    return theirs


def params_for(base: NativeModel) -> dict[str, object]:
    if base.files.format == "hf":
        return params_of(base.args)
    params = {
        name: value for name, value in unquantized_config(base.config).items() if name != "lora"
    }
    return params | {"rope_theta": base.args.rope.theta, "vocab_size": base.args.vocab_size}


def file_tensors(base: NativeModel, tensors: Tensors) -> Tensors:
    if base.files.format == "hf":
        # params.json won't say that the head was tied, so it needs a tensor in any case.
        tensors = {base.head: tensors[base.embedding]} | tensors
    in_file = reorder_rope(tensors, base.args.head_dim, interleave=True)
    if base.files.format == "mistral":  # another format has other names for the vision tower
        in_file |= base.stored.vision
    return in_file


def _write_tokenizer(folder: Path, base: NativeModel, info: AdapterInfo, for_mistral: bool) -> None:
    copy_tokenizer(base.files, folder, for_mistral=for_mistral, tokenizer=info.tokenizer)
    templates = by_name(info.chat_template or saved_template(base.files, info.tokenizer))
    if info.chat_template_kwargs or info.system_prompt:
        templates = templates or templates_in(folder)
    for name, template in templates.items():
        templates[name] = with_defaults(template, info.chat_template_kwargs, info.system_prompt)
    write_templates(folder, templates)


def write_model(folder: Path, base: NativeModel, tensors: Tensors, info: AdapterInfo) -> None:
    write_json(folder / "params.json", params_for(base))
    _write_tokenizer(folder, base, info, for_mistral=True)
    if base.files.format == "hf":
        _keep_one_tokenizer(folder)
    write_safetensors(folder / "consolidated.safetensors", file_tensors(base, tensors))


def _keep_one_tokenizer(folder: Path) -> None:
    if any(folder.glob("*.model.v*")):
        (folder / "tokenizer.model").unlink(missing_ok=True)
    elif not any((folder / name).exists() for name in ("tokenizer.model", "tekken.json")):
        log.warning(
            "This model has no Mistral tokenizer, so mistral-inference can't tokenize for it."
        )


def write_adapter(folder: Path, base: NativeModel, trained: Trained, dtype: torch.dtype) -> None:
    metadata = {_TRAINED_SCALING_KEY: str(trained.info.scaling)}
    trained = trained.at_scaling(_MISTRAL_SCALING)
    tensors = {name: lazy for name, lazy in trained.tensors.items() if parse_adapter_name(name)}
    for name, weight in trained.replacements(base.tensors).items():
        tensors[name] = rounded(name, weight, dtype)
    tensors = reorder_rope(tensors, base.args.head_dim, interleave=True)
    info = trained.info
    rank = trained.adapter(trained.adapted[0])["A"].shape[0]
    lora = {"enable": True, "rank": rank, "dropout": info.dropout, "scaling": info.scaling}
    write_json(folder / "params.json", params_for(base) | {"lora": lora})
    _write_tokenizer(folder, base, info, for_mistral=False)
    in_file = {_their_name(name): lazy.to(dtype) for name, lazy in tensors.items()}
    write_safetensors(folder / ADAPTER_FILE, in_file, as_metadata(base, trained) | metadata)


def serving_warning(base: BaseModel, plain_lora: bool) -> str | None:
    """Says why mistral-inference would get this run's adapter file wrong, if it would."""
    if plain_lora or base.files.format != "mistral" or not mistral_tokenizer_file(base.files):
        return None
    return (
        "mistral-inference can't apply DoRA, trained embeddings or quantisation. "
        "Serve the merged model."
    )


def check_rope(path: Path, base: NativeModel) -> None:
    """Refuses another rope_theta: only that tells a mistral-finetune adapter's v0.1 from v0.2."""
    theta = read_optional_json(path.with_name("params.json")).get("rope_theta")
    if theta not in (None, base.args.rope.theta):
        raise UserError(
            f"{path} was trained with rope_theta {theta}, "
            f"and {base.files.name} has {base.args.rope.theta}. "
            f"Give the model it was trained on, or set that value in {base.files.config}."
        )


def read_adapter(path: Path, head_dim: int | None) -> Trained:
    """Reads a lora.safetensors. Without `head_dim`, q and k rows stay in the file's order."""
    tensors = {_our_name(name): lazy for name, lazy in open_tensors(path).items()}
    refuse_quantized_tensors(tensors, str(path))
    if not Trained(tensors, AdapterInfo()).adapted:
        raise UserError(f"{path} holds no LoRA tensors. Give a checkpoint's {ADAPTER_FILE}.")
    info = read_info(path)
    if info is None:
        lora = read_optional_json(path.with_name("params.json")).get("lora") or {}
        info = AdapterInfo(scaling=lora.get("scaling"), dropout=lora.get("dropout", 0.0))
    if head_dim:
        tensors = reorder_rope(tensors, head_dim, interleave=False)
    trained = Trained(tensors, info, origin=path, provenance=provenance.in_file(path))
    if scaling := read_metadata(path).get(_TRAINED_SCALING_KEY):
        return trained.at_scaling(float(scaling))  # so that merge-lora's --scaling is the run's
    return trained


def projection_weights(tensors: Tensors) -> set[str]:
    """Names the projections of a bare weights file, which has no config to build a backbone."""
    suffixes = tuple(f".{kind}.weight" for kind in PROJECTIONS)
    return {name for name in tensors if name.endswith(suffixes)}
