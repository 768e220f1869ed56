"""Our Transformer behind the backbone seam."""

from dataclasses import replace
from functools import cached_property
from itertools import groupby

import torch

from model.backbone import MINIATURE_VOCABULARY, AttentionShape, Backbone, BlockCost, BuildOptions
from model.layers.balance import DEFAULT_COEFFICIENT, BalancingLoss
from model.lora import LoraArgs
from model.native.args import ModelArgs
from model.native.projections import PROJECTIONS, TARGET_NAMES, resolve_targets
from model.native.transformer import Transformer
from model.parameters import ParameterInfo, describe


class NativeBackbone(Backbone):
    keeps_trunks = True

    def __init__(self, args: ModelArgs, aux_loss_coef: float | None = None) -> None:
        self.args = args
        self.aux_loss_coef = DEFAULT_COEFFICIENT if aux_loss_coef is None else aux_loss_coef
        self.dim = args.dim
        self.n_layers = args.n_layers
        self.vocab_size = args.vocab_size
        self.logit_softcap = args.logit_softcap
        self.axes = ("tensor", "pipeline", "context", *(["expert"] if args.experts else []))

    @property
    def routed_counts(self) -> set[int]:
        return {self.args.experts.count} if self.args.experts else set()

    @property
    def expert_layers(self) -> list[tuple[int, int]]:
        by_layer = enumerate(map(self.args.experts_of, range(self.n_layers)))
        return [(layer, experts.count) for layer, experts in by_layer if experts]

    @property
    def balancing_loss(self) -> BalancingLoss | None:
        experts = self.args.experts
        if experts is None or not self.expert_layers:
            return None
        return BalancingLoss(self.aux_loss_coef, experts.count, experts.per_token)

    def build(self, dtype: torch.dtype, options: BuildOptions) -> Transformer:
        return Transformer(self.args, dtype, options)

    @cached_property
    def parameters(self) -> dict[str, ParameterInfo]:
        """Builds only one block of each kind, since thousands of experts take seconds."""
        kinds = [self.args.experts_of(layer) for layer in range(self.n_layers)]
        firsts = [kinds.index(kind) for kind in kinds]
        with torch.device("meta"):
            network = self.build(torch.float32, BuildOptions(first_blocks=max(firsts) + 1))
        built = describe(network, network.blocks())
        infos: dict[str, ParameterInfo] = {}
        for is_outside, group in groupby(built.items(), lambda item: item[1].layer is None):
            if is_outside:
                infos.update(group)
                continue
            in_blocks = list(group)
            for layer, first in enumerate(firsts):
                for name, info in in_blocks:
                    if info.layer == first:
                        renamed = name.replace(f"layers.{first}.", f"layers.{layer}.", 1)
                        infos[renamed] = replace(info, layer=layer, source=renamed)
        return infos

    def attention_shape(self, layer: int) -> AttentionShape:
        args = self.args
        return AttentionShape(
            n_heads=args.n_heads,
            n_kv_heads=args.n_kv_heads,
            head_dim=args.head_dim,
            window=args.window(layer),
            softcap=args.attention_softcap,
        )

    def block_cost(self, layer: int, lora: LoraArgs | None, static_shapes: bool) -> BlockCost:
        args = self.args
        q_dim = args.n_heads * args.head_dim
        kv_dim = args.n_kv_heads * args.head_dim
        attention_dim = 2 * q_dim + 2 * kv_dim  # queries, keys, values and the output
        matrices = 3 if args.gated else 2  # in a feed-forward layer
        norms = 4 if args.block == "sandwich" else 2

        feed_forwards = 1  # that a token goes through
        hidden_dim = args.hidden_dim
        if experts := args.experts_of(layer):
            feed_forwards = experts.count if static_shapes else experts.per_token
            hidden_dim = feed_forwards * experts.hidden_dim

        # Tensor ranks split the norms' inputs, and all between a column and a row split.
        sharded = norms * args.dim + attention_dim + matrices * hidden_dim
        replicated = 2 * args.dim  # the norms' outputs
        if args.qk_norm:
            sharded += q_dim + kv_dim
        if experts:
            replicated += 2 * feed_forwards * args.dim  # each expert's input and output
        if lora:
            adapters = 4 + 3 * feed_forwards  # in attention, and at most in the feed-forwards
            replicated += adapters * lora.rank
        if lora and lora.dropout:
            # Each adapter keeps its own dropped input and the mask, in place of a norm's output.
            adapters_on_norms = 3 + 2 * feed_forwards  # all but the output projections
            replicated += (2 * adapters_on_norms - 2) * args.dim
            sharded += hidden_dim + q_dim
        if lora and lora.dora:  # each projection's output, before its gain
            sharded += q_dim + 2 * kv_dim + 2 * hidden_dim
            replicated += 2 * args.dim

        multiply_adds = args.dim * (attention_dim + matrices * hidden_dim)
        cost = BlockCost(multiply_adds, saved_sharded=sharded, saved_replicated=replicated)
        if not experts:
            return cost
        by_experts = matrices * hidden_dim + 2 * feed_forwards * args.dim
        return replace(cost, routed=feed_forwards, saved_by_experts=by_experts)

    @property
    def target_names(self) -> list[str]:
        return list(TARGET_NAMES)

    def adapted_kinds(self, lora: LoraArgs) -> set[str]:
        return set(self.kinds) & set(resolve_targets(lora.targets or PROJECTIONS))

    def split_obstacle(self, tensor: int, context: int, copies_key_heads: bool) -> str | None:
        args = self.args
        if args.n_heads % (tensor * context):
            return f"parallel.tensor x parallel.context must divide the {args.n_heads} heads"
        if args.n_kv_heads % tensor:
            rule = f"parallel.tensor must divide the {args.n_kv_heads} key heads"
            if not copies_key_heads:
                return rule
            if tensor % args.n_kv_heads:
                return f"{rule}, or be a multiple of them"
        widths = [args.hidden_dim]
        if args.experts:
            widths.append(args.experts.hidden_dim)
        for width in widths:
            if width % tensor:
                return f"parallel.tensor must divide the feed-forward width {width}"
        return None

    def miniature(self) -> "NativeBackbone":
        """Keeps the blocks' real widths, so that they compile to the kernels that will train."""
        args = self.args
        one_of_each = {(args.window(n), args.experts_of(n)): n for n in range(args.n_layers)}
        # The first block compiles apart, since its input needs no gradient.
        layers = [0, *one_of_each.values()]
        experts = args.experts
        if experts:
            # With every expert chosen, rounding can't change the routing.
            dense = tuple(at for at, layer in enumerate(layers) if not args.experts_of(layer))
            experts = replace(experts, count=experts.per_token, dense_layers=dense)
        small = replace(
            args,
            n_layers=len(layers),
            vocab_size=MINIATURE_VOCABULARY,
            windows=tuple(args.window(layer) for layer in layers),
            experts=experts,
        )
        return NativeBackbone(small)
