"""Direct preference optimisation. With label smoothing, it is TRL's `robust` loss."""

import torch.nn.functional as F
from torch import Tensor

from finetune.objectives.preference import Preference, Sides


class Dpo(Preference):
    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * (sides.log_probs - sides.reference)

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        flipped = self.config.label_smoothing
        losses = -(1 - flipped) * F.logsigmoid(margins) + flipped * F.logsigmoid(-margins)
        return losses / (1 - 2 * flipped)
