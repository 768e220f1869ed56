"""How PEFT names, configures and stores an adapter, for projections, experts and embeddings.

A `claim_` function removes the tensors that it understands from `unclaimed`, which has PEFT's
names, and returns them under the backbone's.
"""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.io.files import read_json
from finetune.weights.base import BaseModel, read_optional_json
from finetune.weights.families import WRAPPERS, FileLayout, HfLayout
from finetune.weights.merge import Trained
from finetune.weights.tensors import Lazy, Tensors, times, with_rows
from model.lora import adapter_name, embedding_of_rows, module_of, weight_name

PREFIX = "base_model.model."
SUFFIXES = {"A": "lora_A.weight", "B": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_WRAPPED = "model.language_model."
# Where a language model's modules lie: in a wrapper, in one before transformers 4.52, and alone.
_LANGUAGE_PREFIXES = (_WRAPPED, "language_model.model.", "model.")
CONFIG_FILE = "adapter_config.json"
_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces the rows
# The other initialisations change the base, or what the adapter computes.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_PLAIN_SWITCHES = ("use_dora", "use_rslora", "eva_config", "runtime_config")
_OTHER_VARIANTS = ("layer_replication", "alora_invocation_tokens", "lora_bias")
# No merged weights can express these. XLORA and megatron_config would also load what they name.
_UNMERGEABLE_KINDS = (
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT"),
    *("CPT", "CARTRIDGE", "POLY", "XLORA"),
)
_UNMERGEABLE_KEYS = ("alora_invocation_tokens", "arrow_config", "megatron_config")
# What each part of a fused projection is called in a model whose experts are modules.
_UNFUSED_NAMES = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj", "w2"),),
}


def has_multimodal_hf_config(base: BaseModel) -> bool:
    """Says whether the base is in Mistral's files, beside which PEFT finds a multimodal model."""
    if base.files.format != "mistral":
        return False
    return read_optional_json(base.files.folder / "config.json").get("model_type") in WRAPPERS


def layout_of(base: BaseModel) -> FileLayout:
    layout = base.adapter_layout
    if isinstance(layout, HfLayout) and has_multimodal_hf_config(base):
        return replace(layout, prefix=_WRAPPED)
    return layout


def resolve_key(key: str, modules: set[str], base: BaseModel) -> str:
    """Returns an adapter's key as it would be on this model. `modules` has PEFT's names."""
    key = key.removeprefix(PREFIX)
    # PEFT sometimes saves a layer's own tensors, from inside its wrapper.
    for kind in ("weight", "bias"):
        for wrapper in (".token_adapter.base_layer", ".base_layer", ".modules_to_save"):
            if key.endswith(f"{wrapper}.{kind}"):
                key = key.removesuffix(f"{wrapper}.{kind}") + f".{kind}"
    candidates = [key, key.removeprefix("language_model."), base.renamed(key)]
    for old in filter(key.startswith, _LANGUAGE_PREFIXES):
        candidates += [new + key.removeprefix(old) for new in _LANGUAGE_PREFIXES]
    for candidate in candidates:
        parts = candidate.split(".")
        if any(".".join(parts[:length]) in modules for length in range(1, len(parts))):
            return candidate
    return key


def read_config(folder: Path) -> dict[str, Any]:
    """Reads adapter_config.json. Refuses an adapter that is not PEFT's, or can't be merged."""
    path = folder / CONFIG_FILE
    config = read_json(path)
    if "peft_type" not in config and "lora_parameters" in config:
        raise UserError(
            f"{folder} is an adapter of mlx-lm, which PEFT does not load either. Merge it with "
            "`mlx_lm.fuse --dequantize`, and give that folder as the model."
        )
    kind = config.get("peft_type")
    if not isinstance(kind, str):
        raise UserError(f"{path} has no peft_type. Give an adapter that PEFT saved.")
    causes = [key for key in _UNMERGEABLE_KEYS if config.get(key)]
    if kind in _UNMERGEABLE_KINDS or causes:
        raise UserError(
            f"{path}: an adapter with {brief(causes[0] if causes else f'peft_type {kind}')} "
            "can't be merged into the model's weights. Run it with PEFT itself."
        )
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise UserError(
            f"{path}: task_type is {brief(config['task_type'])}, and only an adapter for "
            "CAUSAL_LM writes text. Run it with PEFT itself."
        )
    return config


def beyond_plain_lora(config: dict[str, Any]) -> str | None:
    """Returns the setting that makes it more than LoRA or DoRA, also if a later PEFT adds it."""
    if config["peft_type"] != "LORA":
        return f"peft_type {brief(config['peft_type'])}"
    if config.get("init_lora_weights") not in _PLAIN_INITS:
        return f"init_lora_weights {brief(config['init_lora_weights'])}"
    for key, value in config.items():
        is_switch = key.startswith("use_") or key.endswith("_config") or key in _OTHER_VARIANTS
        if value and is_switch and key not in _PLAIN_SWITCHES:
            return brief(key)
    return None


