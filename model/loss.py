"""What a micro-batch gives a loss function, and what the loss function gives back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import GROUP, Batch
from model.device import KernelTraits
from model.kernels import log_probs
from model.kernels.divergence import Prediction
from model.kernels.log_probs import Head
from model.layers.frozen_matmul import frozen_matmul
from model.layers.quantize import Weight
from model.ranks import ALONE, RankGroup
from model.sample import Sample


@dataclass(frozen=True)
class Outputs:
    """A micro-batch's hidden states, one for each target, and the LM head that reads them.

    Context-parallel ranks each hold some of the targets. The sums here are collectives over those
    ranks, so a loss that is made from these sums is right in every layout.
    """

    hidden: Tensor  # (targets, dim)
    head: Head | None  # without one, `hidden` has the logits
    batch: Batch
    traits: KernelTraits
    context_ranks: RankGroup = ALONE
    extra: Prediction | None = None  # from the objective's extra pass, for the same targets

    def at_temperature(self, temperature: float) -> "Outputs":
        """Returns the outputs whose logits are divided by `temperature`, after any soft cap."""
        if temperature == 1:
            return self
        head = self.head
        if head and head.softcap:  # c tanh(z / c) / t = (c / t) tanh((z / t) / (c / t))
            head = replace(head, softcap=head.softcap / temperature)
        return replace(self, hidden=self.hidden / temperature, head=head)

    def log_probs(self) -> Tensor:
        """Returns the log-probability of each target, (targets,)."""
        if self.head is None:
            return -F.cross_entropy(self.logits(), self.batch.target_token, reduction="none")
        return log_probs.of_targets(self.hidden, self.head, self.batch.target_token, self.traits)

    def sum_by_sample(self, values: Tensor, into: Tensor | None = None) -> Tensor:
        """Sums values of shape (targets,) over each sample, and returns (samples,).

        With `into`, which is (samples,), each sample adds to that element and not to its own.
        """
        batch = self.batch
        index = batch.target_sample if into is None else into[batch.target_sample]
        sums = torch.zeros_like(batch.sample_weight)
        return self.context_ranks.sum(sums.index_add(0, index, values * batch.target_weight))

    def summed_log_probs(self) -> Tensor:
        """Sums `log_probs` over all targets, at a lower cost when the head trains."""
        batch = self.batch
        if self.head is None:
            return self.sum_by_sample(self.log_probs()).sum()
        total = log_probs.weighted_sum(
            self.hidden, self.head, batch.target_token, batch.target_weight, self.traits
        )
        return self.context_ranks.sum(total)

    def logits(self) -> Tensor:
        """Returns the logits, (targets, vocabulary). They give the head no gradient."""
        head = self.head
        if head is None:
            return self.hidden.float()
        parts = [frozen_matmul(self.hidden, Weight(part)) for part in head.parts() if len(part)]
        logits = head.share.join((parts[0] if len(parts) == 1 else torch.cat(parts, 1)).float())
        if head.softcap:
            return head.softcap * torch.tanh(logits / head.softcap)
        return logits


@dataclass(frozen=True)
class Loss:
    """A micro-batch's sums. Means would make the result depend on how a step is split."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    by_sample: Tensor | None = None  # (samples,): each one's part of the total, for paired tests


@dataclass(frozen=True)
class Counts:
    """The size of a step or an evaluation, over all ranks."""

    samples: int
    tokens: int
    targets: int
    groups: int

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Counts":
        return Counts(
            samples=len(samples),
            tokens=sum(map(len, samples)),
            targets=sum(int(sample.loss_mask[1:].sum()) for sample in samples),
            groups=len({sample.group for sample in samples} - {None}),
        )


class LossFunction(ABC):
    """The part of an objective that the engine sees."""

    metric_names: tuple[str, ...] = ()  # the keys of Loss.metrics
    # The names that it reads in a batch's `target_values` and `sample_values`.
    target_values: tuple[str, ...] = ()
    sample_values: tuple[str, ...] = ()

    @abstractmethod
    def loss(self, outputs: Outputs) -> Loss:
        """Returns a micro-batch's sums. Samples with a `sample_weight` of 0 must add nothing."""

    def evaluation_loss(self, outputs: Outputs) -> Loss:
        """Returns `loss` without gradients, and with `by_sample` if it can give that."""
        return self.loss(outputs)

    @abstractmethod
    def normaliser(self, counts: Counts) -> float:
        """Returns what a step's summed loss and metrics are divided by."""

    def require_values(self, samples: Sequence[Sample]) -> None:
        """Raises if a sample lacks a value that the loss reads, which would be taken as zero."""
        if len({sample.group is None for sample in samples}) > 1:
            raise ValueError("Either all of a step's samples have a group, or none has.")
        for sample in samples:
            given = {*sample.values, *([] if sample.group is None else [GROUP])}
            missing = set(self.sample_values) - given
            missing |= set(self.target_values) - sample.token_values.keys()
            if missing:
                raise ValueError(f"A sample lacks {sorted(missing)}, which the objective reads.")
