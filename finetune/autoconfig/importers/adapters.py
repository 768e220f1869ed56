"""Converts PEFT's settings: the LoRA targets and variants, a starting adapter, and QLoRA."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from finetune.autoconfig.importers.conversion import Conversion, Keys, Setting, invalid
from finetune.config.sections import PROJECTIONS, TARGET_NAMES
from model.lora import ALL_LINEAR

QUERY, KEY, VALUE, OUTPUT, GATE, DOWN, UP = PROJECTIONS
_ADAPTER_CONFIG = "adapter_config.json"
_EMBEDDINGS = {"embed_tokens", "lm_head"}
# Where transformers keeps a language model's blocks.
_BLOCKS = ("model", "model.language_model", "language_model.model", "model.text_model")
# A pattern with any other word may choose modules that we can't list without the model.
_PATTERN_WORDS = {
    *("model", "language", "text", "layers", "mlp", "self", "cross", "attn", "proj", "d", "w"),
    *("q", "k", "v", "o", "gate", "up", "down", "checkpoint", "wrapped", "module"),
}


def put_options(
    conversion: Conversion, keys: Keys, saved_key: str, prefix: str = "", default_dropout: float = 0
) -> None:
    """Converts dropout, rsLoRA and DoRA, and PEFT's modules_to_save, which is `saved_key` here."""
    dropout = keys.number("lora_dropout", default_dropout)
    if conversion.is_preference_objective:
        conversion.no_effect(dropout, f"{conversion.trainer} turns dropout off for preferences")
    elif conversion.objective_kind == "grpo":
        conversion.no_effect(dropout, "dropout would set the trainer apart from its sampler")
    else:
        conversion.copy("lora.dropout", dropout)
    conversion.copy_if_given("lora.rslora", keys.switch(f"{prefix}use_rslora"))
    conversion.copy_if_given("lora.dora", keys.switch(f"{prefix}use_dora"))
    modules = keys.names(saved_key)
    if set(modules.value) == _EMBEDDINGS:
        conversion.put("lora.train_embeddings", True, modules)
    elif modules.value:
        reason = "only embed_tokens and lm_head can be fully trained, and only together"
        conversion.unsupported(modules, reason, unless="lora.train_embeddings")


def put_targets(conversion: Conversion, names: list[str], *origins: Setting[Any]) -> None:
    if _EMBEDDINGS & set(names):
        reason = "the embedding and the head take no adapter; lora.train_embeddings trains them"
        conversion.unsupported(origins[0], reason, unless="lora.targets")
    names = [name for name in dict.fromkeys(names) if name not in _EMBEDDINGS]
    if ALL_LINEAR in names:
        names = [ALL_LINEAR]
    if names:
        conversion.put("lora.targets", " ".join(names), *origins)
    if set(names) - TARGET_NAMES.keys() and not conversion.draft.is_given("lora.targets"):
        conversion.put("backbone", "transformers", reason="whose modules the targets name")


def module_names(conversion: Conversion, keys: Keys, name: str) -> Setting[list[str]]:
    """Reads PEFT's target_modules: a list of name suffixes, or else a regular expression."""
    found = keys.raw(name)
    if not isinstance(found.value, str) or re.fullmatch(r"[\w-]*", found.value):
        return keys.names(name)
    names = _matched_by(found)
    if names:
        conversion.differs(found, "the pattern became names, which also choose any experts' layers")
    else:
        conversion.unsupported(found, "this pattern can't be read as names", unless="lora.targets")
    return Setting(found.path, names, is_given=True)


def spares_the_tower(modules: Setting[Any]) -> bool:
    """Says whether target_modules is a pattern that names the language model's own blocks."""
    return isinstance(modules.value, str) and bool(
        re.search("(language|text)_model", modules.value)
    )


def _matched_by(pattern: Setting[str]) -> list[str]:
    if not set(re.findall(r"[A-Za-z0-9]+", pattern.value)) <= _PATTERN_WORDS:
        return []
    try:
        compiled = re.compile(pattern.value)
    except re.error:
        raise invalid(pattern, "a list of names or a regular expression") from None
    names = []
    for name, (projection, *_) in TARGET_NAMES.items():
        owner = "mlp" if projection in (GATE, DOWN, UP) else "self_attn"
        modules = [f"{blocks}.layers.10.{owner}.{name}" for blocks in _BLOCKS]
        if name.endswith("_proj") and any(map(compiled.fullmatch, modules)):
            names.append(name)
    return names


def put_initial_adapter(
    conversion: Conversion, adapter: Setting[str], replaced: Iterable[Setting]
) -> None:
    """Sets init_from. As in PEFT, the adapter's config overrides the `replaced` keys."""
    conversion.copy("init_from", adapter)
    for setting in replaced:
        conversion.no_effect(setting, f"the adapter in {adapter.name} has its own")
    if conversion.objective_kind == "dpo":
        reason = "DPO's reference would be this adapter, where the original's may be the base"
        conversion.unsupported(adapter, reason, unless="init_from")
    try:
        saved = json.loads(Path(str(conversion.value("init_from")), _ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError):
        saved = None
    if not isinstance(saved, dict):
        reason = f"its {_ADAPTER_CONFIG} is not here; convert in the folder that you trained from"
        conversion.unsupported(adapter, reason, unless="init_from")
        return
    keys = Keys(saved, (_ADAPTER_CONFIG,))
    conversion.copy("lora.rank", keys.count("r", 8))
    conversion.copy("lora.alpha", keys.number("lora_alpha", 8))
    put_options(conversion, keys, "modules_to_save")
    modules = module_names(conversion, keys, "target_modules")
    experts = keys.names("target_parameters")
    put_targets(conversion, modules.value + experts.value, modules, experts)


def put_quantization(conversion: Conversion, bits: int, origin: Setting[Any]) -> None:
    """Converts QLoRA's quantisation of the base weights."""
    if not conversion.value("lora.enable"):
        conversion.unsupported(origin, "quantised weights are frozen, so they need adapters")
    elif bits == 4:
        conversion.put("quantize", "nf4", origin)
    elif bits == 8:
        conversion.put("quantize", "int8", origin)
        conversion.differs(origin, "only the weights are 8-bit here, and not their inputs")
    else:
        conversion.unsupported(origin, "only 4 and 8 bits are supported", unless="quantize")


def put_bitsandbytes(conversion: Conversion, keys: Keys) -> None:
    for bits in (8, 4):
        asked = keys.switch(f"load_in_{bits}bit")
        if asked.value:
            put_quantization(conversion, bits, asked)
        else:
            conversion.no_effect(asked, "turned off")


def ignore_adapter_keys(conversion: Conversion, keys: Keys) -> None:
    for name in keys.values:
        if str(name).startswith(("lora_", "peft_")) or name in ("use_rslora", "use_dora"):
            conversion.no_effect(keys.raw(name), "every weight is trained, with no adapter")
