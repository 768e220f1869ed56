"""Makes the message of a prompt that was typed, with any images that were given beside it."""

import os
from collections.abc import Sequence
from typing import Any

from PIL import Image

from finetune.data.fields import ReadState
from finetune.data.records.images import place, source_of
from finetune.data.values import with_data_urls
from finetune.errors import BadData, UserError, brief
from finetune.io.image_sources import BadImage, ImageSource, is_url
from finetune.io.images import checked
from finetune.tokenizer.conversation import Message, RecordError


def checked_images(images: Sequence[Any], key: str) -> list[ImageSource]:
    """Decodes each path or PIL image once, to refuse a bad one. `key` is where they were given."""
    sources = []
    for image in images:
        if not isinstance(image, str | os.PathLike | Image.Image):
            raise UserError(f"{key} takes paths and PIL images, not a {type(image).__name__}.")
        if isinstance(image, str) and is_url(image):
            raise UserError(f"{key} takes a file, and not a URL. Download the image first.")
        try:
            written = os.fspath(image) if isinstance(image, os.PathLike) else with_data_urls(image)
            source = source_of(written, ReadState())
            checked(source)
        except BadImage as problem:
            raise BadData(f"{key}: the image {source.name} {problem}.") from None
        except (RecordError, TypeError) as error:
            raise BadData(f"{key}: {error}.") from None
        sources.append(source)
    return sources


def typed_message(prompt: str, images: list[ImageSource]) -> Message:
    """Returns the user's message. Its images precede the text, unless that has a mark for each."""
    message = Message("user", prompt)
    try:
        if images:  # or a mark is only text
            place([message], images)
    except RecordError as error:
        raise UserError(f"The prompt {brief(prompt, 40)!r} can't be used: {error}.") from None
    return message
