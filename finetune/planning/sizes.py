"""Counts the bytes of a model's parameters, from one block of each kind."""

import math
from dataclasses import dataclass

from model.blueprint import Blueprint
from model.parameters import Role


@dataclass(frozen=True)
class Sizes:
    """Bytes of the whole model's parameters: of each block, of the embedding, and of the rest."""

    frozen_blocks: list[int]
    trained_blocks: list[int]
    frozen_experts: list[int]  # the routed experts' part of each block
    trained_experts: list[int]
    frozen_embedding: int
    trained_embedding: int
    tables: int  # of that size: two, unless the head is tied
    frozen_rest: int  # such as a final norm, or Gemma 4's embeddings for each layer
    trained_rest: int
    widened: int  # the largest copy of a frozen weight that a matmul needs
    widened_experts: int  # the same of a block's stacked experts, which that leaves out
    teacher: "Sizes | None" = None
    frozen_tower: int = 0  # where the model holds it, which is outside FSDP
    trained_tower: int = 0

    @staticmethod
    def of(blueprint: Blueprint, teacher: Blueprint | None = None) -> "Sizes":
        backbone = blueprint.backbone
        # These three are by whether it trains.
        blocks = {trains: [0] * backbone.n_layers for trains in (False, True)}
        experts = {trains: [0] * backbone.n_layers for trains in (False, True)}
        tower = {False: 0, True: 0}
        frozen_embedding = trained_embedding = frozen_rest = trained_rest = 0
        outline = blueprint.outline
        for info in outline.fusion.stored.values():
            is_embedding = info.source == backbone.tables[0]
            if backbone.is_of_tower(info.source):
                tower[info.trains] += info.nbytes
            elif info.layer is not None:
                nbytes = info.nbytes
                for layer in outline.layers[info.layer]:
                    blocks[info.trains][layer] += nbytes
                    experts[info.trains][layer] += nbytes if info.of_experts else 0
            elif is_embedding and info.trains:
                trained_embedding += info.nbytes
            elif is_embedding:
                frozen_embedding += info.nbytes
            elif info.source in backbone.tables:
                continue  # the head is as large as the embedding
            elif info.trains:
                trained_rest += info.nbytes
            else:
                frozen_rest += info.nbytes
        return Sizes(
            blocks[False],
            blocks[True],
            experts[False],
            experts[True],
            frozen_embedding,
            trained_embedding,
            len(backbone.tables),
            frozen_rest,
            trained_rest,
            _widened_bytes(blueprint, of_experts=False),
            _widened_bytes(blueprint, of_experts=True),
            Sizes.of(teacher) if teacher else None,
            frozen_tower=tower[False],
            trained_tower=tower[True],
        )

    @property
    def frozen(self) -> int:
        ends = self.tables * self.frozen_embedding + self.frozen_rest
        return sum(self.frozen_blocks) + ends + self.frozen_tower

    @property
    def trained(self) -> int:
        ends = self.tables * self.trained_embedding + self.trained_rest
        return sum(self.trained_blocks) + ends + self.trained_tower

    def blocks(self, trains: bool, dense_share: float, expert_share: float) -> list[float]:
        """Returns each block's trained or frozen bytes, with a factor for each of its parts."""
        blocks = self.trained_blocks if trains else self.frozen_blocks
        experts = self.trained_experts if trains else self.frozen_experts
        pairs = zip(blocks, experts, strict=True)
        return [dense_share * (block - routed) + expert_share * routed for block, routed in pairs]


def _widened_bytes(blueprint: Blueprint, of_experts: bool) -> int:
    """Returns the largest compute-dtype copy of a frozen weight. Fused ones are cast as one."""
    fusion = blueprint.outline.fusion
    largest = 0
    for held, info in fusion.infos.items():
        is_cast = info.role is Role.WEIGHT and not info.trains and info.dtype != blueprint.dtype
        if is_cast and info.of_experts == of_experts:
            parts = [blueprint.backbone.parameters[name] for name in fusion.parts[held]]
            largest = max(largest, sum(math.prod(part.shape) for part in parts))
    return largest * blueprint.dtype.itemsize
