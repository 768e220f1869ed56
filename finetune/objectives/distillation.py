"""Distillation: the mean over a step's targets of KL(teacher || student), at a temperature."""

from model.objective import Counts, Loss, Objective, Outputs


class Distillation(Objective):
    name = "distill"
    splits_samples = True

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def loss(self, outputs: Outputs) -> Loss:
        return Loss(outputs.summed_divergence(self.temperature))

    def evaluation_loss(self, outputs: Outputs) -> Loss:
        losses = outputs.sum_by_sample(outputs.divergences(self.temperature))
        return Loss(losses.sum(), by_sample=losses)

    def normaliser(self, counts: Counts) -> float:
        return counts.targets
