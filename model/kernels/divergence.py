"""KL(frozen || trained) from both models' hidden states, in chunks: full logits never exist.

With `reverse`, it is KL(trained || frozen).
The targets' weights are known, so the gradients are formed in the forward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.device import KernelTraits
from model.kernels import fused_softmax
from model.kernels.cpu import operators as native
from model.kernels.log_probs import (
    Head,
    chunk_rows,
    fused_chunk_rows,
    head_gradient,
    log_sum_over_ranks,
)
from model.kernels.matmul import matmul
from model.ranks import ALONE, RankGroup


@dataclass(frozen=True)
class Prediction:
    """A model's distribution for each target, as hidden states and a head, without logits."""

    hidden: Tensor  # (targets, dim)
    head: Head | None  # without one, `hidden` has the logits
    tokens: int | None = None  # restricts it to the first so many tokens of the vocabulary

    @property
    def vocab_size(self) -> int:
        rows = self.head.share.vocab_size if self.head else self.hidden.shape[1]
        return min(rows, self.tokens or rows)


class _Logits:
    """Computes the logits of some vocabulary columns, for a chunk of targets at a time."""

    def __init__(self, prediction: Prediction, columns: slice) -> None:
        self.hidden = prediction.hidden
        self.columns = columns
        self.weight = None
        self.softcap = None
        if head := prediction.head:
            self.softcap = head.softcap
            full = head.weight if head.rows is None else head.matrix(self.hidden.dtype)
            self.weight = full[columns]
            if not native.can_multiply(self.hidden, self.weight):
                self.weight = self.weight.to(self.hidden.dtype)

    def of(self, rows: slice) -> Tensor:
        if self.weight is None:
            return self.hidden[rows, self.columns].to(torch.float32, copy=True)
        logits = matmul(self.hidden[rows], self.weight).float()
        if self.softcap:
            logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits


def _log_softmax(logits: Tensor, ranks: RankGroup) -> Tensor:
    """Returns the log-softmax over all ranks' columns, (targets, local columns). A collective."""
    local = logits.log_softmax(-1)
    if ranks.size == 1:
        return local
    local_log_sum = logits[:, 0] - local[:, 0]
    log_sum = log_sum_over_ranks(ranks.stack(local_log_sum))
    return local.add_((local_log_sum - log_sum)[:, None])


def _are_fused(trained: _Logits, frozen: _Logits, reverse: bool) -> bool:
    have_heads = trained.weight is not None and frozen.weight is not None
    return have_heads and not reverse and fused_softmax.takes(trained.hidden)


def _chunk_size(
    trained: _Logits, frozen: _Logits, columns: int, traits: KernelTraits, reverse: bool
) -> int:
    if _are_fused(trained, frozen, reverse):
        return fused_chunk_rows(traits, columns, trained.hidden, frozen.hidden)
    return chunk_rows(traits, columns)


def _fused_chunk(
    trained: _Logits, frozen: _Logits, rows: slice, temperature: float, ranks: RankGroup
) -> tuple[Tensor, Tensor]:
    def logits_and_log_sums(side: _Logits) -> tuple[Tensor, Tensor]:
        assert side.weight is not None
        logits = matmul(side.hidden[rows], side.weight)
        local = fused_softmax.log_sums(logits, side.softcap, temperature)
        return logits, log_sum_over_ranks(ranks.stack(local))

    logits, log_sums = zip(logits_and_log_sums(trained), logits_and_log_sums(frozen), strict=True)
    softcaps = trained.softcap, frozen.softcap
    by_row = fused_softmax.divergence_and_gradient_(logits, log_sums, softcaps, temperature)
    return by_row, logits[0]


