"""The one tokenizer, template and set of stop tokens that every export of a model carries."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from finetune.files import read_json
from finetune.hub import ModelFiles
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.files import (
    as_hf_tokenizer,
    has_vocabulary,
    hf_tokenizer,
    mistral_tokenizer_file,
)
from finetune.tokenizer.hf_codec import HfCodec
from finetune.tokenizer.opening import open_codec
from finetune.weights.base import BaseModel
from finetune.weights.formats.chat_templates import Templates, by_name, with_defaults
from finetune.weights.formats.peft_config import CONFIG_FILE
from finetune.weights.merge import AdapterInfo, Trained

GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class Served:
    tokenizer: Any  # transformers', as training opened it
    source: Path | None  # the folder of its files, or None if it was converted from Mistral's
    templates: Templates  # which default to the trained variables
    system_prompt: str | None  # the run's constant one, to which the templates default too
    turn_end: int | None
    generation: dict[str, Any]  # the generation config, with every stop token

    @property
    def stop_tokens(self) -> list[int]:
        return listed_stop_tokens(self.generation)


def listed_stop_tokens(generation_config: dict[str, Any]) -> list[int]:
    """Its eos_token_id may be one id, several, or missing."""
    listed = generation_config.get("eos_token_id")
    if listed is None:
        return []
    if isinstance(listed, list):
        return listed
    return [listed]


def eos_in(folder: Path) -> str | None:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = read_json(folder / name).get("eos_token") if (folder / name).exists() else None
        if token:
            return token["content"] if isinstance(token, dict) else token
    return None


def has_own_tokenizer(adapter: Path) -> bool:
    return (
        adapter.is_dir()
        and has_vocabulary(adapter)
        and (adapter / "tokenizer_config.json").exists()
    )


def codec_of(
    base: BaseModel, trained: Trained | None, today: date | None, has_begun: bool = False
) -> Codec:
    """Opens the codec that a model was trained with. Another trainer's may have added tokens."""
    info = trained.info if trained else AdapterInfo()
    origin = trained.origin if trained and not info.fingerprint else None
    is_an_adapter = origin is not None and (origin / CONFIG_FILE).exists()
    return open_codec(
        base.files,
        info.chat_template,
        today,
        template_kwargs=info.chat_template_kwargs,
        tokenizer=info.tokenizer,
        has_begun=has_begun,
        adapter=origin if origin and is_an_adapter and has_own_tokenizer(origin) else None,
    )


def open_served(files: ModelFiles, info: AdapterInfo, origin: Path | None = None) -> Served:
    """`origin` is where the trained tensors lie. An adapter's own tokenizer files come first."""
    own = origin if origin and origin.is_dir() else None
    source: Path | None
    if own and has_own_tokenizer(own):
        source = own
        tokenizer = hf_tokenizer(own, model_folder=files.folder)
    else:
        is_converted = mistral_tokenizer_file(files, tokenizer=info.tokenizer) is not None
        source = None if is_converted else files.folder
        tokenizer = as_hf_tokenizer(files, tokenizer=info.tokenizer)
        eos = eos_in(own) if own else None
        if eos and eos in tokenizer.get_vocab():
            tokenizer.eos_token = eos

    # Runtimes always pass the tokenizer's own tokens, so a default for one would never be used.
    named_tokens = tokenizer.special_tokens_map
    variables = {
        name: value for name, value in info.chat_template_kwargs.items() if name not in named_tokens
    }
    templates = {
        name: with_defaults(template, variables, info.system_prompt)
        for name, template in by_name(info.chat_template or tokenizer.chat_template).items()
    }
    turn_end = info.stop_token
    if turn_end is None and info.chat_template:  # another trainer's, which records none
        turn_end = HfCodec(tokenizer, info.chat_template, date.today(), str(origin)).stop_token
    generation = _generation_config(files, own, tokenizer, turn_end)
    return Served(tokenizer, source, templates, info.system_prompt, turn_end, generation)


def _generation_config(
    files: ModelFiles, own: Path | None, tokenizer: Any, turn_end: int | None
) -> dict[str, Any]:
    if own and (own / GENERATION_FILE).exists():
        generation = read_json(own / GENERATION_FILE)
    elif (files.folder / GENERATION_FILE).exists():
        generation = read_json(files.folder / GENERATION_FILE)
    else:
        config = read_json(files.config)  # where transformers would look
        generation = {"bos_token_id": tokenizer.bos_token_id}
        generation |= {
            key: config[key] for key in ("bos_token_id", "eos_token_id") if key in config
        }
    listed = listed_stop_tokens(generation)
    # Without the turn's end, a base model that was taught to chat would never stop.
    wanted = [*listed, tokenizer.eos_token_id, turn_end]
    stops = [token for token in dict.fromkeys(wanted) if token is not None]
    if stops != listed:
        generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops
        generation["_from_model_config"] = False
    return generation
