"""The dense feed-forward layer."""

from torch import Tensor, nn

from model.layers.gate import activate, gated
from model.layers.joined import JoinedLinear
from model.layers.linear import Joiner, Linear, Projection, Split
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
