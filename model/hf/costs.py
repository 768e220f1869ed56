"""A transformers block's sizes, read from its modules and its config. They serve for estimates."""

from typing import Any

from torch import nn

from model.args import LoraArgs
from model.backbone import AttentionShape, BlockCost
from model.hf.experts import takes_our_routing
from model.hf.findings import is_listed_expert
from model.hf.shrinking import CHOSEN_EXPERTS, EXPERT_COUNT
from model.layers.linear import projections

_FLOAT32_IN_16_BITS = (
    2  # stock norms and scans keep float32, and a cost counts arithmetic's numbers
)
_EXPERT_COPIES = 1.5  # measured: fused gates and the weighting of their outputs keep more
_SCAN_COPIES = 12  # of a scan's input, as its plain PyTorch form keeps them


def _first(names: tuple[str, ...], *owners: Any) -> Any:
    for owner in owners:
        for name in names:
            value = getattr(owner, name, None)
            if isinstance(value, int | float) and value:
                return value
    return None


def _setting(settings: dict[str, Any], rule: Any) -> int:
    values = [value for key, value in settings.items() if rule.search(key)]
    return max([value for value in values if isinstance(value, int)], default=1)


def attention_shape(block: nn.Module, config: Any, dim: int) -> AttentionShape | None:
    for module in block.modules():
        name = type(module).__name__
        if not name.endswith(("Attention", "MLA")) or name.endswith(
            ("DeltaAttention", "LinearAttention")
        ):
            continue
        heads = _first(("num_heads", "num_attention_heads"), module, config) or 1
        return AttentionShape(
            n_heads=heads,
            n_kv_heads=max(heads // (_first(("num_key_value_groups",), module) or 1), 1),
            head_dim=_first(("qk_head_dim", "head_dim"), module) or dim // heads,
            window=_first(("sliding_window",), module),
            softcap=_first(("attn_logit_softcapping",), module),
            has_sinks=hasattr(module, "sinks"),
        )
    return None


def block_cost(
    block: nn.Module, settings: dict[str, Any], lora: LoraArgs | None, static_shapes: bool
) -> BlockCost:
    """`settings` are the language model's."""
    chosen = _setting(settings, CHOSEN_EXPERTS)
    multiply_adds = 0.0
    kept = 0.0
    for name, linear in projections(block).items():
        assert linear.projection
        experts = linear.projection.experts
        out_features = linear.out_features // experts
        runs = 1.0  # for a token
        if experts > 1:
            # A module that routes by itself may give every token to every expert.
            is_ours = takes_our_routing(block.get_submodule(name.rpartition(".")[0]))
            runs = min(chosen, experts) if is_ours and not static_shapes else experts
        elif is_listed_expert(name):
            runs = chosen / _setting(settings, EXPERT_COUNT)
        multiply_adds += runs * linear.in_features * out_features
        # Its input, and about its output again in whatever follows.
        copies = _EXPERT_COPIES if experts > 1 else 1
        kept += copies * runs * (linear.in_features + out_features)
        if lora and lora.dropout:
            kept += runs * 2 * linear.in_features
        if lora and lora.dora:
            kept += runs * out_features
    for module in block.children():
        if "Norm" in type(module).__name__:
            kept += _FLOAT32_IN_16_BITS * sum(own.numel() for own in module.parameters())
    for module in block.modules():
        if isinstance(module, nn.Conv1d):
            kept += _FLOAT32_IN_16_BITS * _SCAN_COPIES * module.in_channels
    return BlockCost(round(multiply_adds), kept_split=kept)
