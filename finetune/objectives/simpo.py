"""SimPO: an answer's reward is its mean log-probability, and there is no reference."""

import torch.nn.functional as F
from torch import Tensor

from finetune.objectives.preference import Preference, Sides


class Simpo(Preference):
    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * sides.mean_log_probs

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        flipped = self.config.label_smoothing
        excess = margins - self.config.margin
        return -(1 - flipped) * F.logsigmoid(excess) - flipped * F.logsigmoid(-excess)
