"""What vLLM and SGLang can't load of an adapter, and what vLLM needs to load the rest."""

import json
from collections.abc import Collection
from pathlib import Path

from finetune.weights.base import BaseModel
from finetune.weights.formats.peft import is_expert
from finetune.weights.formats.peft_config import highest_rank_of, read_config
from finetune.weights.formats.peft_writing import DORA_ON_EXPERTS, has_dora_on_experts
from model.names import parse_adapter_name

_MERGE = "Serve the merged model, from `finetune export --format hf`."
_VLLMS_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# vLLM takes PEFT's fused experts as they are for these types, and with two flags for others.
_TAKE_FUSED_EXPERTS = ("gpt_oss", "qwen3_5_moe", "qwen3_vl_moe", "gemma4", "gemma4_text")


def obstacle(base: BaseModel, trained: Collection[str]) -> str | None:
    """Says why servers can't load an adapter, if they can't. `trained` names its tensors."""
    parts = [parse_adapter_name(name) for name in trained]
    modules = {module for module, _ in filter(None, parts)}
    if has_dora_on_experts(trained):
        return f"{DORA_ON_EXPERTS} So this run has no adapter that others load. {_MERGE}"
    if any(part == "magnitude" for _, part in filter(None, parts)):
        return f"vLLM and SGLang refuse DoRA. {_MERGE}"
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
    limit = next((limit for limit in _VLLMS_RANKS if limit >= rank), rank)
    flags = ["--enable-lora", "--max-lora-rank", str(limit)]
    is_on_fused_experts = any(is_expert(name) for name in config.get("target_parameters", []))
    if is_on_fused_experts and base.config.get("model_type") not in _TAKE_FUSED_EXPERTS:
        module = json.dumps({"name": "tuned", "path": str(adapter), "is_3d_lora_weight": True})
        return [*flags, "--enable-mixed-moe-lora-format", "--lora-modules", module]
    return [*flags, "--lora-modules", f"tuned={adapter}"]
