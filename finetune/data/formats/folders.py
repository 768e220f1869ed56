"""Sorts a folder's files into data and the rest, and finds its held-out splits by their names."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from finetune.data.formats.rows import DOCUMENTS, MARKDOWN, SUFFIXES, suffix_of, uncompressed_name

# What datasets.save_to_disk writes beside the data.
_DATASETS_NOTES = ("dataset_info.json", "state.json")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_SYSTEM_PREFIXES = ("._", "~$")  # macOS's attributes, and Office's locks
_RUN_FILES = ("run.json", "run.log")
_RUN_LOCK = ".lock"
# These describe the data, or are the copies of it that `datasets` and our own commands leave.
_ABOUT_THE_DATA = re.compile(
    r"(readme([._-][a-z]{2})*|licen[cs]e(-mit|-apache)?|copying|changelog|citation)"
    r"(\.(md|markdown|txt|rst|cff|bib))?|\..*|cache-\w+\.arrow|.*\.(ya?ml|original|corrected)",
    re.IGNORECASE,
)
_HELD_OUT_WORDS = {
    *("test", "testing", "valid", "validation", "validate", "val", "dev", "eval", "evaluation"),
    *("holdout", "heldout"),
}
_FILLER_WORDS = {"data", "dataset", "set", "split", "of", "part"}


class Listing(NamedTuple):
    files: list[Path]
    left_out: list[Path]


def _is_bookkeeping(name: str, siblings: set[str]) -> bool:
    if name.startswith(_SYSTEM_PREFIXES) or name.lower() in _SYSTEM_FILES:
        return True
    if name.startswith("."):
        return suffix_of(Path(name)) not in SUFFIXES
    if name in _DATASETS_NOTES:
        return any(other.endswith(".arrow") for other in siblings)
    return name == "dataset_dict.json"


def _is_data(name: str, siblings: set[str]) -> bool:
    if name.startswith("cache-") and siblings.issuperset(_DATASETS_NOTES):
        return False  # the result of a map or a filter, which repeats the data
    return not name.startswith(".") and suffix_of(Path(name)) in SUFFIXES


def describes_the_data(name: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(Path(name).name))


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    """Says whether data.ignore_files matches the path, or its last parts."""
    return any(
        f"/{name}".endswith(f"/{pattern}") or fnmatch.fnmatchcase(f"/{name}", f"*/{pattern}")
        for pattern in patterns
    )


def _words(name: str) -> list[str]:
    text = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub("(hold|held)[ _-]out", r"\1out", text)
    text = re.sub("(?<=[a-z])(set|data)(?![a-z])", r" \1", text)  # as in testset
    return [word for word in re.findall("[a-z]+", text) if word not in _FILLER_WORDS]


def names_a_held_out_split(name: str) -> bool:
    """Says whether the name means only held-out data, as `test` and `Validation set 2` do."""
    words = _words(name)
    return len(words) == 1 and words[0] in _HELD_OUT_WORDS


def mentions_a_held_out_split(name: str) -> bool:
    return not _HELD_OUT_WORDS.isdisjoint(_words(name))


def _parts(name: str) -> list[str]:
    """Returns a file's stem, and then its folders from the nearest on."""
    path = Path(name)
    return [Path(uncompressed_name(path)).stem, *reversed(path.parent.parts)]


def names_training(name: str) -> bool:
    """Says whether the nearest split in the path is training. In train_test/test.csv it is not."""
    for part in _parts(name):
        if not {"train", "training"}.isdisjoint(_words(part)):
            return True
        if mentions_a_held_out_split(part):
            return False
    return False


class Splits(NamedTuple):
    held_out: set[str]
    doubtful: list[str]


def splits_among(names: list[str]) -> Splits:
    """Returns those of a source's files that are its test or validation split, or may be.

    A word such as `test` is enough if it is the whole name, beside a file that is named for
    training, or beside one that has the same name without it. Otherwise blood_test.csv may be
    either, and blood_test.txt is a text like any other.
    """
    has_training_file = any(map(names_training, names))
    words = {name: _words(" ".join(_parts(name))) for name in names}
    marked = [
        name
        for name in names
        if not names_training(name) and not _HELD_OUT_WORDS.isdisjoint(words[name])
    ]
    if len(marked) == len(names):
        return Splits(set(), [])
    all_words = set(map(tuple, words.values()))
    splits = Splits(set(), [])
    for name in marked:
        has_a_twin = tuple(word for word in words[name] if word not in _HELD_OUT_WORDS) in all_words
        if has_training_file or has_a_twin or any(map(names_a_held_out_split, _parts(name))):
            splits.held_out.add(name)
        elif suffix_of(name) not in DOCUMENTS:
            splits.doubtful.append(name)
    return splits


def is_a_runs_output(path: Path) -> bool:
    """Says whether a run wrote it. A run_dir may lie among the data before that is read."""
    return path.name in _RUN_FILES and (path.parent / _RUN_LOCK).exists()


def _is_skipped_folder(folder: str) -> bool:
    return folder.startswith((".", "__MACOSX"))


def _listing(names_by_folder: dict[Path, set[str]], unreadable: list[Path]) -> Listing:
    files = []
    left_out = list(unreadable)
    for folder, names in names_by_folder.items():
        for name in names:
            if _is_bookkeeping(name, names):
                continue
            if _is_data(name, names):
                files.append(folder / name)
            else:
                left_out.append(folder / name)

    # Beside other data, Markdown describes it.
    markdown = {path for path in files if suffix_of(path) in MARKDOWN}
    if len(markdown) < len(files):
        files = [path for path in files if path not in markdown]
        left_out += markdown
    return Listing(sorted(files), sorted(left_out))


def list_folder(folder: Path) -> Listing:
    names_by_folder = {}
    unreadable = []
    visited = set()

    def on_error(error: OSError) -> None:
        unreadable.append(Path(error.filename))

    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # a loop of links, or a second link to one folder
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_skipped_folder(name))
        here = Path(parent)
        names_by_folder[here] = {name for name in names if not is_a_runs_output(here / name)}
    return _listing(names_by_folder, unreadable)


def list_names(paths: Iterable[Path]) -> Listing:
    """Lists a folder in a bucket or an archive, given the paths of all files within it."""
    names_by_folder: dict[Path, set[str]] = {}
    for path in paths:
        if not any(map(_is_skipped_folder, path.parent.parts)):
            names_by_folder.setdefault(path.parent, set()).add(path.name)
    return _listing(names_by_folder, [])
