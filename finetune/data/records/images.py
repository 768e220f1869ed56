"""Reads a record's images, and puts each in its place among the messages."""

import base64
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urljoin, urlsplit

from finetune.data import media
from finetune.data.dialects.content import TurnContent
from finetune.data.fields import MESSAGE, PART, ReadState
from finetune.data.values import Fields, clean_name, fields_of
from finetune.errors import brief
from finetune.io.image_sources import ImageSource, is_url, public_name
from finetune.io.images import data_url
from finetune.tokenizer.conversation import IMAGE_MARK, Message, RecordError

TEMPLATE_IMAGES = "data.images"  # the field for those that data.prompt shows, in its order
HAS_IMAGES, BARE_MARK = "has_images", "bare_mark"  # notes on a record
# LLaVA's data sets put a line break between a mark and the text, and no server writes one there.
_MARK_ON_ITS_LINE = re.compile(rf"{IMAGE_MARK}\n|\n{IMAGE_MARK}\Z")
_OTHER_URL = re.compile(r"[a-z][a-z\d+]+://", re.IGNORECASE)
# Where the APIs' parts and a table's Image feature have an image, from the most direct on.
_BYTES = ("bytes", "base64", "data")
_PLACES = ("image", "image_url", "source", "url", "path", "file_uri", "fileuri", "value")
_MIME_TYPES = ("media_type", "mime_type", "mimetype")
_DESCRIPTIONS = ("detail", "format", "source_type", *_MIME_TYPES)
_UPLOADED = ("file_id", "s3location")
_UNTYPED_PARTS = ("image", "image_url", "inline_data", "inlinedata", "file_data", "filedata")


# One image


def _refuse_audio_and_video(kind: str | None, name: str) -> None:
    if kind in ("audio", "video"):
        raise RecordError(f"the image {name} is {kind}, which can't be trained on. Remove it")


def _in_the_record(content: bytes | str, name: str = "in the record") -> ImageSource:
    """Returns the source for an image's bytes, which may be in base64 or in a data URL."""
    if isinstance(content, bytes):
        return ImageSource(name, content=content)
    header, _, text = content.partition(",") if content.startswith("data:") else ("", "", content)
    _refuse_audio_and_video(media.kind_of_file(header), name)
    if header and not header.lower().endswith(";base64"):
        return ImageSource(name, content=unquote_to_bytes(text.encode(errors="replace")))
    try:  # This takes either alphabet, with or without its padding.
        return ImageSource(name, content=base64.urlsafe_b64decode(unquote(text) + "=="))
    except ValueError:
        raise RecordError(f"the image {name} is not valid base64. Write it again") from None


def _local_path(text: str, folder: str) -> str:
    if text.lower().startswith("file://"):
        text = unquote(text[len("file://") :]).removeprefix("localhost")
    path = Path(folder, os.path.expanduser(text))
    if "\\" in text and not os.path.exists(path):
        path = Path(folder, os.path.expanduser(text.replace("\\", "/")))
    if ".." in path.parts:  # which leads elsewhere from a folder that is a link
        # A link after the last one stays in the path, since it may be pointed at other images.
        after = len(path.parts) - path.parts[::-1].index("..")
        return os.path.join(os.path.realpath(Path(*path.parts[:after])), *path.parts[after:])
    return os.path.abspath(path)


def _at(text: str, state: ReadState) -> ImageSource:
    """Returns the source for a path or a URL. Remote data never leads to a local file."""
    name = public_name(text)
    _refuse_audio_and_video(media.kind_of_file(text), name)
    try:
        if is_url(state.remote) and not urlsplit(text).scheme:
            text = urljoin(state.remote, text.replace("\\", "/"))
        if is_url(text):
            return ImageSource(name, text, hosts=state.image_hosts)
        if _OTHER_URL.match(text) and not text.lower().startswith("file://"):
            raise RecordError(
                f"the image {name} is at a kind of URL that is not fetched. "
                "Download it and give its path, or give an https URL"
            )
        if state.remote:
            raise RecordError(
                f"the image {name} is a path, and data from a hub, a URL or an archive may not "
                "name local files. Download or unpack it with its images, and give that folder"
            )
        return ImageSource(name, _local_path(text, state.folder))
    except ValueError:
        raise RecordError(f"the image {name} is no valid path or URL. Correct it") from None


