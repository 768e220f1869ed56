"""Fetches files of one commit from the Hugging Face hub, or makes do with those in its cache."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from finetune.errors import cause_of, explain, log
from finetune.files import read_json, require_space, write_json
from finetune.hub_errors import hub_error, hub_message, naming_a_full_cache

_DOWNLOADS_AT_ONCE = 8
_COMMIT = re.compile(r"[0-9a-f]{40}")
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


def matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    matches = []
    for name in names:
        at_its_depth = [pattern for pattern in patterns if pattern.count("/") == name.count("/")]
        if any(fnmatch(name, pattern) for pattern in at_its_depth):
            matches.append(name)
    return sorted(matches)


def fetch_snapshot(repo: str, revision: str | None, patterns: tuple[str, ...]) -> Snapshot:
    """Downloads the files that match. A * in a pattern stays within one folder."""
    from huggingface_hub import errors, is_offline_mode

    try:
        snapshot = _listed(repo, revision)
        with _without_progress_bars():
            _download(repo, snapshot.folder, matching(snapshot.listing, patterns))
        return snapshot
    except Exception as error:
        failure = hub_message(repo, revision, error)
        cached = _cached_folder(repo, revision)
        # A commit stays what it was, even once the hub has dropped it. A branch does not.
        is_commit = _COMMIT.fullmatch(revision or "")
        is_gone = isinstance(error, errors.RevisionNotFoundError) and not is_commit
        if cached is None or is_gone or not _is_usable(repo, cached):
            if _is_from_the_disk(error):
                raise
            raise hub_error(repo, revision, error) from error
        if _is_from_the_disk(error):
            failure = f"The Hugging Face cache can't take the rest of {repo}: {cause_of(error)}"
    if not is_offline_mode():
        log.warning(f"{failure} Going on with commit {cached.name[:12]}, from the cache.")
    return Snapshot(cached, _names(cached), failure)


def fetch_files(repo: str, folder: Path, names: tuple[str, ...]) -> None:
    """Into the folder of a snapshot. Any that the commit lacks stay missing."""
    try:
        _require_room(repo, folder, names)
        _download(repo, folder, names, may_lack=True)
    except Exception as error:
        if _is_from_the_disk(error):
            raise
        raise hub_error(repo, folder.name, error) from error


def _require_room(repo: str, folder: Path, names: tuple[str, ...]) -> None:
    """Refuses a download that would fill the disk, before any of it is fetched."""
    from huggingface_hub import errors, hf_hub_download

    def size_of(name: str) -> int:
        try:
            file = hf_hub_download(repo, name, revision=folder.name, dry_run=True)
        except errors.RemoteEntryNotFoundError:
            return 0
        if not file.will_download:
            return 0
        return file.file_size or 0

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        size = sum(pool.map(size_of, [name for name in names if not (folder / name).exists()]))
    require_space(folder, size, f"the download of {repo}")


def _listed(repo: str, revision: str | None) -> Snapshot:
    """One answer gives the commit and its files. Some mirrors can list only a branch."""
    from huggingface_hub import constants, model_info, resolve_revision

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    snapshots = cache / f"models--{repo.replace('/', '--')}" / "snapshots"
    is_commit = revision and _COMMIT.fullmatch(revision)
    if is_commit and (listing := _cached_listing(repo, snapshots / str(revision))):
        return Snapshot(snapshots / str(revision), listing)
    info = model_info(repo, revision=revision)
    if not _COMMIT.fullmatch(info.sha or ""):
        raise ValueError("its answer names no commit")
    resolve_revision(repo, revision=revision)  # which notes the branch's commit, for offline use
    folder = snapshots / str(info.sha)
    listing = [file.rfilename for file in info.siblings or []]
    with suppress(OSError):  # a shared cache may be read-only
        write_json(_listing_file(folder), {"files": listing})
    return Snapshot(folder, listing)


def _download(repo: str, folder: Path, names: Sequence[str], may_lack: bool = False) -> None:
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str) -> None:
        try:
            hf_hub_download(repo, name, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            if not may_lack:
                raise

    with naming_a_full_cache(), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(fetch, [name for name in names if not (folder / name).exists()]))


def _is_from_the_disk(error: Exception) -> bool:
    return explain(error) is not None


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def _listing_file(folder: Path) -> Path:
    """In the hub's cache, so that it is copied and removed with the files."""
    return folder.parents[1] / "shardtune" / f"{folder.name}.json"


def _cached_listing(repo: str, folder: Path) -> list[str]:
    """Empty unless an earlier download kept it: ours, or another program's."""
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
    """Another program fetches fewer files than we do, and a download may have been cut short."""
    listing = _cached_listing(repo, folder)
    missing = set(listing) - set(_names(folder))
    if "tokenizer.json" not in listing and any(map(_OTHER_TOKENIZERS.fullmatch, missing)):
        return False
    return missing.isdisjoint(_NEEDED_IF_LISTED)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    was_quiet = are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if not was_quiet:
            enable_progress_bars()
