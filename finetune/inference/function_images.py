"""A record's images as the user's metrics, rewards and environments get them from TRL."""

from typing import Any

from PIL import Image

from finetune.data.items import Item
from finetune.errors import UserError
from finetune.io.image_sources import BadImage, ImageSource
from finetune.io.images import CheckedImage, checked, decoded
from finetune.tokenizer.conversation import Conversation


class _LazyImage(Image.Image):
    """Is decoded when its pixels are first read, since most functions never read them."""

    _unread: CheckedImage | None = None

    def __init__(self, image: CheckedImage) -> None:
        super().__init__()
        self._mode = "RGB"
        self._size = image.size
        self._unread = image

    def load(self) -> Any:
        if self._unread:
            self.im = decoded(self._unread.read()).im
            self._unread = None
        return super().load()

    def __deepcopy__(self, memo: dict[int, Any]) -> Image.Image:
        return _LazyImage(self._unread) if self._unread else self.copy()


class OpenedImages:
    """Opens each image once, however many answers are about it."""

    def __init__(self) -> None:
        self._opened: dict[ImageSource, Image.Image] = {}

    def of(self, item: Item, asked: Conversation) -> list[Image.Image]:
        for source in asked.images:
            if source not in self._opened:
                try:
                    self._opened[source] = _LazyImage(checked(source))
                except BadImage as problem:
                    place = f"{item.path}, line {item.line}"
                    raise UserError(f"{place}: the image {source.name} {problem}.") from None
        return [self._opened[source] for source in asked.images]


def messages_with(images: list[Image.Image], asked: Conversation) -> list[dict[str, Any]]:
    """Returns the messages. If there are images, each one's content is a list of parts."""
    messages = [message.as_openai() for message in asked.messages]
    remaining = iter(images)
    for message, written in zip(asked.messages, messages, strict=True) if images else ():
        shown = [{"type": "image", "image": next(remaining)} for _ in message.images]
        written["content"] = message.parts(shown)
    return messages