def _take_source(fields: Fields, state: ReadState) -> ImageSource | None:
    """Takes the image from a part or an object, or returns None if that only marks a place."""
    for name in fields.keys() & _MIME_TYPES:
        _refuse_audio_and_video(str(fields[name]).partition("/")[0], "in the record")
    for name in _DESCRIPTIONS:
        fields.pop(name, None)
    values = {name: fields.pop(name) for name in (*_BYTES, *_PLACES) if name in fields}
    for name, value in values.items():
        if name in _BYTES and isinstance(value, str | bytes) and value:
            stored_name = values.get("path") if isinstance(values.get("path"), str) else ""
            _refuse_audio_and_video(media.kind_of_file(stored_name or ""), "in the record")
            return _in_the_record(value, public_name(stored_name or "in the record"))
        if not media.is_empty(value):
            return source_of(value, state)
    if fields.has(*_UPLOADED):
        raise RecordError("an image is only named by its id in a service. Give its path or its URL")
    return None


def source_of(value: Any, state: ReadState) -> ImageSource:
    """Reads one image as a record gives it: a path, a URL, its bytes, or an object with those."""
    state.notes.add(HAS_IMAGES)
    if isinstance(value, dict):
        if source := _take_source(fields_of(value, "an image"), state):
            return source
    elif media.is_embedded(value):
        return _in_the_record(value)
    elif isinstance(value, str) and value.strip():
        return _at(value.strip(), state)
    raise RecordError("an image should be a path, a URL or the image's bytes")


def as_part(source: ImageSource, folder: str) -> dict[str, Any]:
    """Returns OpenAI's part for an image. A path within `folder` is written relative to that."""
    url = source.location if source.content is None else data_url(source.content)
    if folder:
        url = url.removeprefix(os.path.join(os.path.abspath(folder), ""))
    return {"type": "image_url", "image_url": {"url": url}}


# The parts of a message


def _mark(index: Any = "") -> ImageSource:
    """Returns a placeholder for an image that the record lists elsewhere, named for its index."""
    return ImageSource(str(index))


def _is_mark(source: ImageSource) -> bool:
    return not source.location and source.content is None


def _read_image_part(part: Fields, content: TurnContent, state: ReadState) -> None:
    index = part.pop("index", "")
    content.text += IMAGE_MARK
    content.images.append(_take_source(part, state) or _mark(index))


IMAGE_PART_TYPES = dict.fromkeys(("image", "image_url", "input_image"), _read_image_part)


def read_untyped_image(part: Fields, content: TurnContent, state: ReadState) -> bool:
    """Takes the image of a part that is known by its field, as Gemini's and Bedrock's are."""
    for name in _UNTYPED_PARTS:
        if name in part and media.is_empty(part[name]):  # as a table pads a part of text
            del part[name]
        elif name in part and not state.ignores(PART, name):
            content.text += IMAGE_MARK
            content.images.append(source_of(part.pop(name), state))
            return True
    return False


def with_own_images(message: Message, fields: Fields, state: ReadState) -> Message:
    """Takes the images that a message lists beside its content, as Ollama's do."""
    names = [name for name in ("images", "image") if not state.ignores(MESSAGE, name)]
    if message.role == "user" and (items := media.items_in(fields.take(*names))):
        place([message], [source_of(item, state) for item in items])
    return message


# The columns of a record


def image_columns(record: Mapping[str, Any], state: ReadState) -> list[str]:
    """Returns those of a record's clean names that are for its images, in the images' order."""
    if TEMPLATE_IMAGES in record:
        return [TEMPLATE_IMAGES]
    named = clean_name(state.columns.get("images", ""))
    if named and named in record:
        return [] if named in state.ignored else [named]
    names = [
        name
        for name in record
        if media.kind_named(name) == "image"
        or (state.lists_files and media.FILE_COLUMN.fullmatch(name))
    ]
    return sorted((name for name in names if name not in state.ignored), key=media.number_in)


