"""Mistral's format: models out, and adapters in and out."""

import json
from dataclasses import asdict
from pathlib import Path

import torch

from finetune.errors import UserError, log
from finetune.files import read_json, write_json
from finetune.tokenizer.files import copy_tokenizer, mistral_tokenizer_file
from finetune.weights.base import BaseModel
from finetune.weights.layout import reorder_rope
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.native import NativeModel
from finetune.weights.params import params_of
from finetune.weights.tensors import Tensors, open_tensors, read_metadata, write_safetensors
from model.names import parse_adapter_name
from model.native.projections import PROJECTIONS

ADAPTER_FILE = "lora.safetensors"
_SUFFIXES = {
    ".lora.A": ".lora_A.weight",
    ".lora.B": ".lora_B.weight",
    ".lora.magnitude": ".lora_magnitude",
}


def _renamed(tensors: Tensors, suffixes: dict[str, str]) -> Tensors:
    def rename(name: str) -> str:
        return next(
            (name.removesuffix(old) + new for old, new in suffixes.items() if name.endswith(old)),
            name,
        )

    return {rename(name): lazy for name, lazy in tensors.items()}


def params_for(base: NativeModel) -> dict[str, object]:
    if base.files.format == "hf":
        return params_of(base.args)
    params = {name: value for name, value in base.config.items() if name != "lora"}
    return params | {"rope_theta": base.args.rope.theta, "vocab_size": base.args.vocab_size}


def file_tensors(base: NativeModel, tensors: Tensors) -> Tensors:
    if base.files.format == "hf":  # params.json won't say that they were tied
        tensors = {"output.weight": tensors["tok_embeddings.weight"]} | tensors
    vision = base.stored.vision if base.files.format == "mistral" else {}
    return reorder_rope(tensors, base.args.head_dim, interleave=True) | vision


def write_model(folder: Path, base: NativeModel, tensors: Tensors, template: str | None) -> None:
    write_json(folder / "params.json", params_for(base))
    copy_tokenizer(base.files, folder, template, for_mistral=True)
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
    tensors = {name: lazy for name, lazy in trained.tensors.items() if parse_adapter_name(name)}
    tensors = reorder_rope(
        tensors | trained.replacements(base.tensors), base.args.head_dim, interleave=True
    )
    info = trained.info
    rank = trained.adapter(trained.adapted[0])["A"].shape[0]
    lora = {"enable": True, "rank": rank, "dropout": info.dropout, "scaling": info.scaling}
    write_json(folder / "params.json", params_for(base) | {"lora": lora})
    copy_tokenizer(base.files, folder, info.chat_template)
    tensors = {name: lazy.to(dtype) for name, lazy in _renamed(tensors, _SUFFIXES).items()}
    write_safetensors(folder / ADAPTER_FILE, tensors, {"shardtune": json.dumps(asdict(info))})


def serving_warning(base: BaseModel, scaling: float, plain_lora: bool) -> str | None:
    """Why mistral-inference would get this run's adapter file wrong, if it would."""
    if base.files.format != "mistral" or not mistral_tokenizer_file(base.files):
        return None
    if not plain_lora:
        return "mistral-inference can't apply DoRA, trained embeddings or quantisation. Serve the merged model."
    if scaling != 2:
        return (
            f"mistral-inference applies every adapter with a scaling of 2, and this one's is {scaling:g}. "
            f"Serve the merged model, or call load_lora(path, scaling={scaling:g})."
        )
    return None


def read_info(path: Path) -> AdapterInfo | None:
    saved = read_metadata(path).get("shardtune")
    return AdapterInfo(**json.loads(saved)) if saved else None


def check_rope(path: Path, base: NativeModel) -> None:
    """mistral-finetune's adapters don't name their base, and only this tells Mistral 7B v0.1 from v0.2."""
    params = path.with_name("params.json")
    theta = read_json(params).get("rope_theta") if params.exists() else None
    if theta not in (None, base.args.rope.theta):
        raise UserError(
            f"{path} was trained with rope_theta {theta}, and {base.files.name} has {base.args.rope.theta}. "
            f"Give the model it was trained on, or set that value in {base.files.config}."
        )


def read_adapter(path: Path, head_dim: int | None) -> Trained:
    """Without `head_dim`, q and k rows stay in the file's order."""
    tensors = _renamed(open_tensors(path), {theirs: ours for ours, theirs in _SUFFIXES.items()})
    if not any(name.endswith(".lora.A") for name in tensors):
        raise UserError(f"{path} holds no LoRA tensors. Give a checkpoint's {ADAPTER_FILE}.")
    info, params = read_info(path), path.with_name("params.json")
    if info is None:
        lora = (read_json(params).get("lora") if params.exists() else None) or {}
        info = AdapterInfo(scaling=lora.get("scaling"), dropout=lora.get("dropout", 0.0))
    return Trained(
        reorder_rope(tensors, head_dim, interleave=False) if head_dim else tensors, info, path
    )


def projection_weights(tensors: Tensors) -> set[str]:
    """For a bare weights file, which has no params.json to build a backbone from."""
    suffixes = tuple(f".{kind}.weight" for kind in PROJECTIONS)
    return {name for name in tensors if name.endswith(suffixes)}
