"""A transformers model behind the backbone seam."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from model.backbone import MINIATURE_VOCABULARY, AttentionShape, Backbone, BlockCost, BuildOptions
from model.hf import routers, scan_check, scans, shrinking, stock
from model.hf.findings import FOREST, Findings, is_listed_expert
from model.hf.layers import Form
from model.hf.network import HfNetwork
from model.hf.shrinking import CHOSEN_EXPERTS, EXPERT_COUNT
from model.layers.balance import BalancingLoss, Counted
from model.layers.experts import Experts, routed_experts
from model.layers.linear import projections
from model.lora import ALL_LINEAR, LoraArgs, module_of, weight_name
from model.parameters import ParameterInfo, Role, describe

_QUERY = ("wq", "q_proj")
_KEY = ("wk", "k_proj")
_VALUE = ("wv", "v_proj")
_OUTPUT = ("wo", "o_proj")
_GATE = ("w1", "gate_proj")
_DOWN = ("w2", "down_proj")
_UP = ("w3", "up_proj")
_ROLES = (_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _DOWN, _UP)

# By the end of a module's name, what it does. One that does several things takes all their names.
_MEANINGS = {
    **{name: (role,) for role in _ROLES for name in role},
    **dict.fromkeys(("qkv_proj", "query_key_value", "c_attn", "Wqkv"), (_QUERY, _KEY, _VALUE)),
    **dict.fromkeys(("q_a_proj", "q_b_proj"), (_QUERY,)),
    **dict.fromkeys(("kv_a_proj_with_mqa", "kv_b_proj"), (_KEY, _VALUE)),
    **dict.fromkeys(("self_attn.out_proj", "attn.out_proj", "attn.c_proj", "dense"), (_OUTPUT,)),
    "gate_up_proj": (_GATE, _UP),
    **dict.fromkeys(("c_fc", "fc1", "dense_h_to_4h"), (_GATE,)),
    **dict.fromkeys(("mlp.c_proj", "fc2", "dense_4h_to_h"), (_DOWN,)),
}
# PEFT loads no adapter for out_proj in these types of model.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_LLAMA_LIKE = re.compile(r".*\.layers\.(\d+)\.(self_attn|mlp)\.(\w+_proj)(\.lora\..*)")
_TRAINING_ONLY = re.compile(r"dropout|pdrop|layerdrop|jitter")

_FLOAT32_IN_16_BITS = 2  # transformers' norms and scans save float32, and costs count 16-bit values
_EXPERT_COPIES = 2  # of an expert's hidden values. Measured: its gate saves about as many again.
_SCAN_COPIES = 12  # of a scan's input, which its plain PyTorch form saves
_RESCAN_COPIES = 20  # the same in the backward pass, with its padding and repeated tokens
_STATE_WIDTH = ("head_k_dim", "ssm_state_size", "head_dim")  # a state's values for each channel
_CONVOLUTION_COPIES = 2  # its result, before and after the activation
_DECAY_BY_HEAD = "A_log"  # a parameter of every delta rule and Mamba 2
_MINIATURE_BLOCKS = 8


def _ends_with(module: str, name: str) -> bool:
    """Returns whether a target name matches the module, as PEFT matches."""
    return module == name or module.endswith(f".{name}")


def _roles(module: str) -> tuple[tuple[str, str], ...]:
    for name, roles in _MEANINGS.items():
        if _ends_with(module, name):
            return roles
    return ()


def _is_chosen(module: str, names: Collection[str]) -> bool:
    if ALL_LINEAR in names or any(_ends_with(module, name) for name in names):
        return True
    roles = _roles(module)
    return bool(roles) and all(set(role) & set(names) for role in roles)


def _has_effect(name: str, chosen: Collection[str]) -> bool:
    for module in chosen:
        if _ends_with(module, name) or any(name in role for role in _roles(module)):
            return True
    return name == ALL_LINEAR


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
        is_recurrent = name.endswith(("DeltaAttention", "LinearAttention"))
        if is_recurrent or not name.endswith(("Attention", "MLA")):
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
    block: nn.Module,
    settings: dict[str, Any],
    dim: int,
    lora: LoraArgs | None,
    static_shapes: bool,
    recomputes_scans: bool,
) -> BlockCost:
    """Estimates what a token costs in the block. `settings` are the language model's."""
    chosen = _setting(settings, CHOSEN_EXPERTS)
    multiply_adds = 0.0
    kept = 0.0
    by_experts = 0.0
    have_input = set()  # the modules whose input is counted
    for name, linear in projections(block).items():
        assert linear.projection
        owner = name.rpartition(".")[0]
        experts = linear.projection.experts
        out_features = linear.out_features // experts
        runs = 1.0  # for a token
        if experts > 1:
            # A module that routes by itself may give every token to every expert.
            is_ours = isinstance(block.get_submodule(owner), Experts)
            runs = min(chosen, experts) if is_ours and not static_shapes else experts
        elif is_listed_expert(name):
            runs = chosen / _setting(settings, EXPERT_COUNT)
        multiply_adds += runs * linear.in_features * out_features
        # Its input, and about its output again in whatever follows.
        saved: float = linear.in_features + out_features
        if experts > 1:
            saved = dim + _EXPERT_COPIES * (saved - dim)
        elif linear.in_features == dim:  # a module's projections share that input
            saved -= dim if owner in have_input else 0
            have_input.add(owner)
        elif out_features == dim and not is_listed_expert(name):  # it is only added to the residual
            saved -= dim
        saved *= runs
        if lora and lora.dropout:
            saved += runs * 2 * linear.in_features
        if lora and lora.dora:
            saved += runs * out_features
        kept += saved
        by_experts += saved if experts > 1 else 0
    for module in block.children():
        if "Norm" in type(module).__name__:
            kept += _FLOAT32_IN_16_BITS * sum(each.numel() for each in module.parameters())
    channels = 0
    state = 0
    scanned = 0
    for mixer in block.modules():
        for module in mixer.children():
            if isinstance(module, nn.Conv1d):
                channels += module.in_channels
                state += module.in_channels * module.kernel_size[0]
                values = _first(("value_dim", "intermediate_size"), mixer) or module.in_channels
                state += values * (_first(_STATE_WIDTH, mixer) or 0)
                scanned += 2 * module.in_channels
                if hasattr(mixer, _DECAY_BY_HEAD):  # a scan takes the convolution's output
                    scanned += module.in_channels + values
    routed = chosen if by_experts else 0
    cost = BlockCost(round(multiply_adds), kept, routed=routed, saved_by_experts=by_experts)
    if not recomputes_scans:
        kept += _FLOAT32_IN_16_BITS * _SCAN_COPIES * channels
        return replace(cost, saved_sharded=kept)
    kept += _CONVOLUTION_COPIES * channels
    temporary = _RESCAN_COPIES * channels
    return replace(cost, saved_sharded=kept, temporary=temporary, state=state, scanned=scanned)


