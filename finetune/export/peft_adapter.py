"""Writes PEFT adapter folders, and says what vLLM and SGLang need to load them."""

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.errors import UserError
from finetune.io.files import write_json
from finetune.weights import peft_layout
from finetune.weights.base import BaseModel
from finetune.weights.merge import Trained, merged_tensors
from finetune.weights.peft import ADAPTER_FILE, adaptable_modules, expert_wrappers, is_expert
from finetune.weights.peft_layout import (
    CONFIG_FILE,
    PREFIX,
    SUFFIXES,
    has_multimodal_hf_config,
    highest_rank_of,
    layout_of,
    read_config,
)
from finetune.weights.privacy import as_metadata, hub_base
from finetune.weights.rounding import rounded
from finetune.weights.tensors import Lazy, Tensors, concatenated, write_safetensors, zeros
from model.lora import adapter_name, module_of, parse_adapter_name, weight_name

_DORA_ON_EXPERTS = "PEFT can't load DoRA on experts, which transformers holds fused."
_EXPERT_PROJECTIONS = ("w1", "w2", "w3")
# vLLM computes each of these pairs as one projection.
_FUSED_BY_SERVERS = (("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"))
_MERGE = "Serve the merged model, from `finetune export --format hf`."
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# vLLM takes PEFT's fused experts as they are for these types, and with two flags for others.
_TAKE_FUSED_EXPERTS = ("gpt_oss", "qwen3_5_moe", "qwen3_vl_moe", "gemma4", "gemma4_text")


def require_adapter(trained: Trained) -> None:
    if not trained.adapted:
        raise UserError(f"{trained.origin} has no LoRA adapter to write. Use --format hf.")
    if has_dora_on_experts(trained.tensors):
        raise UserError(f"{_DORA_ON_EXPERTS} Use --format hf.")


def has_dora_on_experts(names: Iterable[str]) -> bool:
    return any(is_expert(name) and name.endswith(adapter_name("", "magnitude")) for name in names)


def write_adapter(folder: Path, base: BaseModel, trained: Trained, dtype: torch.dtype) -> None:
    require_adapter(trained)
    trained = _with_complete_groups(base, _with_embedding_merged(base, trained))
    adapters = _peft_adapters(base, trained)
    rows, token_indices = peft_layout.rows_to_peft(base, trained)
    # These began as the base's, so the nearest value in `dtype` would undo their training.
    rows = {name: rounded(name, lazy, dtype) for name, lazy in rows.items()}
    full: Tensors = {}
    wrapped: Tensors = {}  # another trainer's biases under an adapter, which PEFT's wrapper holds
    for name, lazy in trained.tensors.items():
        if name in base.tensors:
            group = wrapped if trained.adapter(name.rpartition(".")[0]) else full
            group[name] = rounded(name, lazy, dtype)
    ties_embeddings = base.tied and base.embedding in full
    if ties_embeddings:
        full[base.head] = full[base.embedding]

    config = _config(base, trained, adapters, full)
    if ties_embeddings:
        config["ensure_weight_tying"] = True
    if any(name.endswith(".bias") for name in wrapped):
        config["bias"] = "lora_only"
    if token_indices:
        config["trainable_token_indices"] = token_indices
    wrappers = expert_wrappers(base, lambda module: bool(trained.adapter(module)))
    if wrappers:
        config["target_parameters"] = list(wrappers)
    if wrappers or any(is_expert(module) for module in adapters):
        # PEFT refuses it there, and only further training would use it.
        config["lora_dropout"] = 0.0
    for module, wrapper in wrappers.items():
        adapters[wrapper] = peft_layout.to_peft(trained.adapter(module))
        module_rank = trained.adapter(module)["B"].shape[1]
        if module_rank != config["r"]:
            config["rank_pattern"][module] = module_rank
            config["alpha_pattern"][module] = _alpha(
                config["lora_alpha"] / config["r"], module_rank
            )
    write_json(folder / CONFIG_FILE, config)

    layout = layout_of(base)
    tensors = dict(rows)
    for module, adapter in adapters.items():
        for part, lazy in adapter.items():
            tensors[f"{base.adapter_keys.get(module, module)}.{SUFFIXES[part]}"] = lazy
    for name, lazy in full.items():
        tensors[layout.name(name)] = lazy
    for name, lazy in wrapped.items():
        module, _, kind = layout.name(name).rpartition(".")
        tensors[f"{module}.base_layer.{kind}"] = lazy
    in_file = {PREFIX + name: lazy.to(dtype) for name, lazy in tensors.items()}
    write_safetensors(folder / ADAPTER_FILE, in_file, as_metadata(base, trained))


