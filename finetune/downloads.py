"""Fetches files of one commit from the Hugging Face hub, or makes do with those in its cache."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from finetune.errors import UserError, cause_of, explain, log
from finetune.hub_errors import hub_message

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


def fetch_snapshot(repo: str, revision: str | None, patterns: tuple[str, ...]) -> Snapshot:
    """Downloads the top-level files that match."""
    from huggingface_hub import errors, is_offline_mode, list_repo_files, snapshot_download

    try:
        with _without_progress_bars():
            downloaded = snapshot_download(
                repo, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"]
            )
        folder = Path(downloaded)
        listing = _cached_listing(repo, folder.name) or list_repo_files(repo, revision=folder.name)
        return Snapshot(folder, listing)
    except Exception as error:
        failure = hub_message(repo, revision, error)
        cached = _cached_folder(repo, revision)
        # A commit stays what it was, even once the hub has dropped it. A branch does not.
        is_commit = _COMMIT.fullmatch(revision or "")
        is_gone = isinstance(error, errors.RevisionNotFoundError) and not is_commit
        if cached is None or is_gone or not _is_usable(repo, cached):
            if _is_from_the_disk(error):
                raise
            raise UserError(failure) from error
        if _is_from_the_disk(error):
            failure = f"The Hugging Face cache can't take the rest of {repo}: {cause_of(error)}"
    if not is_offline_mode():
        log.warning(f"{failure} Going on with commit {cached.name[:12]}, from the cache.")
    return Snapshot(cached, _names(cached), failure)


def fetch_files(repo: str, folder: Path, names: tuple[str, ...]) -> None:
    """Into the folder of a snapshot. Any that the commit lacks stay missing."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    commit = folder.name
    try:
        snapshot_download(repo, revision=commit, allow_patterns=list(map(glob.escape, names)))
        for name in names:
            if not (folder / name).exists():  # that call may hide a failure, and this one won't
                with suppress(errors.RemoteEntryNotFoundError):
                    hf_hub_download(repo, name, revision=commit)
    except Exception as error:
        if _is_from_the_disk(error):
            raise
        raise UserError(hub_message(repo, commit, error)) from error


def _is_from_the_disk(error: Exception) -> bool:
    return explain(error) is not None


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def _cached_listing(repo: str, commit: str) -> list[str]:
    """Empty unless an earlier download kept it."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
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
    listing = _cached_listing(repo, folder.name)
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
