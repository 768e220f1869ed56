"""Scores a model on preference pairs, by the same formulas as training."""

import numpy as np
import torch

from finetune.config.objective_schema import ObjectiveConfig
from finetune.data.encoding import REJECTED
from finetune.data.packing import Part
from finetune.objectives.choice import PREFERENCES
from finetune.objectives.preference import Sides


def _by_side(parts: list[Part], values: np.ndarray) -> torch.Tensor:
    """From a value for each sample, (pairs, 2)."""
    sizes = [len(rows) for part in parts for rows in part.records()]
    pairs = np.repeat(np.arange(len(sizes)), sizes)
    is_rejected = np.concatenate([part.column("side") == REJECTED for part in parts])
    return torch.from_numpy(np.bincount(2 * pairs + is_rejected, values)).view(-1, 2)


def pair_figures(
    config: ObjectiveConfig, parts: list[Part], losses: np.ndarray, reference_losses: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns each figure of each pair, from the losses of the parts' samples."""
    sides = Sides(
        log_probs=_by_side(parts, -losses),
        targets=_by_side(parts, np.concatenate([part.column("targets") for part in parts])),
        reference=_by_side(parts, -reference_losses),
    )
    figures = PREFERENCES[config.kind](config).figures(sides)
    return {name: values.numpy() for name, values in figures.items()}