def _take_listed(fields: Fields, names: list[str], state: ReadState) -> list[ImageSource]:
    columns = {name: media.items_in(fields.pop(name)) for name in names}
    columns = {name: items for name, items in columns.items() if items}
    rivals = [name for name in columns if media.kind_named(name) and media.number_in(name) < 0]
    # Published data sets say in a second column where an image's bytes came from.
    kept = [name for name in rivals if media.is_embedded(columns[name][0])] or rivals
    if any(columns[name] != columns[kept[0]] for name in kept):
        first, *others = map(fields.as_written, kept)
        raise RecordError(
            f"both {first} and {others[0]} hold images. If they are the same ones, add one of the "
            f"two to data.ignore_fields. If not, show both, as with {{{first}}} in data.prompt"
        )
    used = [name for name in columns if name not in rivals or name == kept[0]]
    return [source_of(item, state) for name in used for item in columns[name]]


def place_images(messages: list[Message], fields: Fields, state: ReadState) -> None:
    """Takes the images that a record lists beside its messages, and gives each mark its image."""
    names = image_columns(fields, state) if fields else []
    listed = _take_listed(fields, names, state) if names else []
    if listed or any(message.images for message in messages):
        place(messages, listed)
    elif any(IMAGE_MARK in message.content for message in messages if message.role == "user"):
        if names or state.has_images:
            place(messages, [])
        state.notes.add(BARE_MARK)


def place(messages: list[Message], listed: list[ImageSource]) -> None:
    """Gives each mark its image. Without any mark, the images precede the first question."""
    questions = [message for message in messages if message.role == "user"]
    for message in questions:
        if not message.images and IMAGE_MARK in message.content:
            message.content = _MARK_ON_ITS_LINE.sub(IMAGE_MARK, message.content)
            message.images = [_mark()] * message.content.count(IMAGE_MARK)
        if message.content.count(IMAGE_MARK) != len(message.images):
            raise RecordError(
                f"a message has both image parts and {IMAGE_MARK} in its text. Keep the parts"
            )
    shown = [image for message in questions for image in message.images]
    if not shown:
        _show_first(messages, listed)
        return
    marks = list(filter(_is_mark, shown))
    if not marks and listed == shown:  # TRL copies the listed images into the parts
        return
    if {mark.name for mark in marks} == set(map(str, range(len(listed)))):
        listed = [listed[int(mark.name)] for mark in marks]
    if len(marks) != len(listed):
        raise RecordError(
            f"there are {len(listed)} image(s), and {len(marks)} mark(s) for them, such as "
            f"{IMAGE_MARK}, in the user's messages. Give each image one mark"
        )
    remaining = iter(listed)
    for message in questions:
        message.images = [next(remaining) if _is_mark(each) else each for each in message.images]


def _show_first(messages: list[Message], listed: list[ImageSource]) -> None:
    for number, message in enumerate(messages, 1):
        if IMAGE_MARK in message.content:
            raise RecordError(
                f"message {number} ({message.role}) has {IMAGE_MARK}, and only a user's message "
                "may show an image. Put each image's mark in one of those"
            )
    first = next((message for message in messages if message.role == "user"), None)
    if first is None:
        raise RecordError("there are images, but no user message to show them in. Add one")
    first.content = IMAGE_MARK * len(listed) + first.content
    first.images = listed


def refuse_audio_and_video(fields: Fields, state: ReadState) -> None:
    """Refuses a table of recordings and their texts. A corpus may still cite a video's URL."""
    for name, value in fields.items():
        kind = media.kind_named(name)
        is_cited = isinstance(value, str) and is_url(value)
        if kind in ("audio", "video") and not (is_cited or media.is_empty(value)):
            written = brief(fields.as_written(name), 60)
            if name not in state.ignored and not state.is_of_an_earlier_run:
                raise RecordError(
                    f"{written} holds {kind}, which can't be trained on. "
                    f"To train without it, add {written} to data.ignore_fields"
                )
