"""The numbers and flags that make one Transformer into any supported family."""

from dataclasses import dataclass
from typing import Literal

from model.layers.rope import Rope


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    hidden_dim: int
    renormalize: bool = True
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelArgs:
    dim: int
    n_layers: int
    head_dim: int
    hidden_dim: int
    n_heads: int
    n_kv_heads: int
    norm_eps: float
    vocab_size: int
    rope: Rope
    window_rope: Rope | None = None
    windows: tuple[int | None, ...] = (None,)  # repeats over the layers
    experts: Experts | None = None
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    ffn_bias: bool = False
    qk_norm: bool = False
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    block: Literal["serial", "sandwich", "parallel", "parallel_one_norm"] = "serial"
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gated: bool = True
    embedding_scale: float = 1.0
    query_scale: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]

    def rope_of(self, layer: int) -> Rope:
        return self.window_rope if self.window_rope and self.window(layer) else self.rope

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None
