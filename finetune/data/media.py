"""Recognises the fields and the values that hold images, audio or video."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from finetune.data.values import MAX_COLUMNS, as_flag, parse_cell
from finetune.tokenizer.conversation import RecordError

_ENDING = r"s?(_?(url|path|file|file_?name|bytes|data|base64)s?)?(_?(?P<number>\d+)s?)?"
_IMAGE_NAME = re.compile(rf"(input_)?(image|img|picture|photo){_ENDING}")
_OTHER_NAME = re.compile(rf"(input_)?(?P<kind>audio|video){_ENDING}")
_OTHER_CONTAINERS = re.compile("inline_?data|file_?data|pixel_values")
# The columns in which the metadata file of a folder names its images.
FILE_COLUMN = re.compile(r"(.*_)?file_names?")

_SUFFIXES = {
    "image": "png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[pgb]m|hei[cf]",
    "audio": "wav|mp3|flac|ogg|opus|m4a|aac",
    "video": "mp4|m4v|mov|mkv|avi|webm|mpe?g|wmv",
}
_KINDS = "|".join(f"(?P<{kind}>{suffixes})" for kind, suffixes in _SUFFIXES.items())
_SUFFIX = re.compile(rf"\.(?:{_KINDS})\Z", re.IGNORECASE)
MENTIONS_A_FILE = re.compile(rf"\.(?:{_KINDS})\b", re.IGNORECASE)
_DATA_URL = re.compile(r"data:(image|audio|video)/", re.IGNORECASE)
# PNG, JPEG, GIF and WebP, in base64 with no data URL around it.
BARE_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40}")
_LONGEST_NAME = 2**13  # characters of a path or a URL

_NO_VALUE = ("", "[]", "{}", "nan", "null", "none", "n/a")
_OPENS_A_LIST = re.compile(r"""\[\s*(['"{\]]|null\b)|\{\s*['"]""")
_BETWEEN_NUMPY_TEXTS = re.compile(r"'\s+'")
_BEFORE_A_URL = re.compile(r"(?<![\s,;|])[\s,;|]+(?=https?://|data:)")
_AFTER_A_FILE = re.compile(rf"(\.(?:{'|'.join(_SUFFIXES.values())})) *[,;|\r\n]\s*", re.IGNORECASE)


@lru_cache(2 * MAX_COLUMNS)
def kind_named(name: str) -> str | None:
    """Returns image, audio or video if a field's or a part's clean name says so, or else None."""
    if _IMAGE_NAME.fullmatch(name):
        return "image"
    if other := _OTHER_NAME.fullmatch(name):
        return other["kind"]
    return "media" if _OTHER_CONTAINERS.fullmatch(name) else None


def number_in(name: str) -> int:
    """Returns the number in a name such as image_2, or -1 if it has none."""
    match = _IMAGE_NAME.fullmatch(name)
    return int(match["number"]) if match and match["number"] else -1


def kind_of_file(name: str) -> str | None:
    """Returns image, audio or video, if a path's or a URL's suffix or a data URL's type says so."""
    if inline := _DATA_URL.match(name):
        return inline[1].lower()
    if len(name) > _LONGEST_NAME:
        return None
    suffix = _SUFFIX.search(name.partition("?")[0] if "://" in name else name)
    return suffix and suffix.lastgroup


def is_embedded(value: Any) -> bool:
    """Says whether one item holds a file's bytes, and does not only point at a file."""
    if isinstance(value, dict):
        return bool(value.get("bytes"))
    if isinstance(value, str):
        return value.startswith("data:") or bool(BARE_BASE64.match(value))
    return isinstance(value, bytes)


def looks_like_images(value: Any) -> bool:
    """Says whether a value is one or more images by its own look, whatever its field is called."""
    with suppress(RecordError):
        for item in items_in(value)[:1]:
            name = item.get("path") or item.get("url") if isinstance(item, dict) else item
            kind = kind_of_file(name) if isinstance(name, str) else None
            return kind == "image" if kind else is_embedded(item)
    return False


def is_an_image_feature(value: Any) -> bool:
    """Says whether it has the form in which `datasets` stores an image, or a list of them."""
    item = value[0] if isinstance(value, list) and value else value
    is_stored = isinstance(item, dict) and item.keys() <= {"bytes", "path"}
    return is_stored and isinstance(item.get("bytes"), bytes | str) and looks_like_images(item)


def is_empty(value: Any) -> bool:
    """Says whether a field for media holds none, in any of the ways in which tables say that."""
    if isinstance(value, dict | list):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str) and len(value) > _LONGEST_NAME:
        return False
    if isinstance(value, str) and value.strip().lower() in _NO_VALUE:
        return True
    return value is None or as_flag(value) is False


def items_in(value: Any) -> list[Any]:
    """Returns each image of a field, which may be a list, or a cell that names several files."""
    if isinstance(value, str):
        value = _split(value.strip())
    return [item for item in (value if isinstance(value, list) else [value]) if not is_empty(item)]


def _split(cell: str) -> Any:
    if _OPENS_A_LIST.match(cell):
        return parse_cell(_BETWEEN_NUMPY_TEXTS.sub("', '", cell), "the list of images")
    if cell.startswith("[") and cell.endswith("]"):
        cell = cell[1:-1].strip()
    if cell.startswith(("http://", "https://", "data:")):
        return _BEFORE_A_URL.split(cell)
    return _AFTER_A_FILE.sub("\\1\0", cell).split("\0")
