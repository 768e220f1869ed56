"""KL(frozen || trained) from both models' hidden states, in chunks: full logits never exist.

The targets' weights are known, so the gradients are formed in the forward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.device import KernelTraits
from model.kernels.cpu import operators as native
from model.kernels.log_probs import Head, chunk_rows, head_gradient
from model.kernels.matmul import matmul
from model.ranks import ALONE, RankGroup


@dataclass(frozen=True)
class Prediction:
    """A model's distribution for each target, before it is formed."""

    hidden: Tensor
    head: Head | None  # without one, `hidden` has the logits
    tokens: int | None = None  # if it is the distribution over only the first so many

    @property
    def vocab_size(self) -> int:
        rows = self.head.share.vocab_size if self.head else self.hidden.shape[1]
        return min(rows, self.tokens or rows)


class _Logits:
    """Of some of the vocabulary, a chunk of targets at a time."""

    def __init__(self, prediction: Prediction, columns: slice) -> None:
        self.hidden = prediction.hidden
        self.columns = columns
        self.table = None
        self.softcap = None
        if head := prediction.head:
            self.softcap = head.softcap
            whole = head.weight if head.rows is None else head.matrix(self.hidden.dtype)
            self.table = whole[columns]
            if not native.can_multiply(self.hidden, self.table):
                self.table = self.table.to(self.hidden.dtype)

    def of(self, rows: slice) -> Tensor:
        if self.table is None:
            return self.hidden[rows, self.columns].to(torch.float32, copy=True)
        logits = matmul(self.hidden[rows], self.table).float()
        if self.softcap:
            logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits


def _log_softmax(logits: Tensor, ranks: RankGroup) -> Tensor:
    """Over the columns of all ranks."""
    own = logits.log_softmax(-1)
    if ranks.size == 1:
        return own
    own_log_sum = logits[:, 0] - own[:, 0]
    log_sums = ranks.stack(own_log_sum)
    peak = log_sums.amax(0)
    log_sum = peak + (log_sums - peak).exp().sum(0).log()
    return own.add_((own_log_sum - log_sum)[:, None])


def _chunk(
    trained: _Logits, frozen: _Logits, rows: slice, temperature: float, ranks: RankGroup
) -> tuple[Tensor, Tensor]:
    """Returns this rank's part of each row's divergence, and the trained logits' gradient."""
    logits = trained.of(rows)
    slope = 1 - (logits / trained.softcap).square_() if trained.softcap else None
    ours = _log_softmax(logits.div_(temperature), ranks)
    del logits
    theirs = _log_softmax(frozen.of(rows).div_(temperature), ranks)
    wanted = theirs.exp()
    by_row = theirs.sub_(ours).mul_(wanted).sum(1)
    grad_logits = ours.exp_().sub_(wanted).div_(temperature)
    return by_row, grad_logits if slope is None else grad_logits.mul_(slope)


def _shared_columns(trained: Prediction, frozen: Prediction) -> tuple[_Logits, _Logits]:
    """The tables may be padded to different sizes. Both have every token of the trained model's."""
    head = trained.head
    first = head.share.first if head else 0
    held = len(head.weight) if head else trained.hidden.shape[1]
    width = min(held, frozen.vocab_size - first)
    return _Logits(trained, slice(width)), _Logits(frozen, slice(first, first + width))


def divergences(
    trained: Prediction, frozen: Prediction, temperature: float, traits: KernelTraits
) -> Tensor:
    """Returns each target's divergence, (targets,), without gradients."""
    head = trained.head
    ranks = head.share.ranks if head else ALONE
    logits = _shared_columns(trained, frozen)
    size = chunk_rows(traits, head.share.largest if head else trained.hidden.shape[1])
    parts = [
        _chunk(*logits, slice(start, start + size), temperature, ranks)[0]
        for start in range(0, len(trained.hidden), size)
    ]
    return ranks.stack(torch.cat(parts)).sum(0)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        predictions: tuple[Prediction, Prediction],
        target_weight: Tensor,
        temperature: float,
        traits: KernelTraits,
        training: bool,
    ) -> Tensor:
        head = predictions[0].head
        ranks = head.share.ranks if head else ALONE
        held = len(head.weight) if head else hidden.shape[1]
        trained, frozen = _shared_columns(*predictions)
        grad_weight = None
        if training and weight is not None and weight.requires_grad:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)

        parts = []
        grad_rows = []
        size = chunk_rows(traits, head.share.largest if head else held)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            own, grad_logits = _chunk(trained, frozen, rows, temperature, ranks)
            parts.append(own)
            if not training:
                continue
            if trained.table is None:
                grad_rows.append(F.pad(grad_logits, (0, held - grad_logits.shape[1])))
                continue
            grad_logits = grad_logits.to(hidden.dtype)
            grad_rows.append(matmul(grad_logits, trained.table.T).float())
            if head and grad_weight is not None:
                columns = head.trained_columns(grad_logits)
                own_gradient = head_gradient(columns, hidden[rows], target_weight[rows])
                grad_weight[: len(own_gradient)] -= own_gradient
        if training:
            ctx.dtypes = hidden.dtype, weight.dtype if weight is not None else None
            ctx.save_for_backward(torch.cat(grad_rows) * target_weight[:, None], grad_weight)
        return ranks.stack((torch.cat(parts) * target_weight).sum()).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_rows, grad_weight = ctx.saved_tensors
        hidden_dtype, weight_dtype = ctx.dtypes
        if grad_weight is not None:
            grad_weight = (grad_weight * grad).to(weight_dtype)
        return (grad_rows * grad).to(hidden_dtype), grad_weight, None, None, None, None, None


def weighted_divergence(
    trained: Prediction,
    frozen: Prediction,
    target_weight: Tensor,
    temperature: float,
    traits: KernelTraits,
) -> Tensor:
    """Returns the sum over the targets. Tensor ranks split only the trained model's head."""
    weight = trained.head.trained if trained.head else None
    training = torch.is_grad_enabled()
    return _Divergence.apply(
        trained.hidden, weight, (trained, frozen), target_weight, temperature, traits, training
    )
