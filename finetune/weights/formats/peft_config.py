"""Reads a PEFT adapter's config: whether it is plain LoRA, and each module's scaling."""

import math
import re
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief
from finetune.files import read_json

CONFIG_FILE = "adapter_config.json"

# The other initialisations change the base, or the adapter's arithmetic.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_PLAIN_SWITCHES = ("use_dora", "use_rslora", "eva_config", "runtime_config")
_OTHER_VARIANTS = ("layer_replication", "alora_invocation_tokens", "lora_bias")
# No weights can stand for these. XLORA and megatron_config would also load what they name.
_UNMERGEABLE_KINDS = (
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT"),
    *("CPT", "CARTRIDGE", "POLY", "XLORA"),
)
_UNMERGEABLE_KEYS = ("alora_invocation_tokens", "arrow_config", "megatron_config")


def read_config(folder: Path) -> dict[str, Any]:
    """Refuses an adapter that is not PEFT's, or that no merged weights can stand for."""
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
        # A router is adapted as a parameter, whose name goes on.
        if module and (is_match(module) or is_match(f"{module}.weight")):
            return value
    return config.get(key, 8)  # PEFT's default for both


def rank_of(config: dict[str, Any], module: str = "") -> int:
    """`module` is PEFT's name for one. Without it, this is the rank of those with no pattern."""
    return _setting(config, "r", "rank_pattern", module)


def highest_rank_of(config: dict[str, Any]) -> int:
    return max([rank_of(config), *(config.get("rank_pattern") or {}).values()])


def scaling_of(config: dict[str, Any], module: str = "") -> float:
    rank = rank_of(config, module)
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    if not all(isinstance(value, int | float) and value > 0 for value in (rank, alpha)):
        raise UserError(f"{CONFIG_FILE}: r and lora_alpha should be positive numbers.")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
