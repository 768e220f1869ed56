"""The images that a token cache was made from, and whether they are still the same."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from finetune.data.records.preferences import Preference
from finetune.data.sources.mapping import Content
from finetune.io.image_sources import BadImage, ImageSource, read_bytes
from finetune.io.images import CheckedImage, checked, remember
from finetune.tokenizer.conversation import RecordError
from finetune.tokenizer.image_processor import ImageProcessor


class ListedImage(NamedTuple):
    location: str  # a path or a URL
    sha256: str | None  # of its bytes, or None if they could not be read
    facts: tuple[int, int, int] | None = None  # its id, width and height, unless it is bad
    tokens: int = 0  # that the model's processor makes of it


def listed_images(content: Content, processor: ImageProcessor) -> Iterator[ListedImage]:
    """Checks a record's images. A bad one is listed too, since the user may yet replace it."""
    conversations = (content.conversations or ()) if isinstance(content, Preference) else [content]
    for conversation in conversations:
        for source in [] if isinstance(conversation, str) else conversation.images:
            try:
                image = checked(source)
                facts = image.id, image.width, image.height
                tokens = 0
                with suppress(RecordError):  # tokenizing the record says why
                    tokens = processor.tokens_for(image.size)
                yield ListedImage(source.location or image.path, image.sha256, facts, tokens)
            except BadImage:
                if source.location:
                    yield ListedImage(source.location, _version(source)[1])


def _version(source: ImageSource) -> tuple[str, str | None]:
    """Returns the image's local file, and the digest of its bytes if they can be read."""
    with suppress(BadImage):
        path = source.local_path()
        return str(path), hashlib.sha256(read_bytes(path)).hexdigest()
    return "", None


def changes_in(images: Iterable[ListedImage], hosts: tuple[str, ...]) -> list[tuple[str, object]]:
    """Returns the images that differ now, with their new digests. The others become known."""
    changes: list[tuple[str, object]] = []
    for image in images:
        path, sha256 = _version(ImageSource("", image.location, hosts=hosts))
        if sha256 != image.sha256:
            changes.append((image.location, sha256))
        elif image.facts and sha256:
            remember(CheckedImage(*image.facts, path, sha256))
    return changes
