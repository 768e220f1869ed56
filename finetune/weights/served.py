"""The one tokenizer, template and set of stop tokens that every export of a model carries."""

import json
import shutil
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from finetune.io.files import read_json, write_json
from finetune.io.hub import ModelFiles
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.files import (
    TEMPLATES_FOLDER,
    as_hf_tokenizer,
    has_vocabulary,
    hf_tokenizer,
    mistral_tokenizer_file,
)
from finetune.tokenizer.hf_codec import HfCodec
from finetune.tokenizer.opening import open_codec
from finetune.tokenizer.template import Template, by_name, names_in
from finetune.weights.base import BaseModel, read_optional_json
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.peft_layout import CONFIG_FILE

Templates = dict[str, str]  # by name: "default", and perhaps others such as "tool_use"

TEMPLATE_FILE = "chat_template.jinja"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class ServingConfig:
    tokenizer: Any  # transformers', as training opened it
    source: Path | None  # the folder of its files, or None if it was converted from Mistral's
    templates: Templates  # which default to the trained variables
    system_prompt: str | None  # the run's constant one, to which the templates default too
    turn_end: int | None
    generation: dict[str, Any]  # the generation config, with every stop token

    @property
    def stop_tokens(self) -> list[int]:
        return listed_stop_tokens(self.generation)

    def default_template(self) -> Template | None:
        if "default" not in self.templates:
            return None
        variables = self.tokenizer.special_tokens_map
        return Template(self.templates["default"], variables, date.today(), "the model")


def _literal(value: Any) -> str:
    """Returns a value as a Jinja literal that both transformers and llama.cpp read."""
    if value is None:
        return "none"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_literal(item) for item in value) + "]"
    if isinstance(value, dict):
        pairs = [f"{_literal(key)}: {_literal(item)}" for key, item in value.items()]
        return "{ " + ", ".join(pairs) + " }"
    return json.dumps(value, ensure_ascii=False, default=str)


def with_defaults(template: str, variables: dict[str, Any], system: str | None = None) -> str:
    """Returns a template that defaults to these values, and to this system prompt."""
    read = names_in([template])
    lines = []
    for name, value in variables.items():
        if name in read and name.isidentifier():
            assignment = f"{{% set {name} = {_literal(value)} %}}"
            # Chat templates are rendered with trim_blocks, which drops this line's end.
            lines.append(f"{{% if {name} is not defined %}}{assignment}{{% endif %}}\n")
    if system:
        # In the form that this template reads, which may be a list of parts.
        parsed = Template(template, {}, date.today(), "the model")
        first = parsed.messages([Message("system", system)])
        has_none = 'messages and messages[0]["role"] not in ["system", "developer"]'
        assignment = f"{{% set messages = {_literal(first)} + messages %}}"
        lines.append(f"{{% if {has_none} %}}{assignment}{{% endif %}}\n")
    opening = "".join(lines)
    return opening + template.removeprefix(opening)


def as_listed(templates: Templates) -> str | list[dict[str, str]]:
    """Returns the templates in the form that tokenizer_config.json and GGUF hold."""
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": source} for name, source in templates.items()]


def write_templates(folder: Path, templates: Templates) -> None:
    """Replaces whatever templates the folder's files hold."""
    if not templates:
        return
    shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)  # it would outrank the config's
    listed = as_listed(templates)
    if isinstance(listed, str):
        (folder / TEMPLATE_FILE).write_text(listed, encoding="utf-8")
    else:
        (folder / TEMPLATE_FILE).unlink(missing_ok=True)  # it would hide the others
    config = folder / "tokenizer_config.json"
    if config.exists():
        write_json(config, read_json(config) | {"chat_template": listed})
    for name in _PROCESSOR_FILES:
        content = read_optional_json(folder / name)
        if "chat_template" in content and "default" in templates:
            write_json(folder / name, content | {"chat_template": templates["default"]})


def templates_in(folder: Path) -> Templates:
    """Returns a folder's templates, which are looked for in transformers' order."""
    paths = {path.stem: path for path in sorted((folder / TEMPLATES_FOLDER).glob("*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        paths = {"default": folder / TEMPLATE_FILE} | paths
    if paths:
        return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        listed = read_optional_json(folder / name).get("chat_template")
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        if templates := by_name(listed):
            return templates
    return {}


def listed_stop_tokens(generation_config: dict[str, Any]) -> list[int]:
    """Returns the config's eos_token_id as a list. It may be one id, several, or missing."""
    listed = generation_config.get("eos_token_id")
    if listed is None:
        return []
    return listed if isinstance(listed, list) else [listed]


def eos_in(folder: Path) -> str | None:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = read_optional_json(folder / name).get("eos_token")
        if token:
            return token["content"] if isinstance(token, dict) else token
    return None


def has_own_tokenizer(adapter: Path) -> bool:
    return (adapter / "tokenizer_config.json").exists() and has_vocabulary(adapter)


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
        processor_kwargs=info.processor_kwargs,
        adapter=origin if origin and is_an_adapter and has_own_tokenizer(origin) else None,
    )


def open_served(files: ModelFiles, info: AdapterInfo, origin: Path | None = None) -> ServingConfig:
    """Returns what an export carries. An adapter's tokenizer files in `origin` come first."""
    adapter = origin if origin and origin.is_dir() else None
    source: Path | None
    if adapter and has_own_tokenizer(adapter):
        source = adapter
        tokenizer = hf_tokenizer(adapter, model_folder=files.folder)
    else:
        is_converted = mistral_tokenizer_file(files, tokenizer=info.tokenizer) is not None
        source = None if is_converted else files.folder
        tokenizer = as_hf_tokenizer(files, tokenizer=info.tokenizer)
        eos = eos_in(adapter) if adapter else None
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
    generation = _generation_config(files, adapter, tokenizer, turn_end)
    return ServingConfig(tokenizer, source, templates, info.system_prompt, turn_end, generation)


def _generation_config(
    files: ModelFiles, adapter: Path | None, tokenizer: Any, turn_end: int | None
) -> dict[str, Any]:
    if adapter and (adapter / GENERATION_FILE).exists():
        generation = read_json(adapter / GENERATION_FILE)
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
