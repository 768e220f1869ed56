"""Supervised fine-tuning: the mean cross-entropy of a step's targets."""

import math

from finetune.objectives.objective import Objective
from model.loss import Counts, Loss, Outputs

_LARGEST_EXPONENT = 700  # whose exponential a float can hold


class Supervised(Objective):
    name = "sft"
    splits_samples = True
    is_cross_entropy = True

    def loss(self, outputs: Outputs) -> Loss:
        return Loss(-outputs.summed_log_probs())

    def evaluation_loss(self, outputs: Outputs) -> Loss:
        losses = -outputs.sum_by_sample(outputs.log_probs())
        return Loss(losses.sum(), by_sample=losses)

    def normaliser(self, counts: Counts) -> float:
        return counts.targets

    def derived_metrics(self, eval_loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(eval_loss, _LARGEST_EXPONENT))}
