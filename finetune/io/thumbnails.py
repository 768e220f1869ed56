"""Small copies of the images that shown answers are about, which a run's folder keeps.

Rows list them under `thumbnails`, by the digests of their images' pixels.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from finetune.errors import warning_on_failure
from finetune.io.files import atomic
from finetune.io.images import decoded, known

FOLDER = "thumbnails"
PATTERN = "[0-9a-f]" * 16 + ".jpg"
_KEY = "thumbnails"
_MOST = 4  # for one prompt, of which the last are kept
_SIDE = 320  # pixels
_NAME = re.compile("[0-9a-f]{16}")
_JPEG_START = b"\xff\xd8\xff"


def fields_for(prompt: Iterable[int]) -> dict[str, list[str]]:
    """Returns what a row about these tokens gains, which is nothing if they have no image."""
    names = [f"{-int(token):016x}" for token in dict.fromkeys(prompt) if token < 0]
    return {_KEY: names[-_MOST:]} if names else {}


def names_in(row: dict[str, object]) -> tuple[str, ...]:
    """Returns a row's thumbnails. A run folder may be anyone's, so other text is passed over."""
    names = row.get(_KEY)
    if not isinstance(names, list):
        return ()
    return tuple(name for name in names if isinstance(name, str) and _NAME.fullmatch(name))


def _path(run_dir: Path, name: str) -> Path:
    return run_dir / FOLDER / f"{name}.jpg"


def keep(run_dir: Path, row: dict[str, object]) -> None:
    """Writes those of the row's thumbnails that the folder lacks."""
    for name in names_in(row):
        if _path(run_dir, name).exists():
            continue
        with warning_on_failure("The report does not show that image."):
            image = decoded(known[-int(name, 16)].read())
            image.thumbnail((_SIDE, _SIDE))
            with atomic(_path(run_dir, name)) as partial:
                image.save(partial, "JPEG", quality=80)


def read(run_dir: Path, name: str) -> bytes | None:
    """Returns a thumbnail, unless it is missing, is no JPEG, or is a link to a file elsewhere."""
    path = _path(run_dir, name)
    if not path.is_file() or path.resolve() != _path(run_dir.resolve(), name):
        return None
    content = path.read_bytes()
    return content if content.startswith(_JPEG_START) else None
