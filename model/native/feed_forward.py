"""The feed-forward layer, dense or as a mixture of experts."""

import torch
from torch import Tensor, nn

from model.layers.balance import Balanced, with_balancing
from model.layers.experts import Dispatcher, Experts, StackedLinear, can_stack, stack
from model.layers.fused import FusedLinear
from model.layers.gate import Activation, activate, gated
from model.layers.linear import Fuser, Linear, Projection, Split, projections
from model.native.args import ModelArgs


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs, hidden_dim: int) -> None:
        super().__init__()
        self.activation = args.activation
        self.w1 = Linear(args.dim, hidden_dim, args.ffn_bias, Projection("w1", Split.COLUMN))
        self.w2 = Linear(hidden_dim, args.dim, args.ffn_bias, Projection("w2", Split.ROW))
        self.w3: Linear | None = None
        if args.gated:
            self.w3 = Linear(args.dim, hidden_dim, args.ffn_bias, Projection("w3", Split.COLUMN))
        self.w13: FusedLinear | None = None

    def fuse(self, fuser: Fuser) -> None:
        if self.w3 is not None and fuser.can_fuse([self.w1, self.w3]):
            self.w13 = FusedLinear([self.w1, self.w3], fuser)
            del self.w1, self.w3

    def forward(self, x: Tensor) -> Tensor:
        if self.w13 is not None:
            return self.w2(self.w13.gated(x, self.activation))
        if self.w3 is None:
            return self.w2(activate(self.w1(x), self.activation))
        return self.w2(gated(self.w1(x), self.w3(x), self.activation))


class _ExpertList(Experts, nn.ModuleList):
    """A FeedForward for each expert, as checkpoints name them."""

    def run_experts(self, rows: Tensor, dispatcher: Dispatcher) -> Tensor:
        # An expert without tokens is called too: every rank must have a gradient for it.
        inputs = zip(self, dispatcher.split(rows), strict=True)
        return torch.cat([expert(x) for expert, x in inputs])


class _StackedExperts(Experts):
    def __init__(self, stacks: dict[str, StackedLinear], activation: Activation) -> None:
        super().__init__()
        self.set_routing(stacks["w1"].experts, static_shapes=False)
        self.activation = activation
        self.w1 = stacks["w1"]
        self.w2 = stacks["w2"]
        self.w3 = stacks.get("w3")

    def run_experts(self, rows: Tensor, dispatcher: Dispatcher) -> Tensor:
        gate = self.w1.grouped(rows, dispatcher)
        if self.w3 is None:
            hidden = activate(gate, self.activation)
        else:
            hidden = gated(gate, self.w3.grouped(rows, dispatcher), self.activation)
        return self.w2.grouped(hidden, dispatcher)


class MixtureOfExperts(Balanced):
    def __init__(self, args: ModelArgs, static_shapes: bool) -> None:
        super().__init__()
        experts = args.experts
        assert experts
        self.per_token = experts.per_token
        self.renormalize = experts.renormalize
        self.activation = args.activation
        self.gate = Linear(args.dim, experts.count)  # the router
        self.experts = _ExpertList(
            FeedForward(args, experts.hidden_dim) for _ in range(experts.count)
        )
        self.experts.set_routing(experts.count, static_shapes)
        self.stacked: _StackedExperts | None = None

    def fuse(self, fuser: Fuser) -> None:
        by_kind = {}
        for kind in projections(self.experts[0]):
            by_kind[kind] = [getattr(expert, kind) for expert in self.experts]
        if all(can_stack(parts) for parts in by_kind.values()):
            stacks = {kind: stack(parts, fuser) for kind, parts in by_kind.items()}
            self.stacked = _StackedExperts(stacks, self.activation)
            del self.experts

    @property
    def _routed(self) -> Experts:
        return self.experts if self.stacked is None else self.stacked

    @property
    def counts_tokens(self) -> bool:
        """Says whether the router must see even the tokens whose output nothing needs."""
        return self.balances or (self._routed.load_slot is not None and torch.is_grad_enabled())

    def forward(self, x: Tensor, only: Tensor | None = None) -> Tensor:
        """Takes (tokens, dim). With `only`, it returns the outputs of just those tokens."""
        logits = self.gate(x)
        probabilities = logits.float().softmax(-1)
        chosen = probabilities.detach().topk(self.per_token).indices  # (tokens, per_token)
        weights = probabilities.gather(1, chosen)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        if self.balances:
            weights = with_balancing(weights, logits)
        return self._routed(x, chosen, weights.to(x.dtype), only)
