"""The feed-forward layer, dense or as a mixture of experts."""

import torch
from torch import Tensor, nn

from model.kernels.experts import route
from model.layers.gate import Activation, activate, gated
from model.layers.joined import JoinedLinear
from model.layers.linear import Joiner, Linear, Projection, Split, projections
from model.layers.stacked import StackedLinear, can_stack, stack
from model.native.args import Experts, ModelArgs


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs, hidden_dim: int) -> None:
        super().__init__()
        self.activation = args.activation
        self.w1 = Linear(args.dim, hidden_dim, args.ffn_bias, Projection("w1", Split.COLUMN))
        self.w2 = Linear(hidden_dim, args.dim, args.ffn_bias, Projection("w2", Split.ROW))
        self.w3: Linear | None = None
        if args.gated:
            self.w3 = Linear(args.dim, hidden_dim, args.ffn_bias, Projection("w3", Split.COLUMN))
        self.w13: JoinedLinear | None = None

    def join(self, joiner: Joiner) -> None:
        if self.w3 is not None and joiner.takes([self.w1, self.w3]):
            self.w13 = JoinedLinear([self.w1, self.w3], joiner)
            del self.w1, self.w3

    def forward(self, x: Tensor) -> Tensor:
        if self.w13 is not None:
            return self.w2(self.w13.gated(x, self.activation))
        if self.w3 is None:
            return self.w2(activate(self.w1(x), self.activation))
        return self.w2(gated(self.w1(x), self.w3(x), self.activation))


class _StackedExperts(nn.Module):
    def __init__(self, stacks: dict[str, StackedLinear], activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.w1 = stacks["w1"]
        self.w2 = stacks["w2"]
        self.w3 = stacks.get("w3")

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        routing = route(chosen, self.w1.experts)
        rows = routing.spread(x)
        gate = self.w1.grouped(rows, routing)
        if self.w3 is None:
            hidden = activate(gate, self.activation)
        else:
            hidden = gated(gate, self.w3.grouped(rows, routing), self.activation)
        return routing.combine(self.w2.grouped(hidden, routing), weights)


class MixtureOfExperts(nn.Module):
    def __init__(self, args: ModelArgs, experts: Experts, static_shapes: bool) -> None:
        super().__init__()
        self.per_token = experts.per_token
        self.renormalize = experts.renormalize
        self.static_shapes = static_shapes
        self.activation = args.activation
        self.gate = Linear(args.dim, experts.count)  # the router
        self.experts = nn.ModuleList(
            FeedForward(args, experts.hidden_dim) for _ in range(experts.count)
        )
        self.stacked: _StackedExperts | None = None

    def join(self, joiner: Joiner) -> None:
        by_kind = {}
        for kind in projections(self.experts[0]):
            by_kind[kind] = [getattr(expert, kind) for expert in self.experts]
        if all(can_stack(parts, joiner) for parts in by_kind.values()):
            stacks = {kind: stack(parts, joiner) for kind, parts in by_kind.items()}
            self.stacked = _StackedExperts(stacks, self.activation)
            del self.experts

    def forward(self, x: Tensor) -> Tensor:
        probabilities = self.gate(x).float().softmax(-1)
        chosen = probabilities.detach().topk(self.per_token).indices  # (tokens, per_token)
        weights = probabilities.gather(1, chosen)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        weights = weights.to(x.dtype)
        if self.stacked is not None:
            return self.stacked(x, chosen, weights)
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
        """The plain route, for experts that can't be stacked. It waits for the device."""
        out = torch.zeros_like(x)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        slots_by_expert = chosen.flatten().argsort(stable=True).split(counts)
        # An expert without tokens is called too: every rank must have a gradient for it.
        for expert, slots in zip(self.experts, slots_by_expert, strict=True):
            rows = slots // self.per_token
            answers = expert(x.index_select(0, rows))
            out.index_add_(0, rows, answers * weights.flatten()[slots, None])
        return out
