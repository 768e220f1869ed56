"""ORPO: supervised tuning on the chosen answer, and a penalty on the two answers' odds ratio."""

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.objectives.preference import Preference, Sides

_NEAREST_TO_CERTAIN = -1e-7  # a log-probability of 0, as padding has, would have infinite odds


class Orpo(Preference):
    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * sides.mean_log_probs

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        log_probs = sides.mean_log_probs.clamp_max(_NEAREST_TO_CERTAIN)
        log_odds = log_probs - (-torch.expm1(log_probs)).log()
        return -self.config.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