def _setting(config: dict[str, Any], key: str, pattern_key: str, module: str) -> Any:
    """Returns the value of the first pattern that matches the end of the module's name."""
    for pattern, value in (config.get(pattern_key) or {}).items():
        try:
            is_match = re.compile(rf"(.*\.)?({pattern})").fullmatch
        except re.error as error:
            raise UserError(f"{CONFIG_FILE}: {pattern_key} is broken ({error}).") from error
        # A router is adapted as a parameter, whose name ends in .weight.
        if module and (is_match(module) or is_match(f"{module}.weight")):
            return value
    return config.get(key, 8)  # PEFT's default for both


def rank_of(config: dict[str, Any], module: str = "") -> int:
    """Returns the rank of a module, given PEFT's name for it, or else the default rank."""
    return _setting(config, "r", "rank_pattern", module)


def highest_rank_of(config: dict[str, Any]) -> int:
    return max([rank_of(config), *(config.get("rank_pattern") or {}).values()])


def scaling_of(config: dict[str, Any], module: str = "") -> float:
    rank = rank_of(config, module)
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    if not all(isinstance(value, int | float) and value > 0 for value in (rank, alpha)):
        raise UserError(f"{CONFIG_FILE}: r and lora_alpha should be positive numbers.")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def to_peft(adapter: Tensors) -> Tensors:
    """Returns an adapter on fused experts with PEFT's B: (out, rank x experts), expert fastest."""
    rows, rank = adapter["B"].shape
    experts = adapter["A"].shape[0] // rank

    def reorder(b: Tensor) -> Tensor:
        return b.unflatten(0, (experts, -1)).permute(1, 2, 0).flatten(1)

    b = adapter["B"].map(reorder, (rows // experts, rank * experts))
    return {"A": adapter["A"], "B": b}


def from_peft(base: BaseModel, module: str, a: Lazy, b: Lazy, is_old: bool) -> Tensors:
    """Returns our A, (experts x rank, in), and our B, (experts x out, rank).

    `is_old` says that a PEFT before 0.19 wrote them.
    """
    experts = base.backbone.expert_counts[module]
    rows, columns = b.shape

    def reorder(b: Tensor) -> Tensor:
        return b.unflatten(1, (-1, experts)).permute(2, 0, 1).flatten(0, 1)

    b = b.map(reorder, (experts * rows, columns // experts))
    if not _has_factors_swapped(base, module, a, is_old):
        return {"A": a, "B": b}
    rank = b.shape[1]

    def transposed(factor: Tensor) -> Tensor:
        return factor.unflatten(0, (experts, -1)).mT.flatten(0, 1)

    return {
        "A": b.map(transposed, (experts * rank, rows)),
        "B": a.map(transposed, (experts * a.shape[1], rank)),
    }


def _has_factors_swapped(base: BaseModel, module: str, a: Lazy, is_old: bool) -> bool:
    """Detects PEFT before 0.19, which took all fused experts for gpt-oss's (experts, in, out)."""
    rows, inputs = base.backbone.shapes[weight_name(module)]
    outputs = rows // base.backbone.expert_counts[module]
    if inputs != outputs:
        return a.shape[1] == outputs
    return is_old and weight_name(module) not in base.transposed


def claim_each_expert(
    base: BaseModel, module: str, unclaimed: Tensors, config: dict[str, Any]
) -> Tensors:
    """Claims the adapters of a fused projection's separate experts, and returns them as one.

    The adapters of a gate and an up projection become the two blocks of one of twice the rank.
    """
    parent, _, kind = module.rpartition(".")
    experts = base.backbone.expert_counts[module]
    parts = _UNFUSED_NAMES.get(kind, ())
    found: dict[tuple[int, int], tuple[Lazy, Lazy]] = {}
    for expert in range(experts):
        for block, names in enumerate(parts):
            for unfused in (f"{parent}.{expert}.{name}" for name in names):
                keys = [f"{unfused}.{SUFFIXES[part]}" for part in "AB"]
                if all(key in unclaimed for key in keys):
                    a, b = map(unclaimed.pop, keys)
                    factor = scaling_of(config, unfused) / scaling_of(config, module)
                    found[expert, block] = a, times(b, factor)
    if not found:
        return {}
    rows, inputs = base.backbone.shapes[weight_name(module)]
    outputs = rows // experts // len(parts)
    rank = max(a.shape[0] for a, _ in found.values())
    if any((a.shape[1], *b.shape) != (inputs, outputs, a.shape[0]) for a, b in found.values()):
        raise UserError(
            f"The adapters of the experts in {brief(parent)} do not fit {base.files.name}. "
            "Give the model they were trained on."
        )

    def load_a() -> Tensor:
        fused = torch.zeros(experts, len(parts), rank, inputs)
        for (expert, block), (a, _) in found.items():
            fused[expert, block, : a.shape[0]] = a.load()
        return fused.flatten(0, 2)

    def load_b() -> Tensor:
        fused = torch.zeros(experts, len(parts), outputs, len(parts), rank)
        for (expert, block), (_, b) in found.items():
            fused[expert, block, :, block, : b.shape[1]] = b.load()
        return fused.view(rows, -1)

    fused_rank = len(parts) * rank
    return {
        "A": Lazy((experts * fused_rank, inputs), torch.float32, load_a),
        "B": Lazy((rows, fused_rank), torch.float32, load_b),
    }


def rows_to_peft(base: BaseModel, trained: Trained) -> tuple[Tensors, dict[str, list[int]]]:
    """Returns PEFT's tensors and trainable_token_indices for the trained embedding rows."""
    layout = layout_of(base)
    tensors = {}
    indices = {}
    for name, rows in trained.tensors.items():
        if weight := embedding_of_rows(name):
            module = module_of(layout.name(weight))
            tensors[f"{module}.{_ROWS}"] = rows
            indices[module] = list(trained.rows)
    return tensors, indices


def _are_equal(first: Lazy | None, second: Lazy | None) -> bool:
    if first is None or second is None:
        return first is None and second is None
    return torch.equal(first.load(), second.load())


def _indices_of(module: str, config: dict[str, Any]) -> list[int]:
    """Returns a module's trainable_token_indices. A bare list is the embedding's."""
    listed = config.get("trainable_token_indices") or []
    if isinstance(listed, list):
        return listed
    last = module.split(".")[-1]
    return next((indices for name, indices in listed.items() if name.split(".")[-1] == last), [])


def _claim_embedding(module: str, unclaimed: Tensors) -> Tensors:
    """Claims the embedding's or the head's tensors, by part: an adapter's, "full" and "rows"."""
    keys = SUFFIXES | {"full": "weight", "rows": _ROWS}
    parts = {}
    for part, suffix in keys.items():
        if lazy := unclaimed.pop(f"{module}.{suffix}", None):
            parts[part] = lazy
    # An embedding's adapter is that of the transposed matrix.
    for part, suffix in (("B", "lora_embedding_A"), ("A", "lora_embedding_B")):
        if lazy := unclaimed.pop(f"{module}.{suffix}", None):
            parts[part] = lazy.map(torch.t, lazy.shape[::-1])
    return parts


def _embedding_modules(base: BaseModel) -> dict[str, str]:
    """Maps the embedding's and the head's weight to PEFT's name for its module."""
    layout = layout_of(base)
    return {name: module_of(layout.name(name)) for name in (base.embedding, base.head)}


def is_in_modules_to_save(base: BaseModel, config: dict[str, Any]) -> bool:
    """Says whether PEFT trained the embedding or the head in full."""
    endings = tuple(config.get("modules_to_save") or ())
    return any(module.endswith(endings) for module in _embedding_modules(base).values())


def embedding_changes(base: BaseModel, config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Returns the vocab_size and tie_word_embeddings of the adapted model, where they differ."""
    modules = _embedding_modules(base).values()
    embedding, head = (_claim_embedding(module, dict(tensors)) for module in modules)
    changes: dict[str, Any] = {}
    full = embedding.get("full") or head.get("full")
    size, width = base.backbone.vocab_size, base.backbone.dim
    if full and full.shape[1:] == (width,) and full.shape[0] != size:
        changes["vocab_size"] = full.shape[0]
    compared = ["A", "B"]
    if is_in_modules_to_save(base, config) or ("full" in embedding and "full" in head):
        compared.append("full")
    if "rows" in head:
        compared.append("rows")
    if base.tied and not all(_are_equal(embedding.get(part), head.get(part)) for part in compared):
        changes["tie_word_embeddings"] = False
    return changes


def claim_embeddings(
    folder: Path, base: BaseModel, config: dict[str, Any], unclaimed: Tensors, is_ours: bool
) -> Tensors:
    """Claims the tensors of the embedding and the head."""
    modules = _embedding_modules(base)
    found = {name: _claim_embedding(module, unclaimed) for name, module in modules.items()}
    if magnitude := found[base.embedding].pop("magnitude", None):  # of columns, and not of rows
        unclaimed[f"{modules[base.embedding]}.{SUFFIXES['magnitude']}"] = magnitude
    if base.tied:
        found = {base.embedding: found[base.head] | found[base.embedding]}

    tensors = {}
    for name, parts in found.items():
        full = parts.pop("full", None)
        rows = parts.pop("rows", None)
        is_only_a_copy = full and parts and _are_equal(full, base.tensors[name].to(full.dtype))
        if is_only_a_copy:  # PEFT saves the matrix beside its adapter
            full = None
        if rows and is_ours:
            tensors[f"{module_of(name)}.rows.weight"] = rows
        elif rows:
            indices = _indices_of(modules[name], config)
            before = full or base.tensors[name]
            fits = rows.shape == (len(indices), before.shape[1])
            if not fits or not all(0 <= index < before.shape[0] for index in indices):
                raise UserError(
                    f"{folder}: trainable_token_indices does not fit {base.files.name}. "
                    "Give the model it was trained on."
                )
            full = with_rows(before, rows.to(torch.float32), indices)
        if full:
            tensors[name] = full
        tensors |= {adapter_name(module_of(name), part): lazy for part, lazy in parts.items()}
    return tensors
