"""What a vision tower costs for an image, counted from its layers' shapes without any weights.

A tower is taken to be a vision transformer. Its blocks see patches, of which a token has several.
"""

import inspect
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from model.lora import LoraArgs

if TYPE_CHECKING:  # it imports transformers' models, which is slow
    from finetune.weights.vision import Vision

_CHANNELS = 3
_COPIES_OF_SCORES = 3  # of 16 bits: a softmax in float32, and its result
_COPIES_IN_A_NORM = 3  # of 16 bits, where it is written in plain PyTorch and works in float32


class Patches(NamedTuple):
    """The input of a tower's blocks for one image."""

    total: float
    together: float  # how many attend to each other: those of a tile, or all
    tokens: float  # that they become


@dataclass(frozen=True)
class TowerCost:
    parameters: int
    blocks: int
    width: int
    patch_values: int  # that the processor makes for a patch
    patch_pixels: int
    multiply_adds: int  # for a patch, in all blocks
    projector_multiply_adds: int  # for a token
    # The values that a block's linear layers take and give for a patch, and that its norms keep.
    block_inputs: int
    block_outputs: int
    in_norms: int
    in_projector: int  # that it keeps for a token
    squares: float  # the values that a block keeps for a pair of patches
    has_mask: bool  # which has a value for each such pair
    feature_width: int

    @staticmethod
    def of(vision: "Vision", dim: int) -> "TowerCost":
        """`dim` is the width of the language model."""
        from model.hf import stock, tower

        model = vision.outline.model
        lists = stock.block_lists(model).values()
        blocks = max(lists, key=len, default=nn.ModuleList([model]))
        block = blocks[0]
        in_blocks = set(blocks.modules())
        stem = _matmuls(model)[0]
        projector = [
            matrix
            for module in model.modules()
            if module not in in_blocks
            and module is not stem
            and not isinstance(module, nn.Embedding)
            for name, matrix in module.named_parameters(recurse=False)
            if matrix.ndim > 1 and "pos" not in name
        ]
        is_convolution = stem.weight.ndim > 2
        patch_values = stem.weight[0].numel()
        width = _matmuls(block)[0].weight.shape[1]
        plain_norms = [
            each
            for each in block.modules()
            if "Norm" in type(each).__name__ and not isinstance(each, nn.LayerNorm)
        ]
        settings = vision.settings.get("vision_config") or {}
        heads = settings.get("num_attention_heads") or settings.get("num_heads") or 1
        is_eager = tower.image_model_in(model).config._attn_implementation == "eager"
        fed_blocks = settings.get("deepstack_visual_indexes", ())
        return TowerCost(
            parameters=sum(tensor.numel() for tensor in model.state_dict().values()),
            blocks=len(blocks),
            width=width,
            patch_values=patch_values,
            patch_pixels=(
                math.prod(stem.weight.shape[-2:]) if is_convolution else patch_values // _CHANNELS
            ),
            multiply_adds=sum(each.weight.numel() for each in [stem, *_matmuls(blocks)]),
            projector_multiply_adds=sum(matrix.numel() for matrix in projector),
            block_inputs=sum(each.weight.shape[1] for each in _matmuls(block)),
            block_outputs=sum(len(each.weight) for each in _matmuls(block)),
            in_norms=_COPIES_IN_A_NORM * width * len(plain_norms),
            in_projector=sum(sum(matrix.shape[:2]) for matrix in projector),
            squares=_COPIES_OF_SCORES * heads if is_eager else 0,
            has_mask="attention_mask" in inspect.signature(block.forward).parameters,
            feature_width=dim * (1 + len(fed_blocks) * vision.rules.feeds_blocks),
        )

    def patches_in(self, inputs: dict[str, torch.Tensor], placeholder: int) -> Patches:
        """Counts the patches in the processor's tensors for one image."""
        pixels = max(
            inputs.values(), key=lambda tensor: tensor.numel() * tensor.is_floating_point()
        )
        count = pixels.numel() / self.patch_values
        is_tiled = pixels.ndim > 3 and pixels.shape[-3] == _CHANNELS
        together = math.prod(pixels.shape[-3:]) / self.patch_values if is_tiled else count
        return Patches(count, together, int((inputs["input_ids"] == placeholder).sum()))

    def flops(self, patches: Patches, trains: bool = False) -> float:
        """Returns those of a forward pass, and with `trains` of the backward pass through LoRA."""
        in_matmuls = patches.total * self.multiply_adds
        in_matmuls += patches.tokens * self.projector_multiply_adds
        in_attention = self.blocks * 2 * self.width * patches.total * patches.together
        return 2 * (2 * in_matmuls + 3 * in_attention if trains else in_matmuls + in_attention)

    def kept_by_block(self, patches: Patches, lora: LoraArgs | None) -> float:
        """Returns how many values a block saves for backward, without gradient checkpointing."""
        # Each layer's output, and about as much again in the norm or activation that follows.
        kept = 2.0 * self.block_outputs - 2 * self.width + self.in_norms
        if lora and lora.dropout:
            kept += 2 * self.block_inputs
        if lora and lora.dora:
            kept += self.block_outputs
        return patches.total * (kept + self.squares * patches.together)

    def beside_blocks(self, patches: Patches) -> float:
        """Returns how many values an image has outside the blocks: in the stem and projector."""
        in_stem = patches.total * (self.patch_values + 2 * self.width)
        mask = self.has_mask * patches.together**2
        return in_stem + mask + patches.tokens * self.in_projector


def _matmuls(module: nn.Module) -> list[Any]:
    """Returns the linear layers and convolutions, in the order in which they were made."""
    return [
        each
        for each in module.modules()
        if getattr(getattr(each, "weight", None), "ndim", 0) > 1
        and not isinstance(each, nn.Embedding)
    ]
