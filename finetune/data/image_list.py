"""The images that a token cache was made from, and whether they are still the same."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from finetune.data.records.preferences import Preference
from finetune.data.sources.mapping import Content
from finetune.errors import log
from finetune.io import cache_folder
from finetune.io.image_sources import BadImage, ImageSource, is_url, read_bytes
from finetune.io.images import CheckedImage, checked, remember
from finetune.tokenizer.conversation import RecordError
from finetune.tokenizer.image_processor import ImageProcessor

_THREADS = 4  # Reading and hashing don't hold the interpreter's lock.
_FILES_AT_ONCE = 256
_SECONDS_BETWEEN_LOGS = 10.0


class ListedImage(NamedTuple):
    location: str  # a path or a URL
    sha256: str | None  # of its bytes, or None if there are none to read or to keep
    facts: tuple[int, int, int] | None = None  # its id, width and height, unless it is bad
    tokens: int = 0  # that the model's processor makes of it


class ImageCount:
    """Counts images as they are checked, and logs the count now and then if that takes long."""

    def __init__(self) -> None:
        self._count = 0
        self._logged = time.monotonic()

    def add(self, count: int) -> None:
        self._count += count
        if count and time.monotonic() - self._logged > _SECONDS_BETWEEN_LOGS:
            log.info(f"Checked {self._count:,} images so far.")
            self._logged = time.monotonic()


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
                if is_url(source.location):
                    yield ListedImage(source.location, None)
                elif source.location:
                    yield ListedImage(source.location, _current(source.location, ())[1])


def _current(location: str, hosts: tuple[str, ...]) -> tuple[str, str | None]:
    """Returns the image's local file and its digest. A URL that the cache lacks is fetched."""
    source = ImageSource("", location, hosts=hosts)
    with suppress(BadImage):
        path = source.file()
        if is_url(location) and not path.exists():
            return str(path), checked(source).sha256
        return str(path), hashlib.sha256(read_bytes(path)).hexdigest()
    return "", None


def changes_in(images: Iterable[ListedImage], hosts: tuple[str, ...]) -> list[tuple[str, object]]:
    """Returns the images that differ now, with their new digests. The others become known."""
    changes: list[tuple[str, object]] = []
    count = ImageCount()
    remaining = iter(images)
    with ThreadPoolExecutor(_THREADS) as threads:
        while some := list(islice(remaining, _FILES_AT_ONCE)):
            cache_folder.hold()  # so that the threads don't each open a list of holds
            found = threads.map(partial(_current, hosts=hosts), [each.location for each in some])
            for image, (path, sha256) in zip(some, found, strict=True):
                if sha256 != image.sha256:
                    changes.append((image.location, sha256))
                elif image.facts and sha256:
                    remember(CheckedImage(*image.facts, path, sha256))
            count.add(len(some))
    return changes
