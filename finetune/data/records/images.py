"""Reads a record's images, and puts each in its place among the messages."""

import base64
import binascii
import os
import re
from typing import Any

from finetune.data.dialects.content import TurnContent
from finetune.data.fields import ReadState
from finetune.data.values import Fields, clean_name, list_of
from finetune.errors import brief
from finetune.io.image_sources import ImageSource, is_url
from finetune.tokenizer.conversation import IMAGE_MARK, Message, RecordError

IMAGE_FIELDS = ("images", "image")
UNPLACED = ImageSource("")  # a mark whose image the record lists elsewhere
# LLaVA's data sets put a line break between a mark and the text, and no server writes one there.
_MARK_ON_ITS_LINE = re.compile(rf"{IMAGE_MARK}\n|\n{IMAGE_MARK}\Z")


def source_of(value: Any, state: ReadState) -> ImageSource:
    """Reads one image as a record gives it: a path, a URL, a data URL, or its bytes."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("url") or value.get("path")
    if isinstance(value, bytes):
        return ImageSource("in the record", content=value)
    if not isinstance(value, str) or not value.strip():
        raise RecordError("an image should be a path, a URL or the image's bytes")
    text = value.strip()
    if text.startswith("data:"):
        try:
            return ImageSource("in the record", content=base64.b64decode(text.partition(",")[2]))
        except (binascii.Error, ValueError):
            raise RecordError("an image's data URL is not valid base64. Write it again") from None
    if is_url(text):
        return ImageSource(brief(text.partition("?")[0], 100), text, hosts=state.image_hosts)
    return ImageSource(brief(text, 100), os.path.abspath(os.path.join(state.folder, text)))


def _read_image_part(part: Fields, content: TurnContent, state: ReadState) -> None:
    value = part.take("image", "image_url", "url", "path")
    content.text += IMAGE_MARK
    content.images.append(UNPLACED if value is None else source_of(value, state))


IMAGE_PART_TYPES = dict.fromkeys(("image", "image_url", "input_image"), _read_image_part)


def take_images(fields: Fields, state: ReadState) -> list[ImageSource]:
    """Takes the images that a record lists beside its messages."""
    names = [clean_name(state.columns["images"])] if "images" in state.columns else IMAGE_FIELDS
    value = fields.take(*(name for name in names if name not in state.ignored))
    if value is None:
        return []
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = list_of(value, "the images")
    return [source_of(item, state) for item in (value if isinstance(value, list) else [value])]


def place_images(messages: list[Message], listed: list[ImageSource]) -> None:
    """Gives each mark its image. Without any mark, the images precede the first question."""
    questions = [message for message in messages if message.role == "user"]
    for message in questions:
        if listed and not message.images and IMAGE_MARK in message.content:
            message.content = _MARK_ON_ITS_LINE.sub(IMAGE_MARK, message.content)
            message.images = [UNPLACED] * message.content.count(IMAGE_MARK)
        if message.images and message.content.count(IMAGE_MARK) != len(message.images):
            raise RecordError(
                f"a message has both image parts and {IMAGE_MARK} in its text. Keep the parts"
            )
    marks = sum(message.images.count(UNPLACED) for message in questions)
    if listed and not any(message.images for message in questions):
        if not questions:
            raise RecordError("there are images, but no user message to show them in")
        questions[0].content = IMAGE_MARK * len(listed) + questions[0].content
        questions[0].images = listed
    elif marks != len(listed):
        raise RecordError(
            f"there are {len(listed)} image(s), and {marks} mark(s) for them in the user's "
            "messages. Give each image one mark"
        )
    else:
        remaining = iter(listed)
        for message in questions:
            message.images = [next(remaining) if own is UNPLACED else own for own in message.images]
