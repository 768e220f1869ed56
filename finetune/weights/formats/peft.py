"""PEFT adapter folders, in and out."""

import json
import math
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.files import read_json, write_json
from finetune.weights.base import BaseModel
from finetune.weights.formats.mistral import read_info
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.tensors import Lazy, Tensors, open_tensors, write_safetensors

CONFIG_FILE, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_SUFFIXES = {"A": "lora_A.weight", "B": "lora_B.weight", "magnitude": "lora_magnitude_vector"}


def _modules(base: BaseModel) -> dict[str, list[str]]:
    weights = [
        name.removesuffix(".weight")
        for name, shape in base.backbone.shapes.items()
        if len(shape) == 2
    ]
    return base.adapter_layout.groups(weights)


def _shifted(b: Lazy, index: int, count: int) -> Tensor:
    rank = b.shape[1]
    return torch.nn.functional.pad(b.load(), (index * rank, (count - index - 1) * rank))


def _row_norms(weight: Lazy) -> Tensor:
    return weight.load().float().norm(dim=1)


def _joined_adapter(base: BaseModel, trained: Trained, modules: list[str]) -> Tensors:
    """Separate adapters on q, k and v are one block-diagonal adapter on Falcon's joined projection."""
    adapters = {module: trained.adapter(module) for module in modules if trained.adapter(module)}
    first = next(iter(adapters.values()))
    rank, dtype = first["A"].shape[0] * len(adapters), first["A"].dtype
    rows: dict[str, Tensors] = {"B": {}, "magnitude": {}}
    for module in modules:
        weight, adapter = base.tensors[f"{module}.weight"], adapters.get(module)
        shape = (weight.shape[0], rank)
        if adapter:
            load = partial(_shifted, adapter["B"], list(adapters).index(module), len(adapters))
        rows["B"][module] = Lazy(
            shape, dtype, load if adapter else partial(torch.zeros, shape, dtype=dtype)
        )
        rows["magnitude"][module] = (adapter or {}).get("magnitude") or Lazy(
            shape[:1], dtype, partial(_row_norms, weight)
        )
    a = first["A"].map(
        lambda _: torch.cat([parts["A"].load() for parts in adapters.values()]),
        (rank, base.backbone.dim),
    )
    return {"A": a} | {part: base.adapter_layout.join(rows[part]) for part in rows if part in first}


def write_adapter(folder: Path, base: BaseModel, trained: Trained, dtype: torch.dtype) -> None:
    if not trained.adapted:
        raise UserError(
            f"{trained.origin} trained every weight, so it has no adapter. Use --format hf."
        )
    layout, info = base.adapter_layout, trained.info
    assert info.scaling
    rank = trained.adapter(trained.adapted[0])["A"].shape[0]
    tensors, targets, ranks = Tensors(), set(), {}
    for theirs, ours in _modules(base).items():
        if any(trained.adapter(module) for module in ours):
            adapter = (
                trained.adapter(ours[0]) if len(ours) == 1 else _joined_adapter(base, trained, ours)
            )
            tensors |= {f"{theirs}.{_SUFFIXES[part]}": lazy for part, lazy in adapter.items()}
            targets.add(theirs.rpartition(".")[2])
            if adapter["A"].shape[0] != rank:
                ranks[theirs.rpartition(".")[2]] = adapter["A"].shape[0]
    whole = trained.replacements(base.tensors)
    tied = base.tied and base.embedding in whole
    whole |= {base.head: whole[base.embedding]} if tied else {}
    tensors |= {layout.name(name): lazy for name, lazy in whole.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.files.name,
        "r": rank,
        "lora_alpha": _tidy(info.scaling * rank),
        "rank_pattern": ranks,
        "alpha_pattern": {name: _tidy(info.scaling * size) for name, size in ranks.items()},
        "lora_dropout": info.dropout,
        "use_dora": any(name.endswith(".magnitude") for name in trained.tensors),
        # A bare q_proj would also match the vision tower's.
        "target_modules": rf".*language_model.*\.({'|'.join(sorted(targets))})"
        if base.wrapped
        else sorted(targets),
        "modules_to_save": sorted({_saved_module(base, name) for name in whole}) or None,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG_FILE, config | ({"ensure_weight_tying": True} if tied else {}))
    tensors = {_PREFIX + name: lazy.to(dtype) for name, lazy in tensors.items()}
    write_safetensors(folder / ADAPTER_FILE, tensors, {"shardtune": json.dumps(asdict(info))})


def _saved_module(base: BaseModel, ours: str) -> str:
    """PEFT matches the end of a name. It knows tied tables by their last part, but a norm needs all of it."""
    theirs = base.adapter_layout.name(ours)
    return (
        theirs.split(".")[-2] if ours in (base.embedding, base.head) else theirs.rpartition(".")[0]
    )


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha)) else alpha


def info_of(folder: Path) -> AdapterInfo:
    config = read_json(folder / CONFIG_FILE)
    open_tensors(folder / ADAPTER_FILE)
    if saved := read_info(folder / ADAPTER_FILE):
        return saved
    unusual = (
        "rank_pattern",
        "alpha_pattern",
        "fan_in_fan_out",
        "layer_replication",
        "alora_invocation_tokens",
    )
    refused = [name for name in unusual if config.get(name)]
    if re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights"))):
        refused.append("init_lora_weights")  # these change the base itself
    if (
        config.get("peft_type") != "LORA"
        or not config.get("r")
        or not config.get("lora_alpha")
        or refused
    ):
        raise UserError(
            f"{folder / CONFIG_FILE}: only plain LoRA and DoRA are supported. Use PEFT for {refused or 'it'}."
        )
    scaling = config["lora_alpha"] / (
        math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]
    )
    return AdapterInfo(
        config.get("base_model_name_or_path"),
        scaling=scaling,
        dropout=config.get("lora_dropout", 0.0),
    )


def read_adapter(folder: Path, base: BaseModel) -> Trained:
    found = {
        name.removeprefix(_PREFIX): lazy
        for name, lazy in open_tensors(folder / ADAPTER_FILE).items()
    }
    layout, tensors = base.adapter_layout, Tensors()
    for theirs, ours in _modules(base).items():
        for part, suffix in _SUFFIXES.items():
            if lazy := found.pop(f"{theirs}.{suffix}", None):
                joined = len(ours) > 1 and part != "A"
                tensors |= {
                    f"{module}.lora.{part}": layout.split(lazy, module) if joined else lazy
                    for module in ours
                }
    tensors |= {
        name: found.pop(layout.name(name)) for name in base.tensors if layout.name(name) in found
    }
    table, head = tensors.get(base.embedding), found.get(layout.name(base.head))
    if base.tied and (table or head):
        if not (table and head and torch.equal(head.load(), table.load())):
            raise UserError(
                f"{folder}: modules_to_save trained the embedding and the head apart, and {base.files.name} ties "
                "them. Merge this adapter with PEFT."
            )
        del found[layout.name(base.head)]
    if found:
        name = brief(next(iter(found)))
        raise UserError(
            f"{folder}: {name} does not fit {base.files.name}. Give the model it was trained on."
        )
    return Trained(tensors, info_of(folder), folder)
