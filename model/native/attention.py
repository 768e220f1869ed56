"""Self-attention's projections, around whichever kernel the batch brings."""

from torch import Tensor, nn

from model.kernels.attention import Attend
from model.layers.joined import JoinedLinear
from model.layers.linear import Joiner, Linear, Projection, Split
from model.layers.norm import Norm
from model.layers.rope import Rotation, rotate
from model.native.args import ModelArgs


class SelfAttention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.scale = args.query_scale or args.head_dim**-0.5
        self.softcap = args.attention_softcap
        dim = args.dim
        q_dim = args.n_heads * args.head_dim
        kv_heads = args.n_kv_heads
        kv_dim = kv_heads * args.head_dim
        self.wq = Linear(dim, q_dim, args.qkv_bias, Projection("wq", Split.COLUMN))
        self.wk = Linear(dim, kv_dim, args.qkv_bias, Projection("wk", Split.COLUMN, kv_heads))
        self.wv = Linear(dim, kv_dim, args.qkv_bias, Projection("wv", Split.COLUMN, kv_heads))
        self.wo = Linear(q_dim, dim, args.out_bias, Projection("wo", Split.ROW))
        self.wqkv: JoinedLinear | None = None
        self.q_norm: Norm | None = None
        self.k_norm: Norm | None = None
        if args.qk_norm:
            self.q_norm = Norm(args.head_dim, args.norm, args.norm_eps)
            self.k_norm = Norm(args.head_dim, args.norm, args.norm_eps)

    def join(self, joiner: Joiner) -> None:
        parts = [self.wq, self.wk, self.wv]
        if joiner.takes(parts):
            self.wqkv = JoinedLinear(parts, joiner)
            del self.wq, self.wk, self.wv

    def forward(self, x: Tensor, rope: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        if self.wqkv is None:
            q = self.wq(x)
            k = self.wk(x)
            v = self.wv(x)
        else:
            q, k, v = self.wqkv(x).split(self.wqkv.widths, 1)
            v = v.clone()  # attention keeps it, and a view would keep the other two as well
        heads = (-1, self.head_dim)
        q = q.unflatten(1, heads)
        k = k.unflatten(1, heads)
        v = v.unflatten(1, heads)
        if self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q)
            k = self.k_norm(k)
        out = attend(rotate(q, rope), rotate(k, rope), v, self.scale, self.softcap).flatten(1)
        if rows is not None:
            out = out.index_select(0, rows)
        return self.wo(out)