def _with_embedding_merged(base: BaseModel, trained: Trained) -> Trained:
    """Replaces another trainer's adapter on the embedding by the merged embedding."""
    module = module_of(base.embedding)
    parts = {adapter_name(module, part) for part in trained.adapter(module)}
    if not parts:
        return trained
    embedding = merged_tensors(base.tensors, (), trained, torch.float32)[base.embedding]
    rest = {name: lazy for name, lazy in trained.tensors.items() if name not in parts}
    if not replace(trained, tensors=rest).adapted:
        raise UserError(f"{trained.origin} adapts only the embedding. Use --format hf.")
    return replace(trained, tensors=rest | {base.embedding: embedding})


def _group_of(base: BaseModel, module: str) -> list[str]:
    """Returns the modules that some program loads only if all of them have an adapter."""
    parent, _, kind = module.rpartition(".")
    if parent in base.stacks:
        return base.stacks[parent]
    groups: tuple[tuple[str, ...], ...] = _FUSED_BY_SERVERS
    if base.backbone_name == "native" and is_expert(module):
        groups = (_EXPERT_PROJECTIONS,)
    return [f"{parent}.{name}" for group in groups if kind in group for name in group]


def _with_complete_groups(base: BaseModel, trained: Trained) -> Trained:
    """Adds adapters of zeros, which change nothing.

    PEFT refuses an expert's gate without its up, and silently skips both without their down. vLLM
    fails on a part of a fused projection.
    """
    tensors = dict(trained.tensors)
    for module in trained.adapted:
        adapter = trained.adapter(module)
        rank = adapter["B"].shape[1]
        for sibling in _group_of(base, module):
            weight = base.tensors[weight_name(sibling)]
            rows, columns = weight.shape
            experts = base.backbone.expert_counts.get(sibling, 1)
            tensors.setdefault(adapter_name(sibling, "A"), zeros((experts * rank, columns)))
            tensors.setdefault(adapter_name(sibling, "B"), zeros((rows, rank)))
            if "magnitude" in adapter:  # a weight's own norms leave it as it is
                norms = Lazy((rows,), torch.float32, partial(_row_norms, weight))
                tensors.setdefault(adapter_name(sibling, "magnitude"), norms)
    return replace(trained, tensors=tensors)


def _peft_adapters(base: BaseModel, trained: Trained) -> dict[str, Tensors]:
    """Returns the adapters by PEFT's name for the module, and then by part."""
    adapters = {}
    for theirs, ours in adaptable_modules(base).items():
        if not any(trained.adapter(module) for module in ours):
            continue
        if len(ours) == 1:
            adapters[theirs] = trained.adapter(ours[0])
        else:
            adapters[theirs] = _fused_adapter(base, trained, ours)
    return adapters


def _fused_adapter(base: BaseModel, trained: Trained, modules: list[str]) -> Tensors:
    """Returns the adapters of q, k and v as one block-diagonal one, for Falcon's fused matrix."""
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
        base_norms = Lazy((rows,), dtype, partial(_row_norms, weight))
        magnitudes[module] = adapter.get("magnitude", base_norms)

    fused = {"A": concatenated(a_parts), "B": base.adapter_layout.fuse(b_parts)}
    if "magnitude" in trained.adapter(adapted[0]):
        fused["magnitude"] = base.adapter_layout.fuse(magnitudes)
    return fused


def _as_block(b: Lazy, index: int, count: int) -> Tensor:
    """Returns B as block `index` of `count`, with zeros in the other adapters' columns."""
    rank = b.shape[1]
    return F.pad(b.load(), (index * rank, (count - index - 1) * rank))


def _row_norms(weight: Lazy) -> Tensor:
    return weight.load().float().norm(dim=1)


