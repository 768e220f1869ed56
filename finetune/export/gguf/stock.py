"""Describes the families of the transformers backbone to llama.cpp.

The `gguf` package knows most of their tensors' names. A family adds what that leaves open.
"""

from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from finetune.export.gguf.description import Architecture, cannot_express
from finetune.weights.tensors import Lazy, Tensors
from finetune.weights.transformers_model import TransformersModel, in_transformers, reshaped

_UNROTATED = 1e30  # a frequency that is divided by this rotates nothing


class _StockArchitecture(Architecture):
    activation: tuple[str, str] = ("hidden_act", "silu")  # the key, and what llama.cpp applies
    extra_names: dict[str, str] = {}  # by a name's ending, where the package's name map has none

    def __init__(self, base: TransformersModel) -> None:
        self.base = base
        self.config: dict[str, Any] = base.text_settings
        self.layers: int = self.config["num_hidden_layers"]
        self.context_length = self.config["max_position_embeddings"]
        key, activation = self.activation
        if self.config[key] != activation:
            raise cannot_express(self.config["model_type"], "activation")
        if feature := self.unsupported():
            raise cannot_express(self.config["model_type"], feature)

    def unsupported(self) -> str | None:
        """Returns what llama.cpp would compute differently for this model, if anything."""
        raise NotImplementedError

    def converted(self, name: str, lazy: Lazy) -> Tensors:
        """Returns what one of transformers' tensors becomes, still under transformers' names."""
        return {name: lazy}

    def file_tensors(self, tensors: Tensors) -> Tensors:
        (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        name_map = gguf.get_tensor_name_map(kind, self.layers)
        in_file = {}
        for full_name, tensor in in_transformers(self.base.backbone.forms, tensors).items():
            text_name = full_name.replace(".language_model.", ".")
            for name, lazy in self.converted(text_name, tensor).items():
                in_file[self._name_in_file(name, name_map)] = lazy
        return in_file

    def _name_in_file(self, name: str, name_map: Any) -> str:
        for ending, theirs in self.extra_names.items():
            if name.endswith(ending):
                layer = name.split(".")[2]
                return f"blk.{layer}.{theirs}"
        if not name.endswith((".weight", ".bias")):
            name += ".weight"
        known = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        if known is None:
            raise cannot_express(self.config["model_type"], f"tensor {name}")
        return known

    def _add_sizes(self, writer: Any, head_dim: int) -> None:
        config = self.config
        writer.add_context_length(self.context_length)
        writer.add_embedding_length(config["hidden_size"])
        writer.add_block_count(self.layers)
        writer.add_head_count(config["num_attention_heads"])
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    def _layers_of(self, kind: str) -> list[bool]:
        return [layer_type == kind for layer_type in self.config["layer_types"]]

    def _period_of_full_attention(self) -> int | None:
        """Returns N if every Nth layer has full attention, and no other does."""
        full = self._layers_of("full_attention")
        period = full.index(True) + 1 if any(full) else self.layers + 1
        is_regular = full == [(layer + 1) % period == 0 for layer in range(self.layers)]
        return period if is_regular else None


def _add_yarn(writer: Any, rope: dict[str, Any]) -> None:
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _has_plain_rope_or_yarn(rope: dict[str, Any]) -> bool:
    has_usual_turns = (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) == (32, 1)
    has_custom_amplitude = rope.get("attention_factor") or rope.get("mscale")
    return rope["rope_type"] in ("default", "yarn") and has_usual_turns and not has_custom_amplitude


def _split_gate_up(name: str, gate_up: Lazy, gate: slice, up: slice) -> Tensors:
    """Splits the second axis, which has the outputs of every expert's gate and up projections."""
    return {
        name.replace("gate_up_proj", "gate_proj"): reshaped(gate_up, lambda both: both[:, gate]),
        name.replace("gate_up_proj", "up_proj"): reshaped(gate_up, lambda both: both[:, up]),
    }


class Qwen35(_StockArchitecture):
    name = "qwen35"
    extra_names = {".A_log": "ssm_a", ".dt_bias": "ssm_dt.bias"}

    def unsupported(self) -> str | None:
        config = self.config
        if config["attention_bias"]:
            return "biases"
        if config["linear_key_head_dim"] != config["linear_value_head_dim"]:
            return "unequal widths of keys and values"
        if not _has_plain_rope_or_yarn(config["rope_parameters"]):
            return "RoPE scaling"
        if self._period_of_full_attention() is None:
            return "pattern of layers"
        return None

    def add_settings(self, writer: Any) -> None:
        config = self.config
        rope = config["rope_parameters"]
        self._add_sizes(writer, config["head_dim"])
        self._add_feed_forward(writer)
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([*rope.get("mrope_section", [11, 11, 10]), 0])
        _add_yarn(writer, rope)
        value_heads = config["linear_num_value_heads"]
        writer.add_full_attention_interval(self._period_of_full_attention())
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(value_heads)
        writer.add_ssm_inner_size(value_heads * config["linear_value_head_dim"])

    def _add_feed_forward(self, writer: Any) -> None:
        writer.add_feed_forward_length(self.config["intermediate_size"])

    def converted(self, name: str, lazy: Lazy) -> Tensors:
        if ".linear_attn." in name:
            return {name: self._linear_attention(name.partition(".linear_attn.")[2], lazy)}
        if name.endswith("norm.weight"):  # llama.cpp does not add the 1
            return {name: lazy.to(torch.float32).map(lambda gain: gain + 1)}
        return {name: lazy}

    def _linear_attention(self, part: str, lazy: Lazy) -> Lazy:
        head_dim = self.config["linear_value_head_dim"]
        if part == "norm.weight":
            return lazy
        if part == "A_log":
            lazy = lazy.to(torch.float32).map(lambda log: -log.exp())
        if part == "conv1d.weight":
            lazy = reshaped(lazy, lambda kernel: kernel.squeeze(1))
        if part in ("A_log", "dt_bias", "in_proj_a.weight", "in_proj_b.weight"):
            head_dim = 1
        axis = 1 if part == "out_proj.weight" else 0
        return lazy.map(partial(self._with_value_heads_tiled, axis, head_dim))

    def _with_value_heads_tiled(self, axis: int, head_dim: int, tensor: Tensor) -> Tensor:
        """Reorders the value heads, which come last along `axis`, after any queries and keys.

        transformers has each key head's value heads side by side. llama.cpp has every key head's
        first value head, then every second one, and so on.
        """
        order = torch.arange(tensor.shape[axis])
        start = len(order) - self.config["linear_num_value_heads"] * head_dim
        by_key_head = order[start:].view(self.config["linear_num_key_heads"], -1, head_dim)
        tiled = torch.cat([order[:start], by_key_head.transpose(0, 1).flatten()])
        return tensor.index_select(axis, tiled)


class Qwen35Moe(Qwen35):
    name = "qwen35moe"

    def _add_feed_forward(self, writer: Any) -> None:
        config = self.config
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])

    def converted(self, name: str, lazy: Lazy) -> Tensors:
        if name.endswith("experts.gate_up_proj"):
            width = self.config["moe_intermediate_size"]
            return _split_gate_up(name, lazy, slice(None, width), slice(width, None))
        if name.endswith("shared_expert_gate.weight"):
            return {name: reshaped(lazy, torch.flatten)}
        return super().converted(name, lazy)


