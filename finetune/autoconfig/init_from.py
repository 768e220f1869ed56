"""The settings that a run needs in order to go on from the whole of its init_from."""

from pathlib import Path
from typing import Any

from finetune.checkpoint import format, locating
from finetune.checkpoint.locating import checkpoint_at
from finetune.config.schema import Config
from finetune.weights import mistral, peft
from finetune.weights.opening import open_base
from finetune.weights.peft_layout import beyond_plain_lora, read_config
from model.lora import parse_adapter_name

REASON = "as the adapter that it starts from"


def place_of_the_start(config: Config) -> Path:
    assert config.init_from
    path = checkpoint_at(Path(config.init_from), config.init_from_step, "init_from_step")
    return locating.find(path)


def settings_of_the_start(config: Config) -> dict[str, Any]:
    """Returns values by dotted key, where the usual ones would not do. It reads no base weights.

    lora.rank is the least that holds the adapter.
    """
    if not config.init_from or not config.lora.enable:
        return {}
    place = place_of_the_start(config)
    info = locating.recorded_info(place)
    settings: dict[str, Any] = {}
    if info.backbone == "transformers":
        settings["backbone"] = info.backbone
    base = open_base(config.model_id_or_path, settings.get("backbone", config.backbone))
    if (place / peft.CONFIG_FILE).exists():
        theirs = read_config(place)
        if beyond_plain_lora(theirs):
            return settings
        rank = peft.highest_rank(place, base)
        has_dora = theirs.get("use_dora")
        trains_tables = peft.trains_embeddings(place, base)
    elif place.is_file() or (place / format.MANIFEST).exists():
        if place.is_file():
            tensors = mistral.read_adapter(place, head_dim=None).tensors
        else:
            tensors = format.read_tensors(place, "weights")
        parts = {name: own[1] for name in tensors if (own := parse_adapter_name(name))}
        if not parts:
            return settings
        rank = max(tensors[name].shape[1] for name, part in parts.items() if part == "B")
        has_dora = "magnitude" in parts.values()
        trains_tables = base.embedding in tensors
    else:
        return settings
    settings["lora.rank"] = rank
    if has_dora:
        settings["lora.dora"] = True
    if trains_tables:
        settings["lora.train_embeddings"] = True
    return settings
