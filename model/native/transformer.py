"""The Transformer. Activations are (tokens, dim): attention alone keeps the samples apart."""

from typing import cast

import torch
from torch import Tensor, nn

from model.backbone import BuildOptions, Network, TensorRegions
from model.batch import Batch
from model.kernels.attention import Attend, Attention
from model.kernels.log_probs import Head
from model.layers.embedding import Embedding
from model.layers.experts import routed_experts
from model.layers.fused import FusedLinear
from model.layers.linear import Fuser, Linear, Projection, Split
from model.layers.norm import Norm
from model.layers.rope import Rotation, rotate, rotation
from model.native.args import ModelArgs
from model.native.feed_forward import FeedForward, MixtureOfExperts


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
        self.wqkv: FusedLinear | None = None
        self.q_norm: Norm | None = None
        self.k_norm: Norm | None = None
        if args.qk_norm:
            self.q_norm = Norm(args.head_dim, args.norm, args.norm_eps)
            self.k_norm = Norm(args.head_dim, args.norm, args.norm_eps)

    def fuse(self, fuser: Fuser) -> None:
        parts = [self.wq, self.wk, self.wv]
        if fuser.can_fuse(parts):
            self.wqkv = FusedLinear(parts, fuser)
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


def _norm(args: ModelArgs) -> Norm:
    return Norm(args.dim, args.norm, args.norm_eps)


class Block(nn.Module):
    def __init__(self, args: ModelArgs, layer: int, static_shapes: bool) -> None:
        super().__init__()
        self.is_parallel = args.block in ("parallel", "parallel_one_norm")
        self.attention = SelfAttention(args)
        self.feed_forward: FeedForward | MixtureOfExperts
        if args.experts_of(layer):
            self.feed_forward = MixtureOfExperts(args, static_shapes)
        else:
            self.feed_forward = FeedForward(args, args.hidden_dim)
        self.attention_norm = _norm(args)
        self.ffn_norm = None if args.block == "parallel_one_norm" else _norm(args)
        is_sandwich = args.block == "sandwich"
        self.post_attention_norm = _norm(args) if is_sandwich else nn.Identity()
        self.post_ffn_norm = _norm(args) if is_sandwich else nn.Identity()

    def forward(self, x: Tensor, rope: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        """Takes and returns (tokens, dim). With `rows`, it computes only those of the output."""
        late_rows = None  # in place of `rows`, where the router must first see every token
        is_routed = isinstance(self.feed_forward, MixtureOfExperts)
        if rows is not None and is_routed and self.feed_forward.counts_tokens:
            rows, late_rows = None, rows
        attended = self.attention(self.attention_norm(x), rope, attend, rows)
        attended = self.post_attention_norm(attended)
        if rows is not None:
            x = x.index_select(0, rows)
        h = x + attended
        ffn_norm = self.ffn_norm or self.attention_norm
        normed = ffn_norm(x if self.is_parallel else h)
        if late_rows is None:
            return h + self.post_ffn_norm(self.feed_forward(normed))
        mixed = self.feed_forward(normed, late_rows)
        return h.index_select(0, late_rows) + self.post_ffn_norm(mixed)


class Transformer(Network):
    """A pipeline stage is this class with only some of the blocks, and the ends that it needs."""

    def __init__(self, args: ModelArgs, dtype: torch.dtype, options: BuildOptions) -> None:
        super().__init__()
        self.args = args
        self.dtype = dtype
        self.trims_last_block = options.trims_last_block
        layers = options.layers or range(args.n_layers)
        is_first = layers.start == 0
        is_last = layers.stop == args.n_layers

        self.tok_embeddings: Embedding | None = None
        if is_first or (is_last and args.tied):
            self.tok_embeddings = Embedding(args.vocab_size, args.dim, options.tensor_ranks)
        layers = layers[: options.first_blocks]
        self.layers = nn.ModuleDict(
            {str(layer): Block(args, layer, options.static_shapes) for layer in layers}
        )
        self.norm = _norm(args) if is_last else None
        self.output: Embedding | None = None
        if is_last and not args.tied:
            self.output = Embedding(args.vocab_size, args.dim, options.tensor_ranks)

    def forward(self, batch: Batch, attention: Attention, hidden: Tensor | None) -> Tensor:
        args = self.args
        x = self._embed(batch) if hidden is None else hidden
        rotations = {}
        for layer, block in self.blocks().items():
            rope = args.rope_of(layer)
            if rope not in rotations:
                rotations[rope] = rotation(rope, args.head_dim, batch.positions, self.dtype)
            rows = None
            if self.trims_last_block and layer == args.n_layers - 1:
                rows = batch.target_index
            window = args.window(layer)
            two_way = batch.images is not None and batch.images.rules.is_two_way(window)
            x = block(x, rotations[rope], attention.attend(layer, window, two_way), rows)
        if self.norm is None:
            return x  # for the next stage
        if self.trims_last_block:
            return self.norm(x)
        return self.norm(x).index_select(0, batch.target_index)

    def _embed(self, batch: Batch) -> Tensor:
        assert self.tok_embeddings is not None
        features = batch.images.features if batch.images else None
        tokens = batch.tokens if features is None else batch.tokens.clamp(min=0)
        x = self.tok_embeddings(tokens).to(self.dtype)
        if self.args.embedding_scale != 1:  # Gemma rounds the factor to the dtype
            x = x * x.new_full((), self.args.embedding_scale)
        if features is None:
            return x
        return x.masked_scatter((batch.tokens < 0)[:, None], features)

    def blocks(self) -> dict[int, nn.Module]:
        return {int(layer): block for layer, block in self.layers.items()}

    def head(self) -> Head:
        embedding = self.output or self.tok_embeddings
        assert embedding is not None
        return embedding.as_head(self.args.logit_softcap)

    def _typed_blocks(self) -> list[Block]:
        return [cast(Block, block) for block in self.layers.values()]

    def fuse(self, fuser: Fuser) -> None:
        for block in self._typed_blocks():
            block.attention.fuse(fuser)
            block.feed_forward.fuse(fuser)

    def compilable(self) -> list[nn.Module]:
        modules: list[nn.Module] = []
        for block in self._typed_blocks():
            is_fixed = all(experts.has_fixed_shapes for experts in routed_experts(block))
            modules.append(block if is_fixed else block.attention)
        return modules

    def tensor_regions(self) -> TensorRegions:
        mixers: list[nn.Module] = []
        for block in self._typed_blocks():
            mixers += [block.attention, block.feed_forward]
        return TensorRegions(mixers, self.norm)
