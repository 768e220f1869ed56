"""DPO, ORPO and SimPO: the objectives over a chosen and a rejected answer."""

from abc import abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.config.sections import ObjectiveConfig
from model.objective import Counts, Loss, Objective, Outputs


class Sides(NamedTuple):
    """Each is (pairs, 2), with the chosen answer first."""

    log_probs: Tensor  # summed over its targets
    targets: Tensor
    reference: Tensor  # its log_probs as the run began, where the objective has a reference
    prompt_log_probs: Tensor | float = 0.0  # (pairs,), summed, where the prompt is trained too
    prompt_targets: Tensor | float = 0.0

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.targets.clamp_min(1)

    @property
    def cross_entropy(self) -> Tensor:
        """The mean over the chosen side's targets and those of its prompt, (pairs,)."""
        targets = self.targets[:, 0] + self.prompt_targets
        return -(self.log_probs[:, 0] + self.prompt_log_probs) / targets.clamp_min(1)


def _by_pair(values: Tensor) -> Tensor:
    return F.pad(values, (0, len(values) % 2)).view(-1, 2)  # padding may be of any length


class Preference(Objective):
    metric_names = ("reward_accuracy", "reward_margin", "chosen_log_prob", "rejected_log_prob")

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config
        self.name = config.kind

    @abstractmethod
    def rewards(self, sides: Sides) -> Tensor:
        """(pairs, 2)"""

    @abstractmethod
    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        """`margins` is how far each chosen answer's reward is above the rejected one's."""

    def figures(self, sides: Sides) -> dict[str, Tensor]:
        """Each pair's loss and metrics."""
        chosen, rejected = self.rewards(sides).unbind(1)
        margins = chosen - rejected
        supervised = self.config.supervised_weight * sides.cross_entropy
        return {
            "loss": self.pair_losses(sides, margins) + supervised,
            "reward_accuracy": (margins > 0).to(margins.dtype),
            "reward_margin": margins,
            "chosen_log_prob": sides.log_probs[:, 0],
            "rejected_log_prob": sides.log_probs[:, 1],
        }

    def loss(self, outputs: Outputs) -> Loss:
        """Its `by_sample` has a value for each pair, and not for each side."""
        batch = outputs.batch
        log_probs = outputs.log_probs()
        reference = batch.sample_reference
        if reference is None:
            reference = torch.zeros_like(batch.sample_weight)
        in_prompt = batch.target_in_prompt
        in_answer = torch.ones_like(log_probs) if in_prompt is None else 1 - in_prompt
        sides = Sides(
            log_probs=_by_pair(outputs.sum_by_sample(log_probs * in_answer)),
            targets=_by_pair(outputs.sum_by_sample(in_answer)),
            reference=_by_pair(reference),
        )
        if in_prompt is not None:
            sides = sides._replace(
                prompt_log_probs=_by_pair(outputs.sum_by_sample(log_probs * in_prompt))[:, 0],
                prompt_targets=_by_pair(outputs.sum_by_sample(in_prompt))[:, 0],
            )
        is_real = _by_pair(batch.sample_weight)[:, 0]
        figures = {name: own * is_real for name, own in self.figures(sides).items()}
        sums = {name: own.sum() for name, own in figures.items()}
        return Loss(sums.pop("loss"), sums, by_sample=figures["loss"])

    def normaliser(self, counts: Counts) -> float:
        return counts.pairs


class Dpo(Preference):
    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * (sides.log_probs - sides.reference)

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        flipped = self.config.label_smoothing
        losses = -(1 - flipped) * F.logsigmoid(margins) + flipped * F.logsigmoid(-margins)
        return losses / (1 - 2 * flipped)


_NEAREST_TO_CERTAIN = -1e-7  # a log-probability of 0, as padding has, would have infinite odds


class Orpo(Preference):
    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * sides.mean_log_probs

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        log_probs = sides.mean_log_probs.clamp_max(_NEAREST_TO_CERTAIN)
        log_odds = log_probs - (-torch.expm1(log_probs)).log()
        return -self.config.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])


class Simpo(Preference):
    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * sides.mean_log_probs

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        flipped = self.config.label_smoothing
        excess = margins - self.config.margin
        return -(1 - flipped) * F.logsigmoid(excess) - flipped * F.logsigmoid(-excess)
