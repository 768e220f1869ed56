"""Counts the copies of weights that a rank holds beside its shards: gathered ones, and casts."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from finetune.parallel.layout import Layout
from finetune.planning.sizes import Sizes
from model.blueprint import Blueprint

BLOCKS_IN_TRANSIT = 3  # FSDP holds the block at work, the next one, and a buffer for it
_FLOAT32 = 4  # bytes


class _Groups(NamedTuple):
    blocks: list[float]
    ends: float  # all that lies outside the blocks


@dataclass(frozen=True)
class WeightCopies:
    blueprint: Blueprint
    sizes: Sizes
    layout: Layout
    has_fsdp: bool
    keep_gathered: bool
    reshards_adapters: bool

    @property
    def widened(self) -> float:
        """The bytes of a rank's largest copy of a frozen weight in the compute dtype."""
        sizes, layout = self.sizes, self.layout
        return max(sizes.widened, sizes.widened_experts / layout.expert) / layout.tensor

    @property
    def adapter_padding(self) -> float:
        """The factor by which FSDP enlarges the dense adapters, as it pads each A to its ranks."""
        lora, ranks = self.blueprint.lora, self.layout.shard
        if lora is None or not self.has_fsdp:
            return 1
        return (1 + math.ceil(lora.rank / ranks) * ranks / lora.rank) / 2

    def gathered_blocks(self, trains: bool) -> list[float]:
        """Returns the frozen or the trained bytes of each block that FSDP gathers on a rank."""
        layout = self.layout
        dense_share = self.adapter_padding if trains else 1
        split = layout.tensor
        return self.sizes.blocks(trains, dense_share / split, layout.gathered_experts / split)

    def _in_groups(self, trains: bool, layers: list[int], embeddings: int) -> _Groups:
        """Returns the bytes of FSDP's groups of the frozen or the trained weights."""
        layout, sizes = self.layout, self.sizes
        blocks = self.gathered_blocks(trains)
        embedding = sizes.trained_embedding if trains else sizes.frozen_embedding
        rest = sizes.trained_rest if trains else sizes.frozen_rest
        ends = embeddings * embedding / layout.tensor + rest
        return _Groups([blocks[layer] for layer in layers], ends)

    def gathered(self, layers: list[int], embeddings: int, kept: float) -> tuple[float, float]:
        """Returns the bytes of FSDP's gathered weights and of gradients yet to be reduced.

        The second figure is for the buffers that exist only while no block is at work.
        """
        layout = self.layout
        if layout.world == 1:
            return 0, 0
        lora = self.blueprint.lora
        gathered = buffers = 0.0
        if layout.shard > 1:
            blocks, ends = self._in_groups(not lora, layers, embeddings)
            # Trained weights travel in the compute dtype.
            narrowing = 1 if lora else self.blueprint.dtype.itemsize / _FLOAT32
            held = sum(blocks) if self.keep_gathered or layout.pipeline > 1 else 0
            # Larger blocks in the first half run beside fewer of the `kept` activations.
            early, late = (
                narrowing * BLOCKS_IN_TRANSIT * max(each)
                for each in (blocks, blocks[len(blocks) // 2 :])
            )
            gathered = narrowing * (ends + held) + max(late, early - kept / 2)
            buffers = narrowing * ends
        blocks, ends = self._in_groups(True, layers, embeddings)
        if not lora and layout.pipeline == 1:  # full gradients, and the send buffer
            return gathered + 2 * (ends + max(blocks)), buffers
        if self.reshards_adapters:
            gathered += (BLOCKS_IN_TRANSIT + 2) * max(blocks)
        # These and their gradients are whole for a step, and pass through a buffer at its ends.
        whole = ends if self.reshards_adapters else ends + sum(blocks)
        return gathered + 2 * whole, buffers + whole

    @cached_property
    def saved_copies(self) -> list[float]:
        """The bytes of trained weights that each block casts to the compute dtype, and so saves."""
        layout = self.layout
        narrowing = self.blueprint.dtype.itemsize / _FLOAT32
        dense = 1 / layout.tensor
        experts = dense / layout.expert
        if self.blueprint.lora:
            narrowing = 0.5  # in float32 only B is copied, to be scaled
        elif narrowing == 1:
            narrowing = 0
        elif layout.world > 1:  # FSDP gathers what it holds in that dtype
            dense, experts = 0, 0 if layout.gathered_experts else experts
        return self.sizes.blocks(True, narrowing * dense, narrowing * experts)
