"""Makes config.json say the same to every reader: transformers 5, version 4 and the servers."""

import copy
from collections.abc import Callable
from typing import Any

Config = dict[str, Any]

# The types whose version 4 had RoPE for each type of layer, with its key for the windows' theta.
_WINDOW_THETA_KEYS = {"gemma3_text": "rope_local_base_freq", "olmo3": "rope_theta"}
_NOT_OF_SCALING = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}


def _sections(config: Config) -> list[Config]:
    """The config, and those of its text model and towers."""
    sections = [config]
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            sections += _sections(value)
    return sections


def _add_older_rope_keys(section: Config) -> None:
    """Version 4 ignores rope_parameters, and silently takes its default theta."""
    rope = section.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    window_key = _WINDOW_THETA_KEYS.get(section.get("model_type", ""))
    if window_key and "full_attention" in rope:
        if window_theta := (rope.get("sliding_attention") or {}).get("rope_theta"):
            section[window_key] = window_theta
        rope = rope["full_attention"] or {}
    if "rope_theta" not in rope:
        return
    section["rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        section["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if rope.get("rope_type", "default") != "default" or rope.keys() - _NOT_OF_SCALING:
        section["rope_scaling"] = dict(rope)
        if window_key:  # version 5 would give this to every layer, over their own parameters
            del section["rope_parameters"]


def _add_older_expert_count(section: Config) -> None:
    is_qwens = str(section.get("model_type")).startswith("qwen")
    if is_qwens and "num_local_experts" in section:
        section["num_experts"] = section["num_local_experts"]


def _rope_as_read(config: Config) -> list[Any] | None:
    """By transformers 5. None if it refuses the config."""
    from transformers import AutoConfig

    try:
        read = AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
    except Exception:
        return None
    return [section.get("rope_parameters") for section in _sections(read)]


def _changed_if_harmless(config: Config, change: Callable[[Config], None]) -> Config:
    """A few types refuse a key, or read it otherwise. Version 5 must not pay for version 4."""
    changed = copy.deepcopy(config)
    for section in _sections(changed):
        change(section)
    if changed == config or _rope_as_read(changed) != _rope_as_read(config):
        return config
    return changed


def for_every_reader(config: Config, stop_tokens: list[int]) -> Config:
    def set_stop_tokens(section: Config) -> None:
        is_of_text = "text_config" in section or "vocab_size" in section
        listed = section.get("eos_token_id")
        if stop_tokens and is_of_text and stop_tokens not in (listed, [listed]):
            section["eos_token_id"] = stop_tokens[0] if len(stop_tokens) == 1 else stop_tokens

    for change in (_add_older_rope_keys, _add_older_expert_count, set_stop_tokens):
        config = _changed_if_harmless(config, change)
    return config
