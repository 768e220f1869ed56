"""Counts the images in tokenized data, from the token cache alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.data.packing import Part
from finetune.io.images import known


def tokens_by_image(ids: np.ndarray) -> dict[int, int]:
    """Counts each image's tokens among the ids. One that is shown twice counts twice."""
    images, counts = np.unique(ids[ids < 0], return_counts=True)
    return dict(zip(images.tolist(), counts.tolist(), strict=True))


@dataclass(frozen=True)
class ImageCounts:
    lengths: dict[int, int]  # the tokens of each distinct image, by its id
    shown: int  # how many images the records have, repeats included
    tokens: int  # in all the samples

    @staticmethod
    def of(parts: Iterable[Part]) -> "ImageCounts":
        lengths: dict[int, int] = {}
        shown = tokens = 0
        for part in parts:
            counts = part.column("image_tokens")
            if not counts.any():
                continue
            tokens += int(counts.sum())
            listed = {each.facts[0]: each.tokens for each in part.cache.images() if each.facts}
            # A record's samples repeat its images, and the longest has them all.
            order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            _, fullest = np.unique(part.column("record")[order], return_index=True)
            for row in part.rows[order[fullest]].tolist():
                for image, total in tokens_by_image(part.cache.image_tokens(row)).items():
                    lengths[image] = listed[image]
                    shown += total // listed[image]
        return ImageCounts(lengths, shown, tokens)

    def as_row(self) -> dict[str, Any]:
        """Returns the figures that a source's statistics hold. There must be an image."""
        sizes = sorted({known[image].size for image in self.lengths}, key=area_first)
        return {
            "count": self.shown,
            "distinct": len(self.lengths),
            "smallest": list(sizes[0]),
            "largest": list(sizes[-1]),
            "fewest_tokens": min(self.lengths.values()),
            "most_tokens": max(self.lengths.values()),
            "tokens": self.tokens,
        }


def area_first(size: tuple[int, int]) -> tuple[int, int]:
    """Returns a key that sorts (width, height) by the number of pixels."""
    width, height = size
    return width * height, width
