"""Finds whether a model's processor enlarges the data's images, and a setting that would not."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from PIL import Image

from finetune.config.flags import flag_text
from finetune.data.image_counts import area_first
from finetune.data.items import read_items
from finetune.data.problems import Causes
from finetune.data.sources.source import Source
from finetune.errors import UserError
from finetune.io.image_sources import BadImage
from finetune.io.images import checked
from finetune.planning.images import Size
from finetune.tokenizer.conversation import Conversation, RecordError
from finetune.tokenizer.image_processor import ImageProcessor
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_vision
from finetune.weights.tower_cost import Patches, TowerCost

_RECORDS_READ = 1000  # of each source
_IMAGES_READ = 50
_SHARE_KEPT_WHOLE = 0.9  # of those images, that the advised setting should not scale down
_ENLARGED = 2  # times as many pixels as the image has
_NEARLY_ALL = 0.8  # of an image's pixels, since a processor rounds its sides
_WORTH_TELLING = 0.7  # of the default's tokens


def first_image_sizes(sources: list[Source]) -> list[Size]:
    """Returns the sizes of the first images of each settled source, smallest first."""
    sizes = []
    for source in sources:
        contents = (item.content for item in islice(read_items(source, Causes()), _RECORDS_READ))
        chats = (content for content in contents if isinstance(content, Conversation))
        for image in islice((image for chat in chats for image in chat.images), _IMAGES_READ):
            with suppress(BadImage):  # tokenizing names it
                sizes.append(checked(image).size)
    return sorted(sizes, key=area_first)


@dataclass(frozen=True)
class Enlargement:
    size: Size  # which most of the images are within
    by_default: Patches
    settings: dict[str, Any]  # for processor_kwargs
    with_settings: Patches

    def _by_default(self) -> str:
        width, height = self.size
        return (
            f"By default, this model's processor enlarges an image of {width:,} x {height:,} "
            f"pixels to {_in_words(self.by_default)}."
        )

    def _flags(self) -> str:
        keys: dict[str, Any] = {}
        for name, value in self.settings.items():
            parts = value if isinstance(value, dict) else {"": value}
            keys |= {f"processor_kwargs.{name}.{part}".rstrip("."): parts[part] for part in parts}
        return " ".join(f"--{key} {flag_text(key, value)}" for key, value in keys.items())

    def warning(self) -> str:
        return (
            f"{self._by_default()} With {self._flags()} it takes {_in_words(self.with_settings)}, "
            "which is faster and keeps about as many pixels as it has. Most of the first images "
            "are no larger. The setting is left as it is."
        )

    def comment(self) -> str:
        return (
            f"# {self._by_default()}\n"
            f"# For {_in_words(self.with_settings)}, begin a run with {self._flags()}\n"
        )


def _in_words(patches: Patches) -> str:
    tiles = round(patches.total / patches.together)
    return f"{patches.tokens:,.0f} tokens" + (f" in {tiles:,} tiles" if tiles > 1 else "")


def enlargement(base: BaseModel, sources: list[Source]) -> Enlargement | None:
    """Tries the processor's settings on an image of the data's size. None if none saves much."""
    sizes = first_image_sizes(sources)
    if not sizes:
        return None
    width, height = size = sizes[round(_SHARE_KEPT_WHOLE * (len(sizes) - 1))]
    vision = open_vision(base, {}).vision
    cost = TowerCost.of(vision, base.backbone.dim)

    def patches_with(processor: ImageProcessor) -> Patches | None:
        with suppress(UserError, RecordError):  # it refuses the setting, or the size
            processor.text_for(size)
            inputs = processor.inputs_of(Image.new("RGB", size))
            return cost.patches_in(inputs, vision.rules.placeholder)
        return None

    by_default = patches_with(vision.processor)
    if not by_default or by_default.total * cost.patch_pixels < _ENLARGED * width * height:
        return None
    best = Enlargement(size, by_default, {}, by_default)
    for series in _ever_smaller_settings(vision.processor.size_settings):
        previous = by_default
        for settings in series:
            patches = patches_with(ImageProcessor(base.files, settings))
            if not patches or patches.tokens >= previous.tokens:
                break
            if patches.total * cost.patch_pixels < _NEARLY_ALL * width * height:
                break
            if patches.tokens < best.with_settings.tokens:
                best = Enlargement(size, by_default, settings, patches)
            previous = patches
    return best if best.with_settings.tokens <= _WORTH_TELLING * by_default.tokens else None


def _ever_smaller_settings(current: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """Yields a series of values for each setting, with the simplest settings first."""
    size = current.get("size")
    size = {name: value for name, value in size.items() if value} if isinstance(size, dict) else {}
    if "min_pixels" in current:  # which its processor keeps under this name
        current = current | {"min_pixels": size.get("shortest_edge")}
    for name, value in current.items():
        if value is True:
            yield [{name: False}]
    for name, value in current.items():
        if type(value) is int:
            yield [{name: half} for half in _halves(value)]
    # A height and a width are those of the tower's position embeddings, and so can't change.
    for edge in sorted(size.keys() & {"shortest_edge", "longest_edge"}):
        yield [{"size": size | {edge: half}} for half in _halves(size[edge])]


def _halves(number: int) -> list[int]:
    return [number >> times for times in range(1, number.bit_length())]