class Gemma4(_StockArchitecture):
    name = "gemma4"
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    extra_names = {
        ".router.scale": "ffn_gate_inp.scale",
        ".router.per_expert_scale": "ffn_down_exps.scale",
    }

    def _by_layer(self, key: str) -> list[int]:
        overrides = self.config.get("per_layer_config") or {}
        stated = {int(layer): values[key] for layer, values in overrides.items() if key in values}
        return [stated.get(layer, self.config[key]) for layer in range(self.layers)]

    def _head_dims(self, kind: str) -> set[int]:
        pairs = zip(self._by_layer("head_dim"), self._layers_of(kind), strict=True)
        return {head_dim for head_dim, is_of_kind in pairs if is_of_kind}

    def unsupported(self) -> str | None:
        config = self.config
        kinds = config["layer_types"]
        rope = config["rope_parameters"]
        if config["attention_bias"]:
            return "biases"
        if any(len(self._head_dims(kind)) != 1 for kind in ("sliding_attention", "full_attention")):
            return "pattern of layers"
        # Layers without keys of their own read those of the last two that have them.
        shared = config["num_kv_shared_layers"]
        if shared and kinds[:-shared][-2:] != ["sliding_attention", "full_attention"]:
            return "pattern of shared keys"
        is_proportional = rope["full_attention"]["rope_type"] == "proportional"
        is_stretched = rope["full_attention"].get("factor", 1) != 1
        is_window_scaled = rope["sliding_attention"]["rope_type"] != "default"
        if not is_proportional or is_stretched or is_window_scaled:
            return "RoPE scaling"
        return None

    def add_settings(self, writer: Any) -> None:
        config = self.config
        rope = config["rope_parameters"]
        (head_dim,) = self._head_dims("full_attention")
        (window_head_dim,) = self._head_dims("sliding_attention")
        shared = config["num_kv_shared_layers"]
        width = config["intermediate_size"]
        width_where_shared = 2 * width if config["use_double_wide_mlp"] else width
        self._add_sizes(writer, head_dim)
        writer.add_feed_forward_length(
            [width] * (self.layers - shared) + [width_where_shared] * shared
        )
        writer.add_head_count_kv(self._by_layer("num_key_value_heads"))
        writer.add_shared_kv_layers(shared)
        writer.add_embedding_length_per_layer_input(config.get("hidden_size_per_layer_input") or 0)
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern(self._layers_of("sliding_attention"))
        writer.add_key_length_swa(window_head_dim)
        writer.add_value_length_swa(window_head_dim)
        writer.add_rope_dimension_count(head_dim)
        writer.add_rope_dimension_count_swa(window_head_dim)
        writer.add_rope_freq_base(rope["full_attention"]["rope_theta"])
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"] or 0)
        if config.get("enable_moe_block"):
            writer.add_expert_count(config["num_experts"])
            writer.add_expert_used_count(config["top_k_experts"])
            writer.add_expert_feed_forward_length(config["moe_intermediate_size"])

    def file_tensors(self, tensors: Tensors) -> Tensors:
        """Adds rope_freqs, whose divisors let full attention rotate only part of each head."""
        (head_dim,) = self._head_dims("full_attention")
        share = self.config["rope_parameters"]["full_attention"].get("partial_rotary_factor", 1)
        divisors = torch.full((head_dim // 2,), _UNROTATED)
        divisors[: int(share * head_dim // 2)] = 1
        return super().file_tensors(tensors) | {"rope_freqs.weight": Lazy.of(divisors)}


class GptOss(_StockArchitecture):
    name = "gpt-oss"

    def unsupported(self) -> str | None:
        config = self.config
        if (config["swiglu_alpha"], config["swiglu_limit"]) != (1.702, 7.0):
            return "activation"
        if not config["attention_bias"]:
            return "lack of biases"
        if config["tie_word_embeddings"]:
            return "tied head"
        if self._period_of_full_attention() != 2:
            return "pattern of sliding windows"
        if not _has_plain_rope_or_yarn(config["rope_parameters"]):
            return "RoPE scaling"
        return None

    def add_settings(self, writer: Any) -> None:
        config = self.config
        self._add_sizes(writer, config["head_dim"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_sliding_window(config["sliding_window"])
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["intermediate_size"])
        writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
        _add_yarn(writer, config["rope_parameters"])

    def converted(self, name: str, lazy: Lazy) -> Tensors:
        if ".experts." not in name:
            return {name: lazy}
        if name.endswith("_bias"):
            name = name.removesuffix("_bias") + ".bias"
        else:  # transformers has a row for each input
            lazy = reshaped(lazy, lambda experts: experts.mT)
        if "gate_up_proj" in name:
            return _split_gate_up(name, lazy, slice(0, None, 2), slice(1, None, 2))
        return {name: lazy}


# By the model_type of the language model.
ARCHITECTURES: dict[str, type[_StockArchitecture]] = {
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "gpt_oss": GptOss,
}
