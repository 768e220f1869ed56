"""Makes the message of a prompt that was typed, with any images that were given beside it."""

import io
import os
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageOps

from finetune.data.records.images import place_images
from finetune.errors import BadData, UserError, brief
from finetune.io.image_sources import BadImage, ImageSource, is_url
from finetune.io.images import checked
from finetune.tokenizer.conversation import Message, RecordError

_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def checked_images(images: Sequence[Any], key: str) -> list[ImageSource]:
    """Decodes each path or PIL image once, to refuse a bad one. `key` is where they were given."""
    sources = []
    for number, image in enumerate(images, 1):
        if isinstance(image, Image.Image):
            source = ImageSource(f"number {number}", content=_saved(image, key))
        elif not isinstance(image, str | os.PathLike):
            raise UserError(f"{key} takes paths and PIL images, not a {type(image).__name__}.")
        elif is_url(os.fspath(image)):
            raise UserError(f"{key} takes a file, and not a URL. Download the image first.")
        else:
            source = ImageSource(brief(image, 100), os.path.abspath(image))
        try:
            checked(source)
        except BadImage as problem:
            raise BadData(f"{key}: the image {source.name} {problem}.") from None
        sources.append(source)
    return sources


def _saved(image: Image.Image, key: str) -> bytes:
    file = io.BytesIO()
    try:
        upright = ImageOps.exif_transpose(image)
        upright.save(file, "PNG" if upright.mode in _MODES_OF_PNG else "TIFF")
    except (OSError, ValueError) as error:
        raise BadData(f"{key}: an image can't be read ({brief(error)}). Open it again.") from None
    return file.getvalue()


def typed_message(prompt: str, images: list[ImageSource]) -> Message:
    """Returns the user's message. Its images precede the text, unless that has a mark for each."""
    message = Message("user", prompt)
    try:
        place_images([message], images)
    except RecordError as error:
        raise UserError(f"The prompt {brief(prompt, 40)!r} can't be used: {error}.") from None
    return message
