"""Finds a model's files, in a folder or on the Hugging Face hub.

It does not use `snapshot_download`, which lists files by commit: some mirrors list only branches.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from finetune.errors import MissingFile, Unavailable, UserError, brief, cause_of, explain, log
from finetune.io.files import file_names, read_json, require_space, write_json
from finetune.io.hub_errors import download_error, naming_a_full_cache

Format = Literal["hf", "mistral"]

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
_SMALL_FILES = (
    *TOKENIZER_FILES,
    "*config.json",
    "params.json",
    "*.index.json",
    "additional_chat_templates/*.jinja",
    "README.md",
    NOTES_FILE,
)
# These are in transformers' order of preference.
_WEIGHTS = {
    "hf": (
        "model.safetensors",
        "model.safetensors.index.json",
        "model-*.safetensors",
        "model.safetensors-*.safetensors",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "pytorch_model-*.bin",
    ),
    "mistral": (
        "consolidated.safetensors",
        "consolidated.safetensors.index.json",
        "consolidated-*.safetensors",
        "consolidated.[0-9][0-9].pth",
    ),
}
_INDEX = ".index.json"
_CONFIGS = {"hf": "config.json", "mistral": "params.json"}
_DOWNLOADS_AT_ONCE = 8
COMMIT = re.compile(r"[0-9a-f]{40}")
# transformers fetches these too. Without one of them, the model would silently be another.
_NEEDED_IF_LISTED = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_OTHER_TOKENIZERS = re.compile(r"tekken\.json|tokenizer\.model(\.v\w+)?|vocab\.json|merges\.txt")


@dataclass(frozen=True)
class Snapshot:
    folder: Path  # it is named after its commit
    listing: list[str]
    failure: str | None = None  # why the listing holds only what is cached


@dataclass(frozen=True)
class ModelFiles:
    name: str  # a hub id or an absolute path
    folder: Path
    format: Format
    weights: tuple[str, ...]
    on_hub: bool = False
    hub_failure: str | None = None  # why only the cached files are known

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.on_hub else None

    @property
    def needs_download(self) -> bool:
        return self.on_hub and bool(self.missing_weights())

    def missing_weights(self) -> list[str]:
        return [name for name in self.weights if not (self.folder / name).exists()]

    @property
    def config(self) -> Path:
        return self.folder / _CONFIGS[self.format]

    def vocab_size(self) -> int:
        config = read_json(self.config)
        size = (config.get("text_config") or config).get("vocab_size")
        return size if isinstance(size, int) and size > 0 else UNSTATED_SIZE

    def weight_files(self) -> list[Path]:
        """Returns the paths of the weights, after downloading any that a hub model lacks."""
        if not self.weights:
            expected = " or ".join(name for name in _WEIGHTS[self.format] if _INDEX not in name)
            if self.hub_failure:
                raise Unavailable(self.hub_failure)
            raise MissingFile(f"{self.name} has no weights. Expected {expected}.")
        if self.needs_download:
            _fetch_weights(self.name, self.folder, self.missing_weights())
        if missing := self.missing_weights():
            raise MissingFile(
                f"{self.name} lacks {len(missing)} of its {len(self.weights)} weight file(s): "
                f"{brief(', '.join(missing))}. Download or copy the model again."
            )
        return [self.folder / name for name in self.weights]


def matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    """Returns the sorted names that match any pattern. A * stays within one folder."""
    matches = []
    for name in names:
        at_its_depth = [pattern for pattern in patterns if pattern.count("/") == name.count("/")]
        if any(fnmatch(name, pattern) for pattern in at_its_depth):
            matches.append(name)
    return sorted(matches)


def _shards_in(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{index} has no weight_map. Get the file again.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or "/" in shard:
            raise UserError(
                f"{index} lists {brief(shard)}, which is not the name of a file beside it. "
                "Get the file again."
            )
    return sorted(set(weight_map.values()))


def _weights_of(kind: Format, folder: Path, listing: list[str]) -> tuple[str, ...]:
    for pattern in _WEIGHTS[kind]:
        names = matching(listing, (pattern,))
        if names and pattern.endswith(_INDEX):
            if not (folder / pattern).exists():
                continue
            names = _shards_in(folder / pattern)
            if set(names).isdisjoint(listing):
                continue  # it came without its shards, or outlived them
        if names:
            return tuple(names)
    return ()


def choose_files(
    name: str, folder: Path, listing: list[str], on_hub: bool, prefer: Format | None = None
) -> ModelFiles:
    """Chooses the model's format and weight files from the names in `listing`."""
    # Many of Mistral's repositories hold both formats. Such a folder was made for mistral-finetune.
    prefer = prefer or ("hf" if on_hub else "mistral")
    order: list[Format] = ["hf", "mistral"] if prefer == "hf" else ["mistral", "hf"]
    formats = [kind for kind in order if _CONFIGS[kind] in listing]
    if not formats:
        message = f"{name} has neither config.json nor params.json, so it is not a model."
        if "adapter_config.json" in listing:
            message += " It holds an adapter: give its base model here."
        raise MissingFile(message)
    for kind in formats:
        if weights := _weights_of(kind, folder, listing):
            return ModelFiles(name, folder, format=kind, weights=weights, on_hub=on_hub)
    return ModelFiles(name, folder, format=formats[0], weights=(), on_hub=on_hub)


