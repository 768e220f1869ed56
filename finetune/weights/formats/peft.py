"""PEFT adapter folders, in and out."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.files import read_json, write_json
from finetune.weights.base import BaseModel
from finetune.weights.formats import peft_experts
from finetune.weights.formats.metadata import as_metadata, read_info
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.quantized.schemes import refuse_quantized_tensors
from finetune.weights.tensors import Lazy, Tensors, concatenated, open_tensors, write_safetensors
from model.names import adapter_name, module_of, weight_name

CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_SUFFIXES = {"A": "lora_A.weight", "B": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_REFUSED_KEYS = (
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


def _modules(base: BaseModel) -> dict[str, list[str]]:
    """PEFT's name for each module that can have an adapter, with ours that it stands for."""
    ours = [module_of(name) for name, shape in base.backbone.shapes.items() if len(shape) == 2]
    stacked = {projection for stack in base.stacks.values() for projection in stack}
    return base.adapter_layout.groups([module for module in ours if module not in stacked])


def _expert_wrappers(base: BaseModel, is_adapted: Callable[[str], bool]) -> dict[str, str]:
    wrappers: dict[str, str] = {}
    for module, stack in base.stacks.items():
        wrappers |= peft_experts.wrappers(module, list(filter(is_adapted, stack)))
    return wrappers


# Writing


def write_adapter(folder: Path, base: BaseModel, trained: Trained, dtype: torch.dtype) -> None:
    if not trained.adapted:
        raise UserError(
            f"{trained.origin} trained every weight, so it has no adapter. Use --format hf."
        )
    adapters = _their_adapters(base, trained)
    whole = trained.replacements(base.tensors)
    ties_tables = base.tied and base.embedding in whole
    if ties_tables:
        whole[base.head] = whole[base.embedding]

    config = _config(base, trained, adapters, whole)
    if ties_tables:
        config["ensure_weight_tying"] = True
    wrappers = _expert_wrappers(base, lambda module: bool(trained.adapter(module)))
    if wrappers:
        # PEFT refuses dropout there, which only matters to further training.
        config |= {"target_parameters": list(wrappers), "lora_dropout": 0.0}
    for module, wrapper in wrappers.items():
        adapters[wrapper] = peft_experts.to_peft(trained.adapter(module))
    write_json(folder / CONFIG_FILE, config)

    tensors = {}
    for module, adapter in adapters.items():
        for part, lazy in adapter.items():
            tensors[f"{module}.{_SUFFIXES[part]}"] = lazy
    for name, lazy in whole.items():
        tensors[base.adapter_layout.name(name)] = lazy
    in_file = {_PREFIX + name: lazy.to(dtype) for name, lazy in tensors.items()}
    write_safetensors(folder / ADAPTER_FILE, in_file, as_metadata(trained.info))


def _their_adapters(base: BaseModel, trained: Trained) -> dict[str, Tensors]:
    """By PEFT's name for the module, and then by part."""
    adapters = {}
    for theirs, ours in _modules(base).items():
        if not any(trained.adapter(module) for module in ours):
            continue
        if len(ours) == 1:
            adapters[theirs] = trained.adapter(ours[0])
        else:
            adapters[theirs] = _joined_adapter(base, trained, ours)
    return adapters


def _joined_adapter(base: BaseModel, trained: Trained, modules: list[str]) -> Tensors:
    """Adapters on q, k and v are one block-diagonal adapter on Falcon's joined projection."""
    adapted = [module for module in modules if trained.adapter(module)]
    a_parts = [trained.adapter(module)["A"] for module in adapted]
    rank = a_parts[0].shape[0] * len(adapted)
    dtype = a_parts[0].dtype

    b_parts = {}
    magnitudes = {}
    for module in modules:
        adapter = trained.adapter(module)
        weight = base.tensors[weight_name(module)]
        rows = weight.shape[0]
        if adapter:
            load_b = partial(_as_block, adapter["B"], adapted.index(module), len(adapted))
        else:
            load_b = partial(torch.zeros, (rows, rank), dtype=dtype)
        b_parts[module] = Lazy((rows, rank), dtype, load_b)
        # Under DoRA, a weight's own norms leave it as it is.
        own_norms = Lazy((rows,), dtype, partial(_row_norms, weight))
        magnitudes[module] = adapter.get("magnitude", own_norms)

    joined = {
        "A": concatenated(a_parts),
        "B": base.adapter_layout.join(b_parts),
    }
    if "magnitude" in trained.adapter(adapted[0]):
        joined["magnitude"] = base.adapter_layout.join(magnitudes)
    return joined


def _as_block(b: Lazy, index: int, count: int) -> Tensor:
    """With zeros in the columns of the other adapters, of which there are `count` in all."""
    rank = b.shape[1]
    before = index * rank
    after = (count - index - 1) * rank
    return F.pad(b.load(), (before, after))


def _row_norms(weight: Lazy) -> Tensor:
    return weight.load().float().norm(dim=1)


def _config(
    base: BaseModel, trained: Trained, adapters: dict[str, Tensors], whole: Tensors
) -> dict[str, Any]:
    scaling = trained.info.scaling
    assert scaling
    rank = trained.adapter(trained.adapted[0])["B"].shape[1]
    targets = set()
    other_ranks = {}
    for module, adapter in adapters.items():
        target = module.split(".")[-1]
        targets.add(target)
        own_rank = adapter["A"].shape[0]
        if own_rank != rank:
            other_ranks[target] = own_rank
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.files.name,
        "r": rank,
        "lora_alpha": _alpha(scaling, rank),
        "rank_pattern": other_ranks,
        "alpha_pattern": {target: _alpha(scaling, size) for target, size in other_ranks.items()},
        "lora_dropout": trained.info.dropout,
        "use_dora": any("magnitude" in adapter for adapter in adapters.values()),
        "target_modules": _target_modules(base, sorted(targets), list(adapters)),
        "fan_in_fan_out": any(weight_name(module) in base.transposed for module in adapters),
        "modules_to_save": sorted({_saved_module(base, name) for name in whole}) or None,
        "bias": "none",
        "inference_mode": True,
    }


