"""The files of a model's image processor: what a run records of them, and what an export holds."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from finetune.errors import warning_on_failure, without_warnings
from finetune.io.files import read_json, write_json
from finetune.io.hub import ModelFiles
from finetune.tokenizer.image_processor import SETTINGS_FILES, ImageProcessor, has_image_processor
from finetune.weights.base import read_optional_json

_OWN_FILE, _PROCESSOR_FILE = SETTINGS_FILES
_SECTION = "image_processor"  # of the processor's file, where it outranks the other file
_TOKENIZER_FILE = "tokenizer_config.json"


def processor_digest(files: ModelFiles) -> str:
    contents = [read_optional_json(files.folder / name) for name in SETTINGS_FILES]
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def copy_processor(files: ModelFiles, folder: Path) -> None:
    for path in files.folder.glob("*processor_config.json"):
        shutil.copyfile(path, folder / path.name)


def apply_settings(folder: Path, files: ModelFiles, kwargs: dict[str, Any]) -> None:
    """Makes `kwargs` the defaults of the processor and the tokenizer that were written there."""
    if not kwargs:
        return
    if (folder / _OWN_FILE).exists():
        write_json(folder / _OWN_FILE, _with(read_json(folder / _OWN_FILE), kwargs))
    outer = read_optional_json(folder / _PROCESSOR_FILE)
    if _SECTION in outer:
        write_json(folder / _PROCESSOR_FILE, outer | {_SECTION: _with(outer[_SECTION], kwargs)})
    # Of all the files, only the tokenizer's outranks the defaults of a processor's class.
    if outranked := sorted(kwargs.keys() & ImageProcessor(files, kwargs).call_defaults):
        path = folder / _TOKENIZER_FILE
        write_json(path, read_optional_json(path) | {name: kwargs[name] for name in outranked})


def _with(settings: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    outranking = ("min_pixels", "max_pixels") if "size" in kwargs else ()  # in Qwen's older files
    return {name: value for name, value in settings.items() if name not in outranking} | kwargs


def _settings_in(folder: Path) -> dict[str, Any]:
    nested = read_optional_json(folder / _PROCESSOR_FILE).get(_SECTION)
    return nested or read_optional_json(folder / _OWN_FILE)


def settings_beside(folder: Path, files: ModelFiles) -> dict[str, Any]:
    """Returns the processor_kwargs that make the base's processor the one saved in `folder`."""
    saved, own = _settings_in(folder), _settings_in(files.folder)
    if not saved or saved == own or not has_image_processor(files):
        return {}
    with warning_on_failure(f"So the image processor in {folder} is not used, but the base's."):
        import transformers

        with without_warnings():
            theirs, ours = (
                transformers.AutoImageProcessor.from_pretrained(
                    place, trust_remote_code=False, backend="pil"
                )
                for place in (folder, files.folder)
            )
            outranked = ImageProcessor(files).call_defaults
        names = ours.valid_kwargs.__annotations__.keys() - outranked
        wanted, found = (json.loads(each.to_json_string()) for each in (theirs, ours))
        changed = {name for name in names if wanted.get(name) != found.get(name)}
        if changed:  # some are only read into others, as max_pixels is into size
            wanted, found = saved | wanted, own | found
            changed = {name for name in names if wanted.get(name) != found.get(name)}
        in_tokenizer = read_optional_json(folder / _TOKENIZER_FILE)
        return {name: wanted.get(name) for name in sorted(changed)} | {
            name: in_tokenizer[name] for name in outranked if name in in_tokenizer
        }
    return {}
