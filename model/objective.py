"""The objective seam: what a pass gives an objective, and what the objective gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import Batch
from model.device import KernelTraits
from model.kernels import log_probs
from model.kernels.divergence import Prediction, divergences, weighted_divergence
from model.kernels.log_probs import Head
from model.layers.product import frozen_product
from model.layers.quantize import Weight
from model.ranks import ALONE, RankGroup


@dataclass(frozen=True)
class Outputs:
    """A pass's hidden states, one for each target, and the head that reads them.

    Context ranks each hold some of a pass's targets. The sums here run over all of them, so a loss
    that is made from these sums is right in every layout.
    """

    hidden: Tensor  # (targets, dim)
    head: Head | None  # without one, `hidden` has the logits
    batch: Batch
    traits: KernelTraits
    context_ranks: RankGroup = ALONE
    teacher: Prediction | None = None  # for the same targets

    def log_probs(self) -> Tensor:
        """The log-probability of each target."""
        if self.head is None:
            return -F.cross_entropy(self.logits(), self.batch.target_token, reduction="none")
        return log_probs.of_targets(self.hidden, self.head, self.batch.target_token, self.traits)

    def sum_by_sample(self, values: Tensor) -> Tensor:
        """From a value for each target, a sum for each sample."""
        batch = self.batch
        sums = torch.zeros_like(batch.sample_weight)
        sums = sums.index_add(0, batch.target_sample, values * batch.target_weight)
        return self.context_ranks.sum(sums)

    def summed_log_probs(self) -> Tensor:
        """The sum over all targets. With a trained head, it costs less than `log_probs`."""
        batch = self.batch
        if self.head is None:
            return self.sum_by_sample(self.log_probs()).sum()
        total = log_probs.weighted_sum(
            self.hidden, self.head, batch.target_token, batch.target_weight, self.traits
        )
        return self.context_ranks.sum(total)

    def summed_divergence(self, temperature: float) -> Tensor:
        """KL(teacher || this model), summed over all targets."""
        assert self.teacher
        student = Prediction(self.hidden, self.head)
        total = weighted_divergence(
            student, self.teacher, self.batch.target_weight, temperature, self.traits
        )
        return self.context_ranks.sum(total)

    def divergences(self, temperature: float) -> Tensor:
        """KL(teacher || this model) at each target, without gradients."""
        assert self.teacher
        student = Prediction(self.hidden, self.head)
        return divergences(student, self.teacher, temperature, self.traits)

    def logits(self) -> Tensor:
        """Whole distributions, (targets, vocabulary). They give the head no gradient."""
        head = self.head
        if head is None:
            return self.hidden.float()
        table = head.weight if head.rows is None else head.matrix(self.hidden.dtype)
        logits = head.share.join(frozen_product(self.hidden, Weight(table)).float())
        if head.softcap:
            return head.softcap * torch.tanh(logits / head.softcap)
        return logits


@dataclass(frozen=True)
class Loss:
    """Sums over a pass, and not means: how a step is cut into passes must not weight anything."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    by_sample: Tensor | None = None  # each sample's part of the total, for paired tests


@dataclass(frozen=True)
class Counts:
    """What a step or an evaluation holds, over all ranks."""

    samples: int
    targets: int
    pairs: int = 0


class Objective(ABC):
    name: str  # a run records it, and resumes under no other
    metric_names: tuple[str, ...] = ()  # the keys of Loss.metrics
    # Its loss is a sum over targets, so a sample's may lie in several passes.
    splits_samples = False
    is_cross_entropy = False  # so it can be stated in bits per byte

    @abstractmethod
    def loss(self, outputs: Outputs) -> Loss:
        """Samples with a `sample_weight` of 0 are padding, and must add nothing."""

    def evaluation_loss(self, outputs: Outputs) -> Loss:
        """Returns `loss` without gradients, and with `by_sample` if the objective can give it."""
        return self.loss(outputs)

    @abstractmethod
    def normaliser(self, counts: Counts) -> float:
        """What the summed loss and metrics are divided by."""

    def derived_metrics(self, eval_loss: float) -> dict[str, float]:
        """Other ways to state an evaluation's loss."""
        return {}