def split_revision(model: str) -> tuple[str, str | None]:
    """Splits a hub id from the @revision that it may end in."""
    repo, _, revision = model.partition("@")
    return repo, revision or None


def _as_path(model: str) -> Path:
    return Path(model).expanduser() if model.startswith("~/") else Path(model)


def _folder_or_snapshot(model: str) -> Path | Snapshot:
    path = _as_path(model)
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise UserError(f"{model} is a file. Give the folder that holds it.")
    repo, revision = split_revision(model)
    if repo and revision and _as_path(repo).is_dir():
        raise UserError(
            f"{repo} is a folder, and only a Hugging Face id has revisions. "
            f"Remove @{brief(revision)}."
        )
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./+-]*)?", model) or ".." in model:
        raise MissingFile(
            f"{brief(model)} does not exist. "
            "Give a model folder, or a Hugging Face id such as owner/name or owner/name@revision."
        )
    owner = Path(repo).parent
    if owner.is_dir():  # a mistyped path must not fetch a stranger's model
        raise MissingFile(
            f"{model} does not exist. It is read as a path, since {owner} is a folder here. "
            "For the Hugging Face id, rename that folder or work from another."
        )
    return _fetch_small_files(repo, revision)


def locate_folder(model: str) -> tuple[Path, bool]:
    """Returns the folder with a model's small files, and whether they came from the hub."""
    found = _folder_or_snapshot(model)
    if isinstance(found, Snapshot):
        return found.folder, True
    return found, False


def locate(model: str, prefer_hf: bool = False, prefer: Format | None = None) -> ModelFiles:
    """Finds a model's files, but downloads no weights. `prefer` decides between two formats."""
    if prefer_hf:
        prefer = "hf"
    found = _folder_or_snapshot(model)
    if isinstance(found, Snapshot):
        repo, _ = split_revision(model)
        files = choose_files(repo, found.folder, found.listing, on_hub=True, prefer=prefer)
        return replace(files, hub_failure=found.failure)
    listing = [path.name for path in found.iterdir()]
    return choose_files(str(found), found, listing, on_hub=False, prefer=prefer)


