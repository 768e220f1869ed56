"""Names the model that a quantised checkpoint was made from."""

import re
from pathlib import Path
from typing import Any

import yaml

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_SOUNDS_QUANTIZED = re.compile(r"awq|gptq|gguf|mlx|bnb|exl\d|(fp|int)[48]|\d-?bit|w\da\d", re.I)
_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)


def advice(config: dict[str, Any], folder: Path) -> str:
    saving = "with `quantize: nf4` or `int8` to save memory."
    claims = (("model card", _cards_base(folder)), ("config", config.get("_name_or_path")))
    for source, name in claims:
        if _is_another_model(name, folder):
            return f"Use the unquantised model, which its {source} gives as {name}, {saving}"
    return f"Use the unquantised model that it was made from, {saving}"


def _is_another_model(name: object, folder: Path) -> bool:
    """_name_or_path is as often the quantised model's own name, or a path on its maker's disk."""
    if not isinstance(name, str) or not _HUB_ID.fullmatch(name):
        return False
    in_hub_cache = "models--" + name.replace("/", "--")
    is_this_one = name.endswith(f"/{folder.name}") or in_hub_cache in folder.parts
    return not is_this_one and not _SOUNDS_QUANTIZED.search(name)


def _cards_base(folder: Path) -> object:
    try:
        text = (folder / "README.md").read_text(encoding="utf-8-sig")
        front_matter = _FRONT_MATTER.match(text)
        card = yaml.safe_load(front_matter[1]) if front_matter else None
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    if not isinstance(card, dict) or card.get("base_model_relation", "quantized") != "quantized":
        return None
    base = card.get("base_model")
    if isinstance(base, list) and len(base) == 1:
        return base[0]
    return base
