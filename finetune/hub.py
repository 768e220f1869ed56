"""Finds a model's files: in a folder, or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from finetune.errors import UserError, brief
from finetune.files import read_json

TOKENIZER_FILES = (
    "tokenizer*",
    "*.model",
    "*.model.v*",
    "tekken*.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
)
NOTES_FILE = "shardtune.json"
UNSTATED_SIZE = 2**31  # some configs leave the vocabulary to a default
_SMALL_FILES = (*TOKENIZER_FILES, "*config.json", "params.json", "README.md", NOTES_FILE)
_WEIGHTS = {
    "hf": (
        "model.safetensors",
        "model-*.safetensors",
        "model.safetensors-*.safetensors",
        "pytorch_model.bin",
        "pytorch_model-*.bin",
    ),
    "mistral": (
        "consolidated.safetensors",
        "consolidated-*.safetensors",
        "consolidated.[0-9][0-9].pth",
    ),
}
_CONFIGS = {"hf": "config.json", "mistral": "params.json"}


@dataclass(frozen=True)
class ModelFiles:
    name: str  # a hub id or an absolute path
    folder: Path
    format: Literal["hf", "mistral"]
    weights: tuple[str, ...]
    on_hub: bool = False

    @property
    def config(self) -> Path:
        return self.folder / _CONFIGS[self.format]

    def vocab_size(self) -> int:
        config = read_json(self.config)
        text_config = config.get("text_config") or config
        size = text_config.get("vocab_size")
        if isinstance(size, int) and size > 0:
            return size
        return UNSTATED_SIZE

    def weight_files(self) -> list[Path]:
        """Downloads them first, for a hub model."""
        if not self.weights:
            expected = " or ".join(_WEIGHTS[self.format])
            raise UserError(f"{self.name} has no weights. Expected {expected}.")
        paths = [self.folder / name for name in self.weights]
        if self.on_hub and not all(path.exists() for path in paths):
            _download(self.name, [*self.weights, "*.index.json"], revision=self.folder.name)
        return paths


def matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    matches = []
    for name in names:
        is_top_level = "/" not in name
        if is_top_level and any(fnmatch(name, pattern) for pattern in patterns):
            matches.append(name)
    return sorted(matches)


def choose_files(
    name: str, folder: Path, listing: list[str], on_hub: bool, prefer_hf: bool = False
) -> ModelFiles:
    # Many of Mistral's repositories hold both formats.
    # A folder that does was made for mistral-finetune.
    order: list[Literal["hf", "mistral"]] = (
        ["hf", "mistral"] if on_hub or prefer_hf else ["mistral", "hf"]
    )
    formats = [kind for kind in order if _CONFIGS[kind] in listing]
    if not formats:
        message = f"{name} has neither config.json nor params.json, so it is not a model."
        if "adapter_config.json" in listing:
            message += " It holds an adapter: give its base model here."
        raise UserError(message)
    for kind in formats:
        for pattern in _WEIGHTS[kind]:
            weights = tuple(matching(listing, (pattern,)))
            if weights:
                return ModelFiles(name, folder, format=kind, weights=weights, on_hub=on_hub)
    return ModelFiles(name, folder, format=formats[0], weights=(), on_hub=on_hub)


def _download(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(
            repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
        return Path(folder)
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{repo} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise UserError(
            f"{repo} is not a folder, and could not be downloaded ({type(error).__name__}). "
            "Check the path or the network, "
            f"or run `hf download {repo} --local-dir DIR` elsewhere and give DIR."
        ) from error


def _hub_listing(repo: str, folder: Path) -> list[str]:
    from huggingface_hub import list_repo_files

    cached = [path.name for path in folder.iterdir()]
    try:
        return list_repo_files(repo, revision=folder.name)
    except Exception:  # offline: what is in the cache has to do
        return cached


def locate_folder(model: str) -> tuple[Path, bool]:
    """The folder with a model's small files, and whether they came from the hub."""
    path = Path(model)
    if model.startswith("~/"):
        path = path.expanduser()
    if path.is_dir():
        return path.resolve(), False
    if path.exists():
        raise UserError(f"{model} is a file. Give the folder that holds it.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise UserError(
            f"{brief(model)} does not exist. "
            "Give a model folder, or a Hugging Face id such as owner/name."
        )
    if path.parent.is_dir():  # a mistyped path must not fetch a stranger's model
        raise UserError(
            f"{model} does not exist. It is read as a path, since {path.parent} is a folder here. "
            "For the Hugging Face id, rename that folder or work from another."
        )
    return _download_small_files(model), True


def _download_small_files(repo: str) -> Path:
    from huggingface_hub.utils import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    was_quiet = are_progress_bars_disabled()
    disable_progress_bars()
    try:
        return _download(repo, list(_SMALL_FILES))
    finally:
        if not was_quiet:
            enable_progress_bars()


def locate(model: str, prefer_hf: bool = False) -> ModelFiles:
    """Downloads no weights."""
    folder, on_hub = locate_folder(model)
    if on_hub:
        return choose_files(model, folder, _hub_listing(model, folder), on_hub=True)
    listing = [path.name for path in folder.iterdir()]
    return choose_files(str(folder), folder, listing, on_hub=False, prefer_hf=prefer_hf)