def _chunk(
    trained: _Logits,
    frozen: _Logits,
    rows: slice,
    temperature: float,
    ranks: RankGroup,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns this rank's part of each row's divergence, and the trained logits' gradient."""
    if _are_fused(trained, frozen, reverse):
        return _fused_chunk(trained, frozen, rows, temperature, ranks)
    logits = trained.of(rows)
    slope = 1 - (logits / trained.softcap).square_() if trained.softcap else None
    log_trained = _log_softmax(logits.div_(temperature), ranks)
    del logits
    log_frozen = _log_softmax(frozen.of(rows).div_(temperature), ranks)
    if reverse:  # with p for trained and q for frozen, the gradient is p (log p - log q - KL)
        log_ratio = log_frozen.neg_().add_(log_trained)
        trained_probs = log_trained.exp_()
        terms = log_ratio.mul_(trained_probs)
        by_row = terms.sum(1)
        divergence = ranks.stack(by_row).sum(0)
        grad_logits = terms.sub_(trained_probs.mul_(divergence[:, None])).div_(temperature)
    else:
        frozen_probs = log_frozen.exp()
        by_row = log_frozen.sub_(log_trained).mul_(frozen_probs).sum(1)
        grad_logits = log_trained.exp_().sub_(frozen_probs).div_(temperature)
    return by_row, grad_logits if slope is None else grad_logits.mul_(slope)


def _shared_columns(trained: Prediction, frozen: Prediction) -> tuple[_Logits, _Logits]:
    """Returns the logits of the columns that both heads have, since their padding may differ."""
    head = trained.head
    first = head.share.first if head else 0
    local_width = len(head.weight) if head else trained.hidden.shape[1]
    width = min(local_width, frozen.vocab_size - first)
    return _Logits(trained, slice(width)), _Logits(frozen, slice(first, first + width))


def divergences(
    trained: Prediction,
    frozen: Prediction,
    temperature: float,
    traits: KernelTraits,
    reverse: bool = False,
) -> Tensor:
    """Returns each target's divergence, (targets,), without gradients. A collective."""
    head = trained.head
    ranks = head.share.ranks if head else ALONE
    logits = _shared_columns(trained, frozen)
    width = head.share.largest if head else trained.hidden.shape[1]
    size = _chunk_size(*logits, width, traits, reverse)
    parts = [
        _chunk(*logits, slice(start, start + size), temperature, ranks, reverse)[0]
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
        reverse: bool,
        training: bool,
    ) -> Tensor:
        head = predictions[0].head
        ranks = head.share.ranks if head else ALONE
        local_width = len(head.weight) if head else hidden.shape[1]
        trained, frozen = _shared_columns(*predictions)
        grad_weight = None
        if training and weight is not None and weight.requires_grad:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)

        parts = []
        grad_rows = []
        width = head.share.largest if head else local_width
        size = _chunk_size(trained, frozen, width, traits, reverse)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            grad_logits = columns = None  # frees the last chunk's
            local, grad_logits = _chunk(trained, frozen, rows, temperature, ranks, reverse)
            parts.append(local)
            if not training:
                continue
            if trained.weight is None:
                grad_rows.append(F.pad(grad_logits, (0, local_width - grad_logits.shape[1])))
                continue
            grad_logits = grad_logits.to(hidden.dtype)
            grad_rows.append(matmul(grad_logits, trained.weight.T).float())
            if head and grad_weight is not None:
                columns = head.trained_columns(grad_logits)
                gradient = head_gradient(columns, hidden[rows], target_weight[rows])
                grad_weight[: len(gradient)] -= gradient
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
        return (grad_rows * grad).to(hidden_dtype), grad_weight, *[None] * 6


def weighted_divergence(
    trained: Prediction,
    frozen: Prediction,
    target_weight: Tensor,
    temperature: float,
    traits: KernelTraits,
    reverse: bool = False,
) -> Tensor:
    """Returns the weighted sum over targets. A collective of ranks that split the trained head."""
    weight = trained.head.trained if trained.head else None
    training = torch.is_grad_enabled()
    both = trained, frozen
    return _Divergence.apply(
        trained.hidden, weight, both, target_weight, temperature, traits, reverse, training
    )