class HfBackbone(Backbone):
    def __init__(
        self,
        settings: stock.Settings,
        findings: Findings,
        first_blocks: int | None = None,
        has_tower: bool = False,
    ) -> None:
        self.has_tower = has_tower
        self.settings = settings
        self.first_blocks = first_blocks
        self._take(findings)
        model, head = self._network.parts
        self.vocab_size, self.dim = head.output_embedding.weight.shape
        self.n_layers = len(self._network.block_names)
        self.has_scans = self._network.has_scans
        self.logit_softcap = self._network.after_head.softcap
        self.max_positions = self._network.max_positions
        self.head_name = weight_name(stock.name_of(model, head))
        self.uses_every_adapter = not any(map(is_listed_expert, projections(self._network)))

    def _take(self, findings: Findings) -> None:
        self.findings = findings
        self.shares_prefixes = findings.sharing == "trees"
        self.keeps_trunks = self.shares_prefixes and findings.keeps_trunks
        self.packs_samples = findings.sharing != "samples"
        self.uses_our_attention = findings.attention == FOREST
        self.blocks_are_independent = findings.blocks_are_independent
        self.keeps_scores = findings.attention == "eager"
        self.caches = findings.caches
        self.chunks_head = findings.chunks_head

    def run_as(self, findings: Findings) -> "HfBackbone":
        """Returns the same backbone with other findings, without building its modules again."""
        other = object.__new__(HfBackbone)
        vars(other).update(vars(self))
        other._take(findings)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without its modules, for rank 0 to send."""
        return HfBackbone, (self.settings, self.findings, self.first_blocks, self.has_tower)

    def build(self, dtype: torch.dtype, options: BuildOptions) -> HfNetwork:
        count = options.first_blocks
        if count and count < self.n_layers:
            # A shallower config is quicker to build, and serves if it has the same parameters.
            with suppress(Exception):  # whatever a model raises of a depth that doesn't suit it
                settings = shrinking.with_layers(self.settings, self.n_layers, range(count))
                network = HfNetwork(settings, self.findings, dtype, options, count, self.has_tower)
                shapes = {name: tuple(each.shape) for name, each in network.named_parameters()}
                if shapes == self._shapes_up_to(count):
                    return network
        count = count or self.first_blocks
        return HfNetwork(self.settings, self.findings, dtype, options, count, self.has_tower)

    def _shapes_up_to(self, blocks: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the parameters of the ends, and of the first blocks."""
        return {
            name: info.shape
            for name, info in self.parameters.items()
            if info.role is not Role.BUFFER and (info.layer or 0) < blocks
        }

    @cached_property
    def _network(self) -> HfNetwork:
        with torch.device("meta"):
            return self.build(torch.float32, BuildOptions(runs=False))

    @cached_property
    def parameters(self) -> dict[str, ParameterInfo]:
        return describe(self._network, self._network.blocks())

    @cached_property
    def tables(self) -> list[str]:
        return sorted(super().tables, key=lambda name: name == self.head_name)

    @property
    def forms(self) -> dict[str, Form]:
        return self._network.forms

    @property
    def axes(self) -> tuple[str, ...]:  # type: ignore[override]
        context = () if self.findings.context_fault else ("context",)
        return (*context, "expert") if self.routed_counts else context

    def axis_obstacle(self, axis: str) -> str | None:
        if axis == "context" and (fault := self.findings.context_fault):
            return f"this model has no parallel.context, since {fault}"
        return super().axis_obstacle(axis)

    def split_obstacle(self, tensor: int, context: int, copies_key_heads: bool) -> str | None:
        for count, what in self._split_by_context if context > 1 else ():
            if count % context:
                return f"parallel.context must divide the {count} {what}"
        return None

    @cached_property
    def _split_by_context(self) -> list[tuple[int, str]]:
        """The sizes that context ranks divide between them. Key heads are repeated instead."""
        sizes = [(shape.n_heads, "heads") for shape in self._attention_shapes if shape]
        for block in self._network.blocks().values():
            for module in block.modules():
                if isinstance(module, nn.Conv1d):
                    sizes.append((module.in_channels, "channels of its convolutions"))
                elif hasattr(module, _DECAY_BY_HEAD):
                    heads = getattr(module, _DECAY_BY_HEAD).numel()
                    sizes.append((heads, "heads of its recurrent layers"))
        return list(dict.fromkeys(sizes))

    @cached_property
    def routed_counts(self) -> set[int]:
        """Is empty unless every block's experts take our routing, and share no parameter."""
        layers = routed_experts(self._network)
        has_norm = any(experts.has_post_expert_norm for experts in layers)
        if has_norm or len(layers) < len(self.stacks()):
            return set()
        return {experts.expert_count for experts in layers}

    @property
    def expert_layers(self) -> list[tuple[int, int]]:
        return [
            (layer, module.expert_count)
            for layer, block in self._network.blocks().items()
            for module in block.modules()
            if isinstance(module, Counted)
        ]

    @cached_property
    def balancing_loss(self) -> BalancingLoss | None:
        return routers.balancing_loss(self._network.parts[0])

    # Sizes

    @cached_property
    def _attention_shapes(self) -> list[AttentionShape | None]:
        config = self._network.parts[0].config.get_text_config()
        blocks = self._network.blocks().values()
        return [attention_shape(block, config, self.dim) for block in blocks]

    def attention_shape(self, layer: int) -> AttentionShape | None:
        return self._attention_shapes[layer]

    def block_cost(self, layer: int, lora: LoraArgs | None, static_shapes: bool) -> BlockCost:
        block = self._network.get_submodule(self._network.block_names[layer])
        settings = shrinking.text_settings(self.settings)
        recomputes_scans = self.has_scans and not static_shapes
        return block_cost(block, settings, self.dim, lora, static_shapes, recomputes_scans)

    def miniature(self) -> "HfBackbone":
        """Keeps the blocks' real widths, and their indices, which tell a model their kinds."""
        # The first block compiles apart, since its input needs no gradient.
        model = stock.language_model(self.settings, torch.float32, first_blocks=self.first_blocks)
        needed = stock.blocks_for_every_kind(model, stock.kinds_of_blocks(model))
        count = min(max(needed, 2), _MINIATURE_BLOCKS)
        settings = shrinking.with_every_expert_chosen(self.settings, MINIATURE_VOCABULARY)
        return HfBackbone(settings, self.findings, first_blocks=count)

    @property
    def cached_length(self) -> float:
        return min(super().cached_length, shrinking.exact_length(self.settings) or math.inf)

    def for_length(self, seq_len: int) -> "HfBackbone":
        limit = shrinking.exact_length(self.settings)
        if limit is None or seq_len <= limit or not self.packs_samples:
            return self
        reason = (
            f"past {limit:,} tokens its RoPE changes with the longest sample of a micro-batch, "
            "which a seq_len up to that avoids"
        )
        findings = replace(
            self.findings, sharing="samples", reason=reason, static_shapes=False, caches=False
        )
        return self.run_as(findings)

    # Adapters

    def is_of_tower(self, name: str) -> bool:
        return self._network.is_of_tower(name)

    @cached_property
    def tower_kinds(self) -> list[str]:
        return [
            kind for kind in map(module_of, self.projections) if self._network.is_of_tower(kind)
        ]

    @cached_property
    def kinds(self) -> list[str]:
        """The kinds of the language model's projections, which lora.targets chooses from."""
        return [kind for kind in map(module_of, self.projections) if kind not in self.tower_kinds]

    @property
    def target_names(self) -> list[str]:
        names = [kind.rpartition(".")[2] for kind in self.kinds]
        return list(dict.fromkeys([*names, ALL_LINEAR]))

    def knows_target(self, name: str) -> bool:
        is_common = name == ALL_LINEAR or any(name in role for role in _ROLES)
        return is_common or any(_ends_with(kind, name) for kind in self.kinds)

    def _peft_obstacle(self, kind: str, lora: LoraArgs) -> str | None:
        if self.settings["model_type"] in _MAMBA_TYPES and _ends_with(kind, "out_proj"):
            return "PEFT loads no adapter for it in this type of model"
        if lora.dora and self.forms[weight_name(kind)].experts:
            return "PEFT has no DoRA for fused experts"
        return None

    def adapted_kinds(self, lora: LoraArgs) -> set[str]:
        names = lora.targets or (ALL_LINEAR,)
        chosen = [kind for kind in self.kinds if _is_chosen(kind, names)]
        adapted = {kind for kind in chosen if not self._peft_obstacle(kind, lora)}
        return adapted.union(self.tower_kinds if lora.vision else ())

    def seed_name(self, adapter: str) -> str:
        """Returns the native backbone's name, so that either backbone gives the same losses."""
        match = _LLAMA_LIKE.fullmatch(adapter)
        if not match or self._network.is_of_tower(adapter):
            return adapter
        layer, section, projection, part = match.groups()
        short = {theirs: ours for ours, theirs in _ROLES}.get(projection, projection)
        section = "attention" if section == "self_attn" else "feed_forward"
        return f"layers.{layer}.{section}.{short}{part}"

    # What it refuses, and what it has to say

    def feature_obstacle(self, lora: LoraArgs | None, static_shapes: bool) -> str | None:
        if static_shapes and not self.findings.static_shapes:
            reason = self.findings.reason or "it is not exact with them"
            return (
                f"static_shapes, which Neuron always has, does not work with this model: {reason}. "
                "Train it without, on a CPU or a GPU."
            )
        if lora is None:
            if not self.uses_every_adapter:
                return (
                    "lora.enable: false does not work with this model, whose experts are modules "
                    "that a rank's tokens may miss. Use LoRA."
                )
            return None
        for name in lora.targets or ():
            named = [kind for kind in self.kinds if _ends_with(kind, name)]
            obstacles = [self._peft_obstacle(kind, lora) for kind in named]
            if obstacles and all(obstacles):
                return f"lora.targets names {name}, but {obstacles[0]}. Remove it."
        if not self.adapted_kinds(replace(lora, vision=False)):
            return (
                f"lora.targets names only {' '.join(lora.targets or ())}, which this model does "
                f"not have. Choose from {' '.join(self.target_names)}."
            )
        return None

    def remarks(self, lora: LoraArgs | None) -> list[str]:
        remarks = []
        if not self.packs_samples:
            remarks.append(
                f"Each sample runs alone, which is exact but slower: {self.findings.reason}."
            )
        elif not self.shares_prefixes:
            remarks.append(f"Samples are packed, but share no prefixes: {self.findings.reason}.")
        if not self.chunks_head:
            remarks.append(
                "The model's own head forms all of a micro-batch's logits, which takes more memory."
            )
        text = shrinking.text_settings(self.settings)
        if unused := [key for key, value in text.items() if value and _TRAINING_ONLY.search(key)]:
            remarks.append(
                f"config.json sets {', '.join(unused)}, which only acts in training "
                "and is not applied here."
            )
        if lora is None:
            return remarks
        lora = replace(lora, vision=False)
        adapted = self.adapted_kinds(lora)
        if idle := [name for name in lora.targets or () if not _has_effect(name, adapted)]:
            remarks.append(
                f"lora.targets: {' '.join(idle)} adapts nothing here. "
                f"This model has {' '.join(self.target_names)}."
            )
        if self.adapted_kinds(replace(lora, dora=False)) - adapted:
            remarks.append("The routed experts stay frozen, since PEFT has no DoRA for them.")
        return remarks

    def scan_packages(self) -> dict[str, str]:
        return scans.tuned_packages(self._network)

    def drop_wrong_kernels(self, place: torch.device, dtype: torch.dtype) -> list[str]:
        if not self.uses_our_attention:
            return []  # they then run as they do for everyone
        with stock.quietly():
            return scan_check.drop_wrong_scans(self._network, place, dtype)

    def stacks(self) -> dict[str, list[str]]:
        """Returns each module of fused experts, with its projections in transformers' order."""
        stacks: dict[str, list[str]] = {}
        for name, form in self.forms.items():
            if form.experts:
                stacks.setdefault(form.name.rpartition(".")[0], []).append(module_of(name))
        return stacks
