"""Names a record's images in a row of `generate`, so that the row can be read from any folder."""

import base64
import io
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from finetune.data.records.generated import origin_of
from finetune.data.values import clean_name
from finetune.io import cache_folder
from finetune.io.image_sources import ImageSource, read_bytes
from finetune.tokenizer.conversation import Conversation

_KEYS = ("image", "images", "image_url", "url", "path", "file_name", "file_names")


def _lasting_name(source: ImageSource) -> str:
    """Returns an absolute path or a URL, or a data URL for an image that has no file of its own."""
    content = source.content
    if content is None and Path(source.location).is_relative_to(cache_folder.folder()):
        content = read_bytes(Path(source.location))
    if content is None:
        return source.location
    kind = Image.open(io.BytesIO(content)).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def with_lasting_names(
    fields: Any, images: list[ImageSource], folder: str, columns: Collection[str]
) -> Any:
    """Returns the record with its images named anew. `columns` are further keys that hold some."""
    keys = {*_KEYS, *map(clean_name, columns)}
    by_value = {source.location or source.content: source for source in images}

    def renamed(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: renamed(item, clean_name(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [renamed(item, key) for item in value]
        source = None
        if isinstance(value, bytes):
            source = by_value.get(value)
        elif isinstance(value, str) and key in keys:
            source = by_value.get(os.path.abspath(os.path.join(folder, value.strip())))
        return _lasting_name(source) if source else value

    return renamed(fields, "") if images else fields


def origin_with_images(asked: Conversation | str) -> dict[str, Any]:
    """Returns `origin_of` the prompt, with each image as a part of its message."""
    if isinstance(asked, str) or not asked.images:
        return origin_of(asked)
    origin = origin_of(replace(asked, messages=[replace(m, images=[]) for m in asked.messages]))
    written_messages = origin.get("messages") or origin["prompt"]
    for message, written in zip(asked.messages, written_messages, strict=True):
        if message.images:
            parts = [{"type": "text", "text": message.texts[0]}]
            for source, text in zip(message.images, message.texts[1:], strict=True):
                parts.append({"type": "image", "image": _lasting_name(source)})
                parts.append({"type": "text", "text": text})
            written["content"] = [part for part in parts if part.get("text") != ""]
    return origin
