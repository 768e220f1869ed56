"""The feed-forward layer, dense or as a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels.compiling import unaliased
from model.layers.linear import Linear
from model.native.args import Experts, ModelArgs


def _activate(x: Tensor, activation: str) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_approximation(activation))


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"


class _Gate(torch.autograd.Function):
    """activation(gate) * up, which recomputes the activation instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return unaliased(_activate(gate, activation).mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if ctx.activation == "silu":
            grad_gate = torch.ops.aten.silu_backward(grad, gate)
        else:
            grad_gate = torch.ops.aten.gelu_backward(
                grad, gate, approximate=_approximation(ctx.activation)
            )
        return grad_gate.mul_(up), _activate(gate, ctx.activation).mul_(grad), None


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs, hidden_dim: int) -> None:
        super().__init__()
        self.activation = args.activation
        self.w1 = Linear(args.dim, hidden_dim, args.ffn_bias)
        self.w2 = Linear(hidden_dim, args.dim, args.ffn_bias)
        self.w3 = Linear(args.dim, hidden_dim, args.ffn_bias) if args.gated else None

    def forward(self, x: Tensor) -> Tensor:
        if self.w3 is None:
            return self.w2(_activate(self.w1(x), self.activation))
        return self.w2(_Gate.apply(self.w1(x), self.w3(x), self.activation))


class MixtureOfExperts(nn.Module):
    def __init__(self, args: ModelArgs, experts: Experts) -> None:
        super().__init__()
        self.per_token, self.renormalize = experts.per_token, experts.renormalize
        self.gate = Linear(args.dim, experts.count)
        self.experts = nn.ModuleList(
            FeedForward(args, experts.hidden_dim) for _ in range(experts.count)
        )
        self.static_shapes = False

    def count_tokens(self, chosen: Tensor) -> list[int]:
        """The one value that a step reads from the device."""
        return chosen.flatten().bincount(minlength=len(self.experts)).tolist()

    def forward(self, x: Tensor) -> Tensor:
        probabilities = self.gate(x).float().softmax(-1)
        chosen = probabilities.detach().topk(self.per_token).indices
        weights = probabilities.gather(1, chosen)
        weights = (weights / weights.sum(-1, keepdim=True) if self.renormalize else weights).to(
            x.dtype
        )
        out = torch.zeros_like(x)
        if self.static_shapes:
            # Every expert sees every token: the one fixed-shape routing that drops none.
            for index, expert in enumerate(self.experts):
                out = out + expert(x) * (weights * (chosen == index)).sum(-1, keepdim=True)
            return out
        order = chosen.flatten().argsort(stable=True)
        # An expert without tokens is called too: every rank must have a gradient for it.
        for expert, slots in zip(self.experts, order.split(self.count_tokens(chosen)), strict=True):
            rows = slots // self.per_token
            out.index_add_(
                0, rows, expert(x.index_select(0, rows)) * weights.flatten()[slots, None]
            )
        return out