def _alpha(scaling: float, rank: int) -> float:
    """A whole number, where only rounding keeps it from being one."""
    alpha = scaling * rank
    if math.isclose(alpha, round(alpha)):
        return round(alpha)
    return alpha


def _target_modules(base: BaseModel, targets: list[str], modules: list[str]) -> list[str] | str:
    if base.backbone_name == "transformers":
        # A bare name could also match a tower's, or be taken by PEFT for that of fused experts.
        return modules
    if base.wrapped:  # a bare q_proj would also match the vision tower's
        return rf".*language_model.*\.({'|'.join(targets)})"
    return targets


def _saved_module(base: BaseModel, ours: str) -> str:
    """PEFT matches a name's end. It knows tied tables by their last part, but a norm needs all."""
    module, _, _ = base.adapter_layout.name(ours).rpartition(".")
    if ours in (base.embedding, base.head):
        return module.split(".")[-1]
    return module


# Reading


def info_of(folder: Path) -> AdapterInfo:
    config = read_json(folder / CONFIG_FILE)
    open_tensors(folder / ADAPTER_FILE)  # raises if it is missing or damaged
    if saved := read_info(folder / ADAPTER_FILE):
        return saved
    refused = [key for key in _REFUSED_KEYS if config.get(key)]
    if str(config.get("init_lora_weights")).startswith(_INITS_THAT_CHANGE_THE_BASE):
        refused.append("init_lora_weights")
    is_lora = config.get("peft_type") == "LORA" and config.get("r") and config.get("lora_alpha")
    if refused or not is_lora:
        raise UserError(
            f"{folder / CONFIG_FILE}: only plain LoRA and DoRA are supported. "
            f"Use PEFT for {refused or 'it'}."
        )
    divisor = config["r"]
    if config.get("use_rslora"):
        divisor = math.sqrt(divisor)
    return AdapterInfo(
        base=config.get("base_model_name_or_path"),
        scaling=config["lora_alpha"] / divisor,
        dropout=config.get("lora_dropout", 0.0),
    )


def read_adapter(folder: Path, base: BaseModel) -> Trained:
    in_file = open_tensors(folder / ADAPTER_FILE)
    unclaimed = {name.removeprefix(_PREFIX): lazy for name, lazy in in_file.items()}
    refuse_quantized_tensors(in_file, str(folder))
    layout = base.adapter_layout
    tensors = _claim_adapters(base, unclaimed)
    tensors |= _claim_experts(base, unclaimed, targeted_parameters(folder))
    for name in base.tensors.keys() - base.transposed:
        if layout.name(name) in unclaimed:
            tensors[name] = unclaimed.pop(layout.name(name))
    if base.tied:
        head = unclaimed.pop(layout.name(base.head), None)
        if not _are_tied(tensors.get(base.embedding), head):
            raise UserError(
                f"{folder}: modules_to_save trained the embedding and the head apart, "
                f"and {base.files.name} ties them. Merge this adapter with PEFT."
            )
    if unclaimed:
        name = brief(next(iter(unclaimed)))
        raise UserError(
            f"{folder}: {name} does not fit {base.files.name}. Give the model it was trained on."
        )
    return Trained(tensors, info_of(folder), origin=folder)


def _claim_adapters(base: BaseModel, unclaimed: Tensors) -> Tensors:
    """Takes the adapters out of `unclaimed`, and returns them under our names."""
    tensors = {}
    for theirs, ours in _modules(base).items():
        for part, suffix in _SUFFIXES.items():
            lazy = unclaimed.pop(f"{theirs}.{suffix}", None)
            if lazy is None:
                continue
            # The modules of a joined projection share its A, and each has rows of the rest.
            is_split = len(ours) > 1 and part != "A"
            for module in ours:
                own = base.adapter_layout.split(lazy, module) if is_split else lazy
                tensors[adapter_name(module, part)] = own
    return tensors


def targeted_parameters(folder: Path) -> list[str]:
    return read_json(folder / CONFIG_FILE).get("target_parameters") or []


def _claim_experts(base: BaseModel, unclaimed: Tensors, targets: list[str]) -> Tensors:
    def is_adapted(module: str) -> bool:
        return any(f".{module}".endswith(f".{target}") for target in targets)

    tensors = {}
    for module, wrapper in _expert_wrappers(base, is_adapted).items():
        a = unclaimed.pop(f"{wrapper}.{_SUFFIXES['A']}", None)
        b = unclaimed.pop(f"{wrapper}.{_SUFFIXES['B']}", None)
        if a:
            tensors[adapter_name(module, "A")] = a
        if b:
            experts = base.backbone.expert_counts[module]
            tensors[adapter_name(module, "B")] = peft_experts.b_from_peft(b, experts)
    return tensors


def _are_tied(embedding: Lazy | None, head: Lazy | None) -> bool:
    """Whether an adapter saves neither table, or the same values for both."""
    if embedding is None or head is None:
        return embedding is None and head is None
    return torch.equal(head.load(), embedding.load())
