"""The output projection and cross-entropy in chunks, so that full logits never exist."""

from typing import Any

import torch
from torch import Tensor

from model.kernels.matmul import matmul

CPU_CHUNK_LOGITS = 2**23
ACCELERATOR_CHUNK_LOGITS = 2**27
_CACHED_ROWS = 2048  # of the head: they and their logits stay in a CPU's cache


class VocabularyShare:
    """The rows of the vocabulary held here: all of them, unless replaced from outside."""

    def __init__(self, largest: int, first: int = 0) -> None:
        self.largest, self.first = largest, first

    def stack(self, values: Tensor) -> Tensor:
        """`values` from every share, along a new first axis."""
        return values[None]

    def join(self, logits: Tensor) -> Tensor:
        return logits


class _HeadLoss(torch.autograd.Function):
    """Forms the gradients during the forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        tokens: Tensor,
        weights: Tensor,
        softcap: float | None,
        share: VocabularyShare,
        training: bool,
    ) -> Tensor:
        table, size = head.to(hidden.dtype), head.shape[0]
        columns = (tokens - share.first).clamp(0, size - 1)[:, None]
        held = (columns[:, 0] + share.first == tokens).float()
        grad_head = (
            torch.zeros_like(head, dtype=torch.float32) if training and head.requires_grad else None
        )
        budget = CPU_CHUNK_LOGITS if hidden.device.type == "cpu" else ACCELERATOR_CHUNK_LOGITS
        step = max(
            budget // share.largest, 64
        )  # the same on every share, as the collectives must be
        losses, grads = [], []
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = matmul(hidden[rows], table).float()
            if softcap:
                logits = logits.div_(softcap).tanh_().mul_(softcap)
            log_probs = logits.log_softmax(-1)
            target = logits.gather(1, columns[rows])[:, 0]
            own_log_sum = target - log_probs.gather(1, columns[rows])[:, 0]
            shares = share.stack(torch.stack([own_log_sum, target * held[rows]]))
            peak = shares[:, 0].amax(0)  # logsumexp itself has no Neuron kernel
            log_sum = peak + (shares[:, 0] - peak).exp().sum(0).log()
            losses.append(log_sum - shares[:, 1].sum(0))
            if not training:
                continue
            if len(shares) > 1:
                log_probs += (own_log_sum - log_sum)[:, None]
            grad = log_probs.exp_().scatter_add_(1, columns[rows], -held[rows, None])
            if softcap:
                grad *= 1 - logits.div_(softcap).square_()
            grad = grad.to(hidden.dtype)
            grads.append(matmul(grad, table.T).float() * weights[rows, None])
            if grad_head is not None:
                # No loss scale protects this sum over rows, which fp16 could overflow.
                wide = torch.float32 if hidden.dtype == torch.float16 else hidden.dtype
                grad_head += grad.T.to(wide) @ (hidden[rows] * weights[rows, None]).to(wide)
        if training:
            ctx.dtypes = hidden.dtype, head.dtype
            ctx.save_for_backward(torch.cat(grads), grad_head)
        return (torch.cat(losses) * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return *(None if saved is None else (saved * grad).to(dtype) for saved, dtype in pairs), *[
            None
        ] * 5


class _FrozenHeadLoss(torch.autograd.Function):
    """The CPU's route, a stretch of the vocabulary at a time, with a running softmax as in flash attention.

    A row's gradient is the head's mean row under its probabilities, less its target's row. That difference needs fp32.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, tokens: Tensor, weights: Tensor, training: bool
    ) -> Tensor:
        peak = hidden.new_full((len(hidden), 1), -torch.inf)
        total, weighted_rows = torch.zeros_like(peak), torch.zeros_like(hidden)
        for stored in head.split(min(max(CPU_CHUNK_LOGITS // len(hidden), 64), _CACHED_ROWS)):
            table = stored.float()
            logits = matmul(hidden, table)
            earlier, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            odds, fade = logits.sub_(peak).exp_(), (earlier - peak).exp_()
            total = total * fade + odds.sum(1, keepdim=True)
            if training:
                weighted_rows = matmul(odds, table.T).addcmul_(weighted_rows, fade)
        targets = head.index_select(0, tokens).float()
        ctx.save_for_backward((weighted_rows / total - targets) * weights[:, None])
        return ((peak[:, 0] - (hidden * targets).sum(1) + total[:, 0].log()) * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad, None, None, None, None


def head_loss(
    hidden: Tensor,
    head: Tensor,
    tokens: Tensor,
    weights: Tensor,
    softcap: float | None,
    share: VocabularyShare,
) -> Tensor:
    """The weighted sum of the targets' cross-entropies."""
    is_plain = not (head.requires_grad or softcap) and type(share) is VocabularyShare
    if is_plain and hidden.device.type == "cpu" and hidden.dtype == torch.float32:
        return _FrozenHeadLoss.apply(hidden, head, tokens, weights, torch.is_grad_enabled())
    return _HeadLoss.apply(hidden, head, tokens, weights, softcap, share, torch.is_grad_enabled())