def _fetch_small_files(repo: str, revision: str | None) -> Snapshot:
    """Downloads all that a model needs but its weights, or falls back on a cached snapshot."""
    from huggingface_hub import errors, is_offline_mode
    from huggingface_hub.utils import disable_progress_bars

    try:
        snapshot = _list_files(repo, revision)
        with disable_progress_bars():
            _download(repo, snapshot.folder, matching(snapshot.listing, _SMALL_FILES))
        return snapshot
    except Exception as error:
        is_from_the_disk = explain(error) is not None
        cached = _cached_folder(repo, revision)
        # A commit stays what it was, even once the hub has dropped it. A branch does not.
        is_commit = COMMIT.fullmatch(revision or "")
        is_gone = isinstance(error, errors.RevisionNotFoundError) and not is_commit
        if cached is None or is_gone or not _is_usable(repo, cached):
            if is_from_the_disk:
                raise
            raise download_error(repo, revision, error) from error
        failure = str(download_error(repo, revision, error))
        if is_from_the_disk:
            failure = f"The Hugging Face cache can't take the rest of {repo}: {cause_of(error)}"
    if not is_offline_mode():
        log.warning(f"{failure} Using commit {cached.name[:12]}, from the cache.")
    return Snapshot(cached, file_names(cached), failure)


def _fetch_weights(repo: str, folder: Path, names: list[str]) -> None:
    """Downloads them into a snapshot's folder. Any that the commit lacks stay missing."""
    try:
        _require_room(repo, folder, names)
        _download(repo, folder, names, may_lack=True)
    except Exception as error:
        if explain(error) is not None:  # the disk is at fault
            raise
        raise download_error(repo, folder.name, error) from error


def _require_room(repo: str, folder: Path, names: list[str]) -> None:
    """Refuses a download that would fill the disk, before any of it is fetched."""
    from huggingface_hub import errors, hf_hub_download

    def size_of(name: str) -> int:
        try:
            file = hf_hub_download(repo, name, revision=folder.name, dry_run=True)
        except errors.RemoteEntryNotFoundError:
            return 0
        return (file.file_size or 0) if file.will_download else 0

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        size = sum(pool.map(size_of, names))
    require_space(folder, size, f"the download of {repo}")


def _list_files(repo: str, revision: str | None) -> Snapshot:
    """Returns the revision's snapshot folder and file names, and caches the names."""
    from huggingface_hub import constants, model_info, resolve_revision

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    snapshots = cache / f"models--{repo.replace('/', '--')}" / "snapshots"
    commit = COMMIT.fullmatch(revision or "")
    if commit and (listing := _cached_listing(repo, snapshots / commit[0])):
        return Snapshot(snapshots / commit[0], listing)
    info = model_info(repo, revision=revision)
    if not COMMIT.fullmatch(info.sha or ""):
        raise ValueError("its answer names no commit")
    resolve_revision(repo, revision=revision)  # caches the branch's commit, for offline use
    folder = snapshots / str(info.sha)
    listing = [file.rfilename for file in info.siblings or []]
    with suppress(OSError):  # a shared cache may be read-only
        write_json(_listing_file(folder), {"files": listing})
    return Snapshot(folder, listing)


def _download(repo: str, folder: Path, names: list[str], may_lack: bool = False) -> None:
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str) -> None:
        try:
            hf_hub_download(repo, name, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            if not may_lack:
                raise

    with naming_a_full_cache(), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(fetch, [name for name in names if not (folder / name).exists()]))


def _listing_file(folder: Path) -> Path:
    """Returns a path in the hub's cache, so that it is copied and removed with the snapshot."""
    return folder.parents[1] / "shardtune" / f"{folder.name}.json"


def _cached_listing(repo: str, folder: Path) -> list[str]:
    """Returns the file names that any program's earlier download cached, or else none."""
    from huggingface_hub import errors, get_cached_repo_tree

    if _listing_file(folder).exists():
        return read_json(_listing_file(folder))["files"]
    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return []


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "params.json", "tokenizer_config.json"):
        try:
            found = try_to_load_from_cache(repo, name, revision=revision)
        except ValueError:  # the hub allows no such id
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def _is_usable(repo: str, folder: Path) -> bool:
    """Returns whether it has the config and tokenizer, which a partial download may lack."""
    listing = _cached_listing(repo, folder)
    missing = set(listing) - set(file_names(folder))
    if "tokenizer.json" not in listing and any(map(_OTHER_TOKENIZERS.fullmatch, missing)):
        return False
    return missing.isdisjoint(_NEEDED_IF_LISTED)
