"""Finds the settings that a run needs in order to load all of its init_from adapter."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from finetune.checkpoint import format, locating
from finetune.checkpoint.locating import checkpoint_at
from finetune.config.schema import Config, with_values
from finetune.errors import UserError, without_warnings
from finetune.weights import mistral, peft
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_for
from finetune.weights.peft_layout import beyond_plain_lora, read_config
from finetune.weights.processor_files import settings_beside
from model.lora import parse_adapter_name

REASON = "as the adapter that it starts from"


def init_from_path(config: Config, is_announced: bool = False) -> Path:
    """Returns what init_from stands for. Only one of a launch's calls should say which that is."""
    assert config.init_from
    with nullcontext() if is_announced else without_warnings():
        path = checkpoint_at(Path(config.init_from), config.init_from_step, "init_from_step")
        return locating.find(path)


def base_for(config: Config) -> BaseModel:
    """Opens the config's model, with the embeddings and any tower that its init_from trained."""
    return fitted_to_init_from(config, open_for(config))


def fitted_to_init_from(config: Config, base: BaseModel) -> BaseModel:
    if not config.init_from:
        return base
    place = init_from_path(config)
    if not config.lora.enable and locating.recorded_info(place).has_tower:
        raise UserError(
            f"init_from: {place} has adapters on the vision tower, which full fine-tuning leaves "
            "alone. Merge it with `finetune export --format hf`, and give that as model_id_or_path."
        )
    return locating.fitting_base(place, base)


def required_settings(config: Config) -> dict[str, Any]:
    """Returns the values that init_from needs, by dotted key, without reading base weights.

    lora.rank is the smallest that holds the adapter.
    """
    if not config.init_from:
        return {}
    place = init_from_path(config)
    info = locating.recorded_info(place)
    settings: dict[str, Any] = {}
    if info.processor_kwargs:
        settings["processor_kwargs"] = info.processor_kwargs
    if not config.lora.enable:
        return settings
    if info.backbone == "transformers":
        settings["backbone"] = info.backbone
    base = open_for(with_values(config, settings))
    if info.has_tower:
        base = base.with_tower()
    if (place / peft.CONFIG_FILE).exists():
        if not info.fingerprint and (saved := settings_beside(place, base.files)):
            settings["processor_kwargs"] = saved
        peft_config = read_config(place)
        if beyond_plain_lora(peft_config):
            return settings
        rank = peft.highest_rank(place, base)
        has_dora = peft_config.get("use_dora")
        trains_embeddings = peft.trains_embeddings(place, base)
    elif place.is_file() or (place / format.MANIFEST).exists():
        if place.is_file():
            tensors = mistral.read_adapter(place, head_dim=None).tensors
        else:
            tensors = format.read_tensors(place, "weights")
        parts = {name: parsed[1] for name in tensors if (parsed := parse_adapter_name(name))}
        if not parts:
            return settings
        rank = max(tensors[name].shape[1] for name, part in parts.items() if part == "B")
        has_dora = "magnitude" in parts.values()
        trains_embeddings = base.embedding in tensors
    else:
        return settings
    settings["lora.rank"] = rank
    if has_dora:
        settings["lora.dora"] = True
    if trains_embeddings:
        settings["lora.train_embeddings"] = True
    return settings
