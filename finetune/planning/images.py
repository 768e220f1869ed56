"""What a run's images cost: the vision tower's FLOPs and memory, and its features on disk."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image

from finetune.batching.prefix_tree import Microbatch, in_order
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.image_counts import ImageCounts, tokens_by_image
from finetune.engine import feature_cache
from finetune.errors import without_warnings
from finetune.io.cache_folder import LIMIT_VARIABLE
from finetune.io.images import known
from finetune.objectives.distillation import Teacher
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_vision
from finetune.weights.precision import compute_dtype
from finetune.weights.tower_cost import Patches, TowerCost
from model.blueprint import Blueprint
from model.sample import Sample

if TYPE_CHECKING:
    from finetune.weights.vision import Vision

Size = tuple[int, int]  # width and height

_SIZES_MEASURED = 5  # with the processor. The others' patches are interpolated.
_ENTRY_OVERHEAD = 4096  # bytes of disk, for a file's header and its last block
_BLOCKS_AT_WORK = 0.6  # of what a block would save, which it holds at once without gradients
# The step's, and a micro-batch's concatenation. Where they have gradients, there are twice as many.
_COPIES_OF_FEATURES = 2


def patches_of(vision: "Vision", cost: TowerCost, size: Size) -> Patches:
    inputs = vision.processor.inputs_of(Image.new("RGB", size))
    return cost.patches_in(inputs, vision.rules.placeholder)


@dataclass(frozen=True)
class TowerWork:
    """One model's tower, with the distinct images of a run."""

    cost: TowerCost
    is_held: bool  # among the model's weights, so that its features are never cached
    largest: Patches
    patches: float  # of all the images
    forward_flops: float
    training_flops: float

    @staticmethod
    def of(vision: "Vision", base: BaseModel, images: list[tuple[int, Size]]) -> "TowerWork":
        """`images` has each image's tokens and size."""
        cost = TowerCost.of(vision, base.backbone.dim)
        sizes = dict(sorted(images))
        lengths = list(sizes)
        places = np.unique(np.linspace(0, len(lengths) - 1, _SIZES_MEASURED).round().astype(int))
        measured = [patches_of(vision, cost, sizes[lengths[place]]) for place in places]
        counts, together, tokens = zip(*measured, strict=True)
        repeats = Counter(length for length, _ in images)
        each = {
            Patches(
                float(np.interp(length, tokens, counts)),
                float(np.interp(length, tokens, together)),
                length,
            ): times
            for length, times in repeats.items()
        }
        return TowerWork(
            cost,
            is_held=base.backbone.has_tower,
            largest=max(measured),
            patches=sum(times * own.total for own, times in each.items()),
            forward_flops=sum(times * cost.flops(own) for own, times in each.items()),
            training_flops=sum(times * cost.flops(own, True) for own, times in each.items()),
        )

    def values_at_work(self) -> float:
        """Returns how many values a pass without gradients holds for the largest image."""
        in_block = self.cost.kept_by_block(self.largest, None)
        return _BLOCKS_AT_WORK * in_block + self.cost.beside_blocks(self.largest)


class TowerBytes(NamedTuple):
    """A rank's bytes for images, by when they are held."""

    features: float = 0
    staying: float = 0  # a frozen tower that is not among the model's weights, and its work
    at_start: float = 0  # the same, while it fills the cache
    kept: float = 0  # the activations of an adapted tower
    at_work: float = 0  # in one block of a tower that is among the model's weights


