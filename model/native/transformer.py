"""The Transformer. Activations are (tokens, dim): a batch is flat, and a mask keeps its samples apart."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.batch import Batch
from model.kernels.attention import Attend, Mask
from model.kernels.log_probs import VocabularyShare, head_loss
from model.layers.linear import Linear, frozen_product
from model.layers.norm import Norm
from model.layers.rope import Rotation, rotate, rotation
from model.native.args import ModelArgs
from model.native.feed_forward import FeedForward, MixtureOfExperts


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim, self.softcap = args.head_dim, args.attention_softcap
        self.scale = args.query_scale or args.head_dim**-0.5
        self.wq = Linear(args.dim, args.n_heads * args.head_dim, args.qkv_bias)
        self.wk = Linear(args.dim, args.n_kv_heads * args.head_dim, args.qkv_bias)
        self.wv = Linear(args.dim, args.n_kv_heads * args.head_dim, args.qkv_bias)
        self.wo = Linear(args.n_heads * args.head_dim, args.dim, args.out_bias)
        self.q_norm = Norm(args.head_dim, args) if args.qk_norm else None
        self.k_norm = Norm(args.head_dim, args) if args.qk_norm else None

    def forward(self, x: Tensor, rope: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        q, k, v = (w(x).unflatten(1, (-1, self.head_dim)) for w in (self.wq, self.wk, self.wv))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        out = attend(rotate(q, rope), rotate(k, rope), v, self.scale, self.softcap).flatten(1)
        return self.wo(out if rows is None else out.index_select(0, rows))


class Block(nn.Module):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        experts, sandwich = args.experts_of(layer), args.block == "sandwich"
        self.parallel = args.block.startswith("parallel")
        self.attention = Attention(args)
        self.feed_forward = (
            MixtureOfExperts(args, experts) if experts else FeedForward(args, args.hidden_dim)
        )
        self.attention_norm = Norm(args.dim, args)
        self.ffn_norm = None if args.block == "parallel_one_norm" else Norm(args.dim, args)
        self.post_attention_norm = Norm(args.dim, args) if sandwich else nn.Identity()
        self.post_ffn_norm = Norm(args.dim, args) if sandwich else nn.Identity()

    def forward(self, x: Tensor, rope: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        """With `rows`, only those rows of the output are computed."""
        attended = self.post_attention_norm(
            self.attention(self.attention_norm(x), rope, attend, rows)
        )
        x = x if rows is None else x.index_select(0, rows)
        h = x + attended
        normed = (self.ffn_norm or self.attention_norm)(x if self.parallel else h)
        return h + self.post_ffn_norm(self.feed_forward(normed))


class TrainedRows(nn.Module):
    """Trainable rows that stand in for some rows of a frozen table."""

    def __init__(self, rows: range, dim: int) -> None:
        super().__init__()
        self.start = rows.start
        self.weight = nn.Parameter(torch.empty(len(rows), dim))


class Table(nn.Module):
    """One row a token: the embedding, the head, or both when they are tied."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(args.vocab_size, args.dim))
        self.rows: TrainedRows | None = None
        self.share = VocabularyShare(args.vocab_size)

    def matrix(self) -> Tensor:
        if self.rows is None:
            return self.weight
        size, start = len(self.weight), self.rows.start - self.share.first
        low, high = (min(max(row, 0), size) for row in (start, start + len(self.rows.weight)))
        trained = self.rows.weight[max(low - start, 0) :][: high - low]
        return torch.cat([self.weight[:low], trained, self.weight[high:]])

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.matrix())


class Transformer(nn.Module):
    """A pipeline stage is this class with only some of `layers`, and without the ends it doesn't need."""

    def __init__(
        self, args: ModelArgs, dtype: torch.dtype = torch.float32, layers: range | None = None
    ) -> None:
        super().__init__()
        layers = range(args.n_layers) if layers is None else layers
        self.args, self.dtype = args, dtype
        self.is_first, self.is_last = layers.start == 0, layers.stop == args.n_layers
        self.tok_embeddings = Table(args) if self.is_first or (self.is_last and args.tied) else None
        self.layers = nn.ModuleDict({str(layer): Block(args, layer) for layer in layers})
        self.norm = Norm(args.dim, args) if self.is_last else None
        self.output = Table(args) if self.is_last and not args.tied else None
        self.last_block_on_targets = True

    def forward(
        self, batch: Batch, mask: Mask, hidden: Tensor | None = None, logits: bool = False
    ) -> Tensor:
        """The summed loss of the targets, or their logits. A stage before the last returns hidden states."""
        args = self.args
        x = self.embed(batch.tokens) if hidden is None else hidden
        ropes = {args.rope_of(int(layer)) for layer in self.layers}
        rotations = {
            rope: rotation(rope, args.head_dim, batch.positions, self.dtype) for rope in ropes
        }
        for name, block in self.layers.items():
            layer = int(name)
            rows = (
                batch.target_index
                if self.last_block_on_targets and layer == args.n_layers - 1
                else None
            )
            x = block(
                x, rotations[args.rope_of(layer)], mask.attend(layer, args.window(layer)), rows
            )
        head = self.output or self.tok_embeddings
        if self.norm is None or head is None:
            return x
        x = (
            self.norm(x)
            if self.last_block_on_targets
            else self.norm(x).index_select(0, batch.target_index)
        )
        cap = args.logit_softcap
        if not logits:
            return head_loss(
                x, head.matrix(), batch.target_token, batch.target_weight, cap, head.share
            )
        scores = head.share.join(frozen_product(x, head.matrix(), None).float())
        return cap * torch.tanh(scores / cap) if cap else scores

    def embed(self, tokens: Tensor) -> Tensor:
        assert self.tok_embeddings is not None
        x = self.tok_embeddings(tokens).to(self.dtype)
        if self.args.embedding_scale == 1:
            return x
        return x * x.new_full((), self.args.embedding_scale)  # Gemma rounds the factor to the dtype


def tensor_shapes(args: ModelArgs) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor of the base model, in loading order."""
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in Transformer(args).named_parameters()}
