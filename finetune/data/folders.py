"""Which of a folder's files are data."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from finetune.data.suffixes import MARKDOWN, SUFFIXES, suffix_of

# What datasets.save_to_disk writes beside the data.
_DATASETS_NOTES = ("dataset_info.json", "state.json")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_SYSTEM_PREFIXES = ("._", "~$")  # macOS's attributes, and Office's locks
_RUN_FILES = ("run.json", "run.log")
_RUN_LOCK = ".lock"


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


def is_a_runs_output(path: Path) -> bool:
    """A run_dir may lie among the data, or be its folder, and is made before the data is read."""
    return path.name in _RUN_FILES and (path.parent / _RUN_LOCK).exists()


def _is_passed_over(folder: str) -> bool:
    return folder.startswith((".", "__MACOSX"))


def _sorted_out(names_by_folder: dict[Path, set[str]], unreadable: list[Path]) -> Listing:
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
        folders[:] = sorted(name for name in folders if not _is_passed_over(name))
        here = Path(parent)
        names_by_folder[here] = {name for name in names if not is_a_runs_output(here / name)}
    return _sorted_out(names_by_folder, unreadable)


def list_names(paths: Iterable[Path]) -> Listing:
    """Of a folder in a bucket or an archive, from the paths of all files within it."""
    names_by_folder: dict[Path, set[str]] = {}
    for path in paths:
        if not any(map(_is_passed_over, path.parent.parts)):
            names_by_folder.setdefault(path.parent, set()).add(path.name)
    return _sorted_out(names_by_folder, [])
