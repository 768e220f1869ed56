"""Finds a model's files: in a folder, or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from finetune.errors import UserError, brief
from finetune.files import read_json

TOKENIZER_FILES = (
    "tokenizer*", "*.model", "*.model.v*", "tekken*.json", "vocab.json", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "chat_template.*",
)  # fmt: skip
NOTES_FILE = "shardtune.json"
UNSTATED_SIZE = 2**31  # some configs leave the vocabulary to a default
_SMALL_FILES = (*TOKENIZER_FILES, "*config.json", "params.json", NOTES_FILE)
_WEIGHTS = {
    "hf": ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin"),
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
        size = (config.get("text_config") or config).get("vocab_size")
        return size if isinstance(size, int) and size > 0 else UNSTATED_SIZE

    def weight_files(self) -> list[Path]:
        """Downloads them first, for a hub model."""
        if not self.weights:
            raise UserError(
                f"{self.name} has no weights. Expected {' or '.join(_WEIGHTS[self.format])}."
            )
        if self.on_hub and not all((self.folder / name).exists() for name in self.weights):
            _download(self.name, [*self.weights, "*.index.json"], self.folder.name)
        return [self.folder / name for name in self.weights]


def matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    return sorted(
        name
        for name in names
        if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)
    )


def choose_files(name: str, folder: Path, listing: list[str], on_hub: bool) -> ModelFiles:
    # Many of Mistral's repositories hold both formats. A folder that does was made for mistral-finetune.
    order: list[Literal["hf", "mistral"]] = ["hf", "mistral"] if on_hub else ["mistral", "hf"]
    formats = [kind for kind in order if _CONFIGS[kind] in listing]
    if not formats:
        hint = (
            " It holds an adapter: give its base model here."
            if "adapter_config.json" in listing
            else ""
        )
        raise UserError(
            f"{name} has neither config.json nor params.json, so it is not a model.{hint}"
        )
    for kind in formats:
        for pattern in _WEIGHTS[kind]:
            if weights := matching(listing, (pattern,)):
                return ModelFiles(name, folder, kind, tuple(weights), on_hub)
    return ModelFiles(name, folder, formats[0], (), on_hub)


def _download(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{repo} is neither a folder nor a model on the Hugging Face hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise UserError(
            f"{repo} is not a folder, and could not be downloaded ({type(error).__name__}). Check the path or "
            f"the network, or run `hf download {repo} --local-dir DIR` elsewhere and give DIR."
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
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    if path.is_dir():
        return path.resolve(), False
    if path.exists():
        raise UserError(f"{model} is a file. Give the folder that holds it.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise UserError(
            f"{brief(model)} does not exist. Give a model folder, or a Hugging Face id such as owner/name."
        )
    if path.parent.is_dir():  # a mistyped path must not fetch a stranger's model
        raise UserError(
            f"{model} does not exist. It is read as a path, since {path.parent} is a folder here. "
            "For the Hugging Face id, rename that folder or work from another."
        )
    from huggingface_hub.utils import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    was_quiet = are_progress_bars_disabled()
    disable_progress_bars()
    try:
        return _download(model, list(_SMALL_FILES)), True
    finally:
        if not was_quiet:
            enable_progress_bars()


def locate(model: str) -> ModelFiles:
    """Downloads no weights."""
    folder, on_hub = locate_folder(model)
    listing = _hub_listing(model, folder) if on_hub else [path.name for path in folder.iterdir()]
    return choose_files(model if on_hub else str(folder), folder, listing, on_hub)