def _config(
    base: BaseModel, trained: Trained, adapters: dict[str, Tensors], full: Tensors
) -> dict[str, Any]:
    scaling = trained.info.scaling
    assert scaling
    rank = trained.adapter(trained.adapted[0])["B"].shape[1]
    targets = set()
    other_ranks = {}
    for module, adapter in adapters.items():
        target = module.split(".")[-1]
        targets.add(target)
        module_rank = adapter["A"].shape[0]
        if module_rank != rank:
            other_ranks[target] = module_rank
    # A bare name could also match a tower's, or be taken by PEFT for that of fused experts. A
    # pattern would be shorter, but SGLang refuses one.
    is_multimodal = base.wrapped or has_multimodal_hf_config(base)
    needs_full_names = is_multimodal or base.backbone_name == "transformers"
    base_name, commit = hub_base(base, trained.provenance)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": commit,  # AutoPeftModel loads the base at this one
        "r": rank,
        "lora_alpha": _alpha(scaling, rank),
        "rank_pattern": other_ranks,
        "alpha_pattern": {target: _alpha(scaling, size) for target, size in other_ranks.items()},
        "lora_dropout": trained.info.dropout,
        "use_dora": any("magnitude" in adapter for adapter in adapters.values()),
        "target_modules": list(adapters) if needs_full_names else sorted(targets),
        "fan_in_fan_out": any(weight_name(module) in base.transposed for module in adapters),
        "modules_to_save": sorted({_saved_module(base, name) for name in full}) or None,
        "bias": "none",
        "inference_mode": True,
    }


def _alpha(scaling: float, rank: int) -> float:
    """Returns lora_alpha, as an integer where only rounding keeps it from being one."""
    alpha = scaling * rank
    if math.isclose(alpha, round(alpha)):
        return round(alpha)
    return alpha


def _saved_module(base: BaseModel, ours: str) -> str:
    """Returns a name for modules_to_save. PEFT knows tied embeddings only by their last part."""
    module, _, _ = layout_of(base).name(ours).rpartition(".")
    if ours in (base.embedding, base.head):
        return module.split(".")[-1]
    return module


def obstacle(base: BaseModel, trained: Collection[str]) -> str | None:
    """Says why servers can't load an adapter, if they can't. `trained` names its tensors."""
    parts = [parse_adapter_name(name) for name in trained]
    modules = {module for module, _ in filter(None, parts)}
    if has_dora_on_experts(trained):
        return f"{_DORA_ON_EXPERTS} So this run has no adapter that others load. {_MERGE}"
    if any(part == "magnitude" for _, part in filter(None, parts)):
        return f"vLLM and SGLang refuse DoRA. {_MERGE}"
    if base.backbone.has_tower:
        return f"vLLM and SGLang may leave out the vision tower's adapters. {_MERGE}"
    if None in parts or base.table_changes:
        return (
            "The adapter holds trained embeddings or other whole tensors. vLLM refuses it, and "
            f"SGLang leaves them out. {_MERGE}"
        )
    adapted_stacks = [stack for stack in base.stacks.values() if modules.intersection(stack)]
    if any(not stack[0].endswith("gate_up_proj") for stack in adapted_stacks):
        return (
            "vLLM loads an adapter on fused experts only if they have a gate projection, and these "
            f"have none. Leave the experts out of lora.targets. Or: {_MERGE}"
        )
    return None


def vllm_flags(base: BaseModel, files: Path, adapter: Path) -> list[str]:
    """Returns what follows `vllm serve BASE`. We wrote `files`, which is served from `adapter`."""
    config = read_config(files)
    rank = highest_rank_of(config)
    limit = next((limit for limit in _VLLM_RANKS if limit >= rank), rank)
    flags = ["--enable-lora", "--max-lora-rank", str(limit)]
    is_on_fused_experts = any(is_expert(name) for name in config.get("target_parameters", []))
    if is_on_fused_experts and base.config.get("model_type") not in _TAKE_FUSED_EXPERTS:
        module = json.dumps({"name": "tuned", "path": str(adapter), "is_3d_lora_weight": True})
        return [*flags, "--enable-mixed-moe-lora-format", "--lora-modules", module]
    return [*flags, "--lora-modules", f"tuned={adapter}"]
