"""A model's way of seeing: its processor, its tower's weights, and the rules that were proven."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from finetune.errors import UserError
from finetune.tokenizer.image_processor import ImageProcessor
from finetune.weights.base import BaseModel, fingerprint_of
from finetune.weights.processor_files import processor_digest
from finetune.weights.tensors import Tensors
from finetune.weights.transformers_model import TransformersModel, cached_proof
from model.hf import stock, tower
from model.hf.image_proof import Examples, prove_images
from model.images import ImageRules

# The proof's images by id, with their sizes. The first two become the same tokens.
_EXAMPLE_SIZES = {-1: (96, 64), -2: (96, 64), -3: (64, 128)}
_OPENING = "Here is one picture, {} and it comes with a question."
_EXAMPLES = (
    (f"{_OPENING} What does it show, and where might it have been taken, and when?", [-1]),
    (f"{_OPENING} What of {{}} beside it, and how do they differ?", [-1, -3]),
    (f"{_OPENING} Please say in a few words of your own what you can see in it.", [-1]),
    (f"{_OPENING} What does it show, and where might it have been taken, and when?", [-2]),
)


def _outline_of(settings: stock.Settings) -> tower.HfTower:
    return tower.HfTower(settings, torch.float32, runs=False)


@dataclass(frozen=True)
class Vision:
    """What every rank needs to turn an image into features. Rank 0 sends it to the others."""

    settings: stock.Settings
    processor: ImageProcessor
    rules: ImageRules
    known_outline: tower.HfTower | None = field(default=None, compare=False, repr=False)  # not sent

    def __reduce__(self) -> tuple[Any, ...]:
        return Vision, (self.settings, self.processor, self.rules)

    def empty_tower(self, dtype: torch.dtype) -> tower.HfTower:
        return tower.HfTower(self.settings, dtype)

    @cached_property
    def outline(self) -> tower.HfTower:
        """The tower on the meta device, to be described."""
        return _outline_of(self.settings) if self.known_outline is None else self.known_outline

    def offsets_of(self, inputs: dict[str, Tensor]) -> np.ndarray:
        """Returns what an image adds to positions, as (position axes, its tokens + 1)."""
        return tower.offsets_of(self.outline.model, inputs, self.rules.placeholder)


class VisionFiles:
    """A base model's tower, opened when an image first needs it. Rank 0 only.

    `changed` has any of the tower's tensors that another trainer changed, by their files' names.
    """

    def __init__(
        self, base: BaseModel, processor: ImageProcessor, changed: Tensors | None = None
    ) -> None:
        self.base = base
        self.processor = processor
        self.changed = changed or {}

    @cached_property
    def _model(self) -> TransformersModel:
        if isinstance(self.base, TransformersModel):
            return self.base
        return TransformersModel(self.base.files, self.base.table_changes)

    @cached_property
    def _outline(self) -> tower.HfTower:
        return _outline_of(self._model.settings)

    @cached_property
    def vision(self) -> Vision:
        """Proves how the model takes images, or refuses it. It needs no weights."""
        model, processor = self._model, self.processor
        unproven = Vision(model.settings, processor, ImageRules(processor.placeholder))

        def prove() -> ImageRules:
            examples = _examples(replace(unproven, known_outline=self._outline))
            return prove_images(model.settings, model.backbone.findings, examples)

        try:
            rules = cached_proof([model.settings, processor.identity], ImageRules, prove)
        except stock.Unsupported as error:
            raise UserError(
                f"{model.files.config}: architecture {model.settings['model_type']} can't take "
                f"images here, since {error}. Use another model."
            ) from error
        if model is not self.base and (rules.position_axes or rules.feeds_blocks):
            raise UserError("This model takes images only with backbone: transformers. Set that.")
        return Vision(model.settings, processor, rules, self._outline)

    @cached_property
    def tensors(self) -> Tensors:
        """The tower's weights, checked and by their names in memory."""
        wanted = self._outline.model.state_dict()
        shapes = {name: tuple(tensor.shape) for name, tensor in wanted.items()}
        return self._model.tensors_named(shapes, self.changed)

    @property
    def fingerprint(self) -> str:
        """Identifies the tower as `BaseModel.fingerprint` does the language model."""
        return fingerprint_of([lazy for _, lazy in sorted(self.tensors.items())])

    @cached_property
    def weights_digest(self) -> str:
        """Changes with any bit of the tower, as the features that it gives may."""
        digest = hashlib.sha256()
        for _, lazy in sorted(self.tensors.items()):
            digest.update(lazy.load().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    def identity(self) -> dict[str, str]:
        """Returns what a run with images must keep in order to resume."""
        return {
            "image processor's files": processor_digest(self.base.files),
            "vision tower's weights": self.weights_digest[:12],
        }


def _examples(vision: Vision) -> Examples:
    """Runs the proof's samples through the processor, and requires each image's own tokens."""
    processor = vision.processor
    images = {token: Image.new("RGB", size, "grey") for token, size in _EXAMPLE_SIZES.items()}
    offsets = {token: vision.offsets_of(processor.inputs_of(images[token])) for token in images}
    all_ids = []
    all_inputs = []
    for text, shown in _EXAMPLES:
        marked = text.format(*[processor.mark] * len(shown))
        inputs = processor.run(marked, [images[token] for token in shown])
        ids = inputs["input_ids"][0].numpy().copy()
        written = text.format(*(processor.text_for(_EXAMPLE_SIZES[token]) for token in shown))
        counts = [offsets[token].shape[1] - 1 for token in shown]
        is_image = ids == processor.placeholder
        if processor.encode(written) != ids.tolist() or is_image.sum() != sum(counts):
            raise stock.Unsupported("the tokens of an image depend on what stands beside it")
        ids[is_image] = np.repeat(shown, counts)
        all_ids.append(ids)
        all_inputs.append(inputs)
    return Examples(all_ids, all_inputs, offsets, processor.placeholder)