@dataclass(frozen=True)
class ImageLoad:
    """A run's distinct images, and the towers that they go through."""

    count: int
    tokens: int
    share: float  # of all the data's tokens, that are images'
    towers: tuple[TowerWork, ...]  # the model's, and then any teacher's
    itemsize: int  # of the compute dtype
    cache_room: float  # in bytes, on this machine
    size_settings: tuple[str, ...]  # the processor's settings that decide an image's tokens
    # The tokens of the images that a rank holds at once, for each of its micro-batches' tokens.
    density: float
    takes_context_axis: bool = True

    @staticmethod
    def of(data: Dataset, base: BaseModel, dtype: torch.dtype, vision: "Vision") -> "ImageLoad":
        """Counts data that has images. `dtype` is what the device makes of the config's."""
        config = data.config
        parts = data.train + data.evaluation
        counts = ImageCounts.of(parts)
        images = [(length, known[image].size) for image, length in counts.lengths.items()]
        return replace(
            ImageLoad._of(config, base, dtype, vision, images),
            share=counts.tokens / sum(part.tokens for part in parts),
            density=max(
                float((part.column("image_tokens") / part.column("length")).max()) for part in parts
            ),
        )

    @staticmethod
    def assuming(config: Config, base: BaseModel, dtype: torch.dtype, size: Size) -> "ImageLoad":
        """Describes unread data, as micro-batches that are full of images of one size."""
        vision = open_vision(base, config.processor_kwargs).vision
        images = [(vision.processor.tokens_for(size), size)]
        return ImageLoad._of(config, base, dtype, vision, images)

    @staticmethod
    def _of(
        config: Config,
        base: BaseModel,
        dtype: torch.dtype,
        vision: "Vision",
        images: list[tuple[int, Size]],
    ) -> "ImageLoad":
        towers = [TowerWork.of(vision, base, images)]
        if config.objective.teacher:
            with without_warnings():  # a run gives them once, as it opens the teacher
                teacher = Teacher.of(config)
            theirs = open_vision(teacher.base, teacher.processor_kwargs(config)).vision
            towers.append(TowerWork.of(theirs, teacher.base, images))
        return ImageLoad(
            count=len(images),
            tokens=sum(length for length, _ in images),
            share=1,
            towers=tuple(towers),
            itemsize=compute_dtype(base, config.dtype, dtype).itemsize,
            cache_room=max(feature_cache.room(), 0),
            size_settings=tuple(vision.processor.size_settings),
            density=1,
            takes_context_axis=not vision.rules.context_fault,
        )

    @property
    def most_tokens(self) -> int:
        """The tokens of the largest image."""
        return round(self.towers[0].largest.tokens)

    @property
    def disk_bytes(self) -> float:
        """The bytes that the features of all the images take in the cache."""
        widths = [each.cost.feature_width for each in self.towers if not each.is_held]
        return sum(
            self.tokens * own * self.itemsize + self.count * _ENTRY_OVERHEAD for own in widths
        )

    @property
    def uncached_share(self) -> float:
        """The share of a frozen tower's features that the cache has no room for."""
        return max(1 - self.cache_room / self.disk_bytes, 0) if self.disk_bytes else 0

    def passes(self, tower: TowerWork, trained: float, evaluated: float) -> float:
        """Returns how often a tower runs forward on the average image.

        The arguments sum the tokens of each step's distinct images, and of each evaluation's.
        """
        needed = (trained + evaluated) / self.tokens
        if tower.is_held:
            return needed
        return 1 - self.uncached_share + self.uncached_share * needed

    def bytes_for(self, blueprint: Blueprint, tokens: float, recomputes: bool) -> TowerBytes:
        """Returns a rank's bytes while its micro-batches hold so many tokens of any kind."""
        held = max(self.density * tokens, self.most_tokens)
        lora = blueprint.lora if blueprint.lora and blueprint.lora.vision else None
        features = staying = at_start = kept = at_work = 0.0
        for tower in self.towers:
            cost = tower.cost
            features += _COPIES_OF_FEATURES * held * cost.feature_width
            if tower.is_held:
                at_work = max(at_work, tower.values_at_work())
            elif self.uncached_share:
                staying += cost.parameters + tower.values_at_work()
            else:
                at_start = max(at_start, cost.parameters + tower.values_at_work())
        if lora:
            tower = self.towers[0]
            cost, largest = tower.cost, tower.largest
            # Small images may have more patches to a token, if they are padded.
            images = held * max(tower.patches / self.tokens / largest.total, 1 / largest.tokens)
            one_block = cost.kept_by_block(largest, lora)
            in_blocks = cost.blocks * (largest.total * cost.width if recomputes else one_block)
            features += _COPIES_OF_FEATURES * held * cost.feature_width
            kept = images * (in_blocks + cost.beside_blocks(largest))
            at_work = max(at_work, one_block * (1.8 if recomputes else 0.8))
        values = features, staying, at_start, kept, at_work
        return TowerBytes(*(self.itemsize * each for each in values))

    def summary(self, trains: bool) -> str:
        """Says how the images go through the model's tower, which `trains` if it is adapted."""
        if self.towers[0].is_held:
            passes = "forward and backward" if trains else "forward"
            return (
                f"The vision tower has adapters, so it runs {passes} for each step's images, of "
                f"which there are {self.count:,} in all."
            )
        text = (
            f"The vision tower runs once for each of {self.count:,} image(s). Their features take "
            f"{_in_units(self.disk_bytes)} of disk, and the cache has room for "
            f"{_in_units(self.cache_room)}."
        )
        if self.uncached_share:
            text += (
                f" So the tower stays loaded, and computes {self.uncached_share:.0%} of them each "
                f"time. To avoid that, raise {LIMIT_VARIABLE}, or free some of the cache's disk."
            )
        return text


def _in_units(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def image_tokens_on_rank(roots: list[Microbatch], samples: Sequence[Sample]) -> tuple[int, int]:
    """Returns the tokens of a rank's distinct images in a step, and the most that it holds at once.

    An image is held from the first micro-batch that has it until the last has run backward, which
    a trunk's does after its branches.
    """
    spans: dict[int, tuple[int, int]] = {}
    lengths: dict[int, int] = {}
    microbatches = list(in_order(roots))
    for place, microbatch in enumerate(microbatches):
        end = place + sum(1 for _ in in_order(microbatch.branches))
        for image, length in _images_in(microbatch, samples):
            first, last = spans.get(image, (place, end))
            spans[image] = first, max(last, end)
            lengths[image] = min(lengths.get(image, length), length)
    changes = np.zeros(len(microbatches) + 1, np.int64)
    for image, (first, last) in spans.items():
        changes[first] += lengths[image]
        changes[last + 1] -= lengths[image]
    return sum(lengths.values()), int(changes.cumsum().max())


def _images_in(microbatch: Microbatch, samples: Sequence[Sample]) -> Iterable[tuple[int, int]]:
    stem = microbatch.along, microbatch.depth + microbatch.trunk
    for number, length in [*microbatch.samples, stem]:
        if length:
            yield from tokens_by_image(samples[number].ids[:length]).items()
