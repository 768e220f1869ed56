"""The feed-forward layer as a mixture of experts."""

import torch
from torch import Tensor, nn

from model.layers.linear import Linear
from model.native.args import Experts, ModelArgs
from model.native.feed_forward import FeedForward


class MixtureOfExperts(nn.Module):
    def __init__(self, args: ModelArgs, experts: Experts, static_shapes: bool) -> None:
        super().__init__()
        self.per_token = experts.per_token
        self.renormalize = experts.renormalize
        self.static_shapes = static_shapes
        self.gate = Linear(args.dim, experts.count)  # the router
        self.experts = nn.ModuleList(
            FeedForward(args, experts.hidden_dim) for _ in range(experts.count)
        )

    def forward(self, x: Tensor) -> Tensor:
        probabilities = self.gate(x).float().softmax(-1)
        chosen = probabilities.detach().topk(self.per_token).indices  # (tokens, per_token)
        weights = probabilities.gather(1, chosen)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        weights = weights.to(x.dtype)
        if self.static_shapes:
            return self._run_every_expert(x, chosen, weights)
        return self._run_chosen_experts(x, chosen, weights)

    def _run_every_expert(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The one fixed-shape routing that drops no token."""
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            out = out + expert(x) * (weights * (chosen == index)).sum(-1, keepdim=True)
        return out

    def _run_chosen_experts(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        slots_by_expert = chosen.flatten().argsort(stable=True).split(self.count_tokens(chosen))
        # An expert without tokens is called too: every rank must have a gradient for it.
        for expert, slots in zip(self.experts, slots_by_expert, strict=True):
            rows = slots // self.per_token
            answers = expert(x.index_select(0, rows))
            out.index_add_(0, rows, answers * weights.flatten()[slots, None])
        return out

    def count_tokens(self, chosen: Tensor) -> list[int]:
        """The one value that a step reads from the device."""
        return chosen.flatten().bincount(minlength=len(self.experts)).tolist()
