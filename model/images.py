"""Images among a batch's tokens.

All the tokens of an image have one negative id, which is a digest of its pixels. So whatever
compares ids tells images apart: prefix sharing, duplicates, seeds and the cache of generation. No
prefix tree forks inside an image, and no micro-batch or step of generation holds only part of one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from model.device import Device
from model.sample import image_ids


@dataclass(frozen=True)
class ImageRules:
    """How a language model takes images, as the start-up proof found."""

    placeholder: int  # the id that the model's own code expects at an image's tokens
    position_axes: int = 0  # how many positions a token has, if more than one
    # Whether the tokens of an image see each other both ways, in each kind of attention layer.
    two_way_in_full: bool = False
    two_way_in_window: bool = False
    form: Literal["sequence", "tensor"] = "sequence"  # in which the model takes the features
    feeds_blocks: bool = False  # the tower has further features, for the first blocks
    context_fault: str | None = None  # why ranks can't split the tokens of a sample with images

    @property
    def has_two_way(self) -> bool:
        return self.two_way_in_full or self.two_way_in_window

    def is_two_way(self, window: int | None) -> bool:
        return self.two_way_in_full if window is None else self.two_way_in_window


class Tower(Protocol):
    """A vision tower with its projector."""

    def image_features(self, inputs: dict[str, Tensor], rules: ImageRules) -> Tensor:
        """Returns (tokens, width) for one image, from its processor's tensors on the device."""


@dataclass(frozen=True)
class ImageInputs:
    """What a network needs beside a batch's tokens. In a run with images, every batch has it."""

    rules: ImageRules
    features: Tensor | None  # (image tokens, width), in the tokens' order and on the device
    offsets: Tensor | None  # (position axes, tokens), which are added to the positions

    def to(self, device: Device) -> "ImageInputs":
        return self if self.offsets is None else replace(self, offsets=device.upload(self.offsets))

    def within(self, tokens: Tensor, kept: slice) -> "ImageInputs":
        """Returns the inputs of a slice of the batch's `tokens`, which are on the host."""
        first, stop = (int((tokens[:place] < 0).sum()) for place in (kept.start, kept.stop))
        features = None if self.features is None or first == stop else self.features[first:stop]
        offsets = None if self.offsets is None else self.offsets[:, kept]
        return ImageInputs(self.rules, features, offsets)


def _images_in(
    tokens: np.ndarray, length_of: Callable[[int], int]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each image in order, with the places of its tokens. Others may lie among those."""
    places = np.flatnonzero(tokens < 0)
    while len(places):
        image = int(tokens[places[0]])
        length = length_of(image)
        own, places = places[:length], places[length:]
        if len(own) != length or (tokens[own] != image).any():
            raise ValueError(f"An image does not have the {length} tokens of its features.")
        yield image, own


def features_in(tokens: np.ndarray, features_of: Callable[[int], Tensor]) -> Tensor | None:
    """Returns a row for each image token, or None without any."""
    features = {image: features_of(image) for image in sorted(image_ids(tokens))}
    parts = [features[image] for image, _ in _images_in(tokens, lambda key: len(features[key]))]
    return torch.cat(parts) if parts else None


def position_offsets(
    tokens: np.ndarray, end: np.ndarray, axes: int, offsets_of: Callable[[int], np.ndarray]
) -> np.ndarray:
    """Returns what the images add to the positions of a forest's tokens, as (axes, tokens).

    An image's own offsets are (axes, its tokens + 1). The last applies to all that follows it.
    """
    own_offsets = {image: offsets_of(image) for image in image_ids(tokens)}
    offsets = np.zeros((axes, len(tokens)), np.int64)
    changes = np.zeros((axes, len(tokens) + 1), np.int64)
    for image, places in _images_in(tokens, lambda key: own_offsets[key].shape[1] - 1):
        own = own_offsets[image]
        offsets[:, places] = own[:, :-1]
        changes[:, places[-1] + 1] += own[:, -1]
        changes[:, end[places[-1]]] -= own[:, -1]
    return offsets + changes.cumsum(1)[:, :-1]


def two_way_spans(tokens: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first and the last token of each token's unbroken run of one image.

    A token of text is a run by itself.
    """
    continues = (tokens[1:] < 0) & (tokens[1:] == tokens[:-1]) & (np.diff(positions) == 1)
    firsts = np.flatnonzero(np.r_[True, ~continues])
    lengths = np.diff(firsts, append=len(tokens))
    return np.repeat(firsts, lengths), np.repeat(firsts + lengths - 1, lengths)
