"""Names the feature of another trainer's PEFT adapter that we can't apply."""

import math
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief
from finetune.weights.base import BaseModel
from finetune.weights.tensors import Tensors

_REFUSED_KEYS = ("layer_replication", "alora_invocation_tokens", "lora_bias")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")
_TOWERS = ("vision", "visual", "audio", "multi_modal_projector")
_WITH_PEFT = "Merge this adapter with PEFT."


def scaling_of(config: dict[str, Any], path: Path) -> float:
    """Refuses a config that is more than LoRA or DoRA with one scaling."""
    refused = [key for key in _REFUSED_KEYS if config.get(key)]
    if str(config.get("init_lora_weights")).startswith(_INITS_THAT_CHANGE_THE_BASE):
        refused.append("init_lora_weights")
    is_lora = config.get("peft_type") == "LORA" and config.get("r") and config.get("lora_alpha")
    if is_lora and not _has_one_scaling(config):
        refused += [key for key in ("rank_pattern", "alpha_pattern") if config.get(key)]
    if refused or not is_lora:
        raise UserError(
            f"{path}: only plain LoRA and DoRA are supported. Use PEFT for {refused or 'it'}."
        )
    return _scaling(config, config["r"], config["lora_alpha"])


def _scaling(config: dict[str, Any], rank: int, alpha: float) -> float:
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _has_one_scaling(config: dict[str, Any]) -> bool:
    """PEFT doubles both the rank and alpha of experts whose gate and up it fuses."""
    ranks = config.get("rank_pattern") or {}
    alphas = config.get("alpha_pattern") or {}
    usual = _scaling(config, config["r"], config["lora_alpha"])
    for pattern in ranks.keys() | alphas.keys():
        own = _scaling(
            config, ranks.get(pattern, config["r"]), alphas.get(pattern, config["lora_alpha"])
        )
        if not math.isclose(own, usual):
            return False
    return True


def refuse_unclaimed(folder: Path, base: BaseModel, unclaimed: Tensors) -> None:
    """Adapters on a tower that saw no image still have their B at zero, and change nothing."""
    in_towers = [key for key in unclaimed if any(word in key for word in _TOWERS)]
    for key in in_towers:
        is_a = ".lora_A." in key or key.endswith(".lora_embedding_B")
        is_b = ".lora_B." in key or key.endswith(".lora_embedding_A")
        is_magnitude = key.endswith(".lora_magnitude_vector")  # it has no gradient unless B has
        if not (is_a or is_magnitude or (is_b and not unclaimed[key].load().any())):
            raise UserError(
                f"{folder} also trained a vision or audio tower ({brief(key)}), and only a "
                f"language model's adapters are supported. {_WITH_PEFT}"
            )
    others = sorted(unclaimed.keys() - set(in_towers))
    if not others:
        return
    key = others[0]
    if base.stacks and ".experts.0." in key:
        raise UserError(
            f"{folder} has an adapter for each expert apart ({brief(key)}), and the transformers "
            f"backbone holds them fused. {_WITH_PEFT}"
        )
    raise UserError(
        f"{folder}: {brief(key)} does not fit {base.files.name}. Give the model it was trained on."
    )
