"""Writes a tokenizer's files so that transformers 4 and 5 both build the trained tokens.

Version 5 rebuilds a tokenizer from its class's own rules, where version 4 reads tokenizer.json. So
the file gets the rules that training used, and the config a class that only reads the file.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from finetune.errors import UserError, log
from finetune.io.files import write_json
from finetune.io.hub import ModelFiles
from finetune.tokenizer.files import copy_tokenizer, hf_tokenizer_files
from finetune.weights.base import read_optional_json
from finetune.weights.merge import AdapterInfo
from finetune.weights.processor_files import apply_settings, copy_processor
from finetune.weights.served import (
    GENERATION_FILE,
    ServingConfig,
    by_name,
    open_served,
    write_templates,
)

Spec = dict[str, Any]  # the content of tokenizer.json

_STANDARD_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_KEYS_OF_ANOTHER_CLASS = (
    "add_prefix_space",
    "additional_special_tokens",
    "auto_map",
    "backend",
    "chat_template",
    "extra_special_tokens",
    "from_slow",
    "legacy",
    "model_specific_special_tokens",
)


def write_served(
    folder: Path, files: ModelFiles, info: AdapterInfo, origin: Path | None = None
) -> ServingConfig | None:
    """Writes the tokenizer, templates, generation config and any processor, and returns them.

    For a tokenizer that we can't run, it copies the model's files and returns None.
    """
    copy_processor(files, folder)  # first, since its file may hold a template to replace
    try:
        served = open_served(files, info, origin)
        if not hasattr(served.tokenizer, "backend_tokenizer"):
            raise UserError(f"{files.name} has no tokenizer.json.")
    except UserError as error:
        if info.fingerprint:  # a run of ours had it open, so something has been lost since
            raise
        log.warning(f"{error} The export has only the tokenizer files that the model has.")
        copy_tokenizer(files, folder)
        write_templates(folder, by_name(info.chat_template))
        if (files.folder / GENERATION_FILE).exists():
            shutil.copyfile(files.folder / GENERATION_FILE, folder / GENERATION_FILE)
        return None
    if served.source:
        # llama.cpp's and Ollama's converters read tokenizer.model, and others vocab.json.
        for path in hf_tokenizer_files(served.source):
            if path.name != "tokenizer.json":
                shutil.copyfile(path, folder / path.name)
    write_tokenizer(folder, served.tokenizer, spec_of(served))
    write_templates(folder, served.templates)
    write_json(folder / GENERATION_FILE, served.generation)
    apply_settings(folder, files, info.processor_kwargs)
    return served


def spec_from(backend: Any) -> Spec:
    return json.loads(backend.to_str()) | {"truncation": None, "padding": None}


def backend_of(spec: Spec) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps(spec))


def spec_of(served: ServingConfig) -> Spec:
    spec = spec_from(served.tokenizer.backend_tokenizer)
    for token in spec["added_tokens"]:
        if token["id"] in served.stop_tokens:  # or it would show at the end of every answer
            token["special"] = True
    return spec


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def write_tokenizer(folder: Path, tokenizer: Any, spec: Spec) -> None:
    """Writes tokenizer.json, and updates tokenizer_config.json, whose other keys it keeps."""
    text = json.dumps(spec, ensure_ascii=False)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    path = folder / "tokenizer_config.json"
    earlier = read_optional_json(path)
    config = {key: value for key, value in earlier.items() if key not in _KEYS_OF_ANOTHER_CLASS}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config["add_bos_token"] = adds_bos(tokenizer)
    config["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in spec["added_tokens"]
    }
    if (spec["pre_tokenizer"] or {}).get("add_prefix_space"):  # version 4 would turn it off
        config["add_prefix_space"] = True

    named = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    standard = {}
    model_specific = {}
    for name, token in named.items():
        if name.removesuffix("_token") in _STANDARD_NAMES:
            standard[name] = token
        else:
            model_specific[name] = token
    config |= named
    # Version 4 reads only a mapping under the first name, and only a list under the second.
    if model_specific:
        config["extra_special_tokens"] = model_specific
    if unnamed := [str(token) for token in tokenizer.extra_special_tokens]:
        config["additional_special_tokens"] = unnamed
    write_json(path, config)
    if (folder / "special_tokens_map.json").exists():
        others = {"additional_special_tokens": unnamed} if unnamed else {}
        write_json(folder / "special_tokens_map.json", standard | others)
