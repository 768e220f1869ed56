"""PEFT's ways to say what is adapted, as ours."""

import json
import re
from pathlib import Path
from typing import Any

from finetune.autoconfig.importers.conversion import Conversion, Keys, Setting, wrong
from finetune.config.sections import PROJECTIONS, TARGET_NAMES
from model.lora import ALL_LINEAR

QUERY, KEY, VALUE, OUTPUT, GATE, DOWN, UP = PROJECTIONS
_ADAPTER_CONFIG = "adapter_config.json"
_TABLES = {"embed_tokens", "lm_head"}
# Where transformers keeps a language model's blocks.
_BLOCKS = ("model", "model.language_model", "language_model.model", "model.text_model")
# A pattern with any other word may choose modules that we can't list without the model.
_PATTERN_WORDS = {
    *("model", "language", "text", "layers", "mlp", "self", "cross", "attn", "proj", "d", "w"),
    *("q", "k", "v", "o", "gate", "up", "down", "checkpoint", "wrapped", "module"),
}


def short_name(torchtunes: str) -> str:
    if torchtunes == "output_proj":
        return OUTPUT
    return TARGET_NAMES.get(torchtunes, (torchtunes,))[0]


def put_dropout(conversion: Conversion, dropout: Setting[float]) -> None:
    if conversion.has_pairs:
        conversion.no_effect(dropout, f"{conversion.trainer} turns dropout off for preferences")
    else:
        conversion.copy("lora.dropout", dropout)


def put_targets(conversion: Conversion, names: list[str], *origins: Setting[Any]) -> None:
    if _TABLES & set(names):
        reason = "the embedding and the head take no adapter; lora.train_embeddings trains them"
        conversion.unsupported(origins[0], reason, unless="lora.targets")
    names = [name for name in dict.fromkeys(names) if name not in _TABLES]
    if ALL_LINEAR in names:
        names = [ALL_LINEAR]
    if names:
        conversion.put("lora.targets", " ".join(names), *origins)
    if set(names) - TARGET_NAMES.keys() and not conversion.draft.is_given("lora.targets"):
        conversion.put("backbone", "transformers", reason="whose modules the targets name")


def module_names(conversion: Conversion, keys: Keys, name: str) -> Setting[list[str]]:
    """PEFT takes a list for the ends of names, and text for a regular expression."""
    found = keys.raw(name)
    if not isinstance(found.value, str) or re.fullmatch(r"[\w-]*", found.value):
        return keys.names(name)
    names = _matched_by(found)
    if names:
        conversion.differs(found, "the pattern became names, which also choose any experts' layers")
    else:
        conversion.unsupported(found, "this pattern can't be read as names", unless="lora.targets")
    return Setting(found.path, names, is_given=True)


def _matched_by(pattern: Setting[str]) -> list[str]:
    if not set(re.findall(r"[A-Za-z0-9]+", pattern.value)) <= _PATTERN_WORDS:
        return []
    try:
        compiled = re.compile(pattern.value)
    except re.error:
        raise wrong(pattern, "a list of names or a regular expression") from None
    names = []
    for name, (projection, *_) in TARGET_NAMES.items():
        owner = "mlp" if projection in (GATE, DOWN, UP) else "self_attn"
        modules = [f"{blocks}.layers.10.{owner}.{name}" for blocks in _BLOCKS]
        if name.endswith("_proj") and any(map(compiled.fullmatch, modules)):
            names.append(name)
    return names


def put_whole_modules(conversion: Conversion, modules: Setting[list[str]]) -> None:
    """PEFT's modules_to_save."""
    if set(modules.value) == _TABLES:
        conversion.put("lora.train_embeddings", True, modules)
    elif modules.value:
        reason = "only embed_tokens and lm_head can be trained whole, and only together"
        conversion.unsupported(modules, reason, unless="lora.train_embeddings")


def put_variants(conversion: Conversion, rslora: Setting[bool], dora: Setting[bool]) -> None:
    conversion.copy_if_given("lora.rslora", rslora)
    conversion.copy_if_given("lora.dora", dora)


def put_start(conversion: Conversion, adapter: Setting[str], replaced: list[Setting[Any]]) -> None:
    """PEFT trains on from an adapter as its own config says, whatever the `replaced` keys say."""
    conversion.copy("init_from", adapter)
    for setting in replaced:
        conversion.no_effect(setting, f"the adapter in {adapter.name} has its own")
    if conversion.value("objective.kind") == "dpo":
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
    own = Keys(saved, (_ADAPTER_CONFIG,))
    conversion.copy("lora.rank", own.count("r", 8))
    conversion.copy("lora.alpha", own.number("lora_alpha", 8))
    put_dropout(conversion, own.number("lora_dropout", 0))
    put_variants(conversion, own.switch("use_rslora"), own.switch("use_dora"))
    put_whole_modules(conversion, own.names("modules_to_save"))
    modules = module_names(conversion, own, "target_modules")
    experts = own.names("target_parameters")
    put_targets(conversion, modules.value + experts.value, modules, experts)


def put_quantization(conversion: Conversion, bits: int, origin: Setting[Any]) -> None:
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
