"""The numbers and flags that make one Transformer into any supported family."""

from dataclasses import dataclass
from typing import Literal

from model.layers.gate import Activation
from model.layers.norm import NormKind
from model.layers.rope import Rope


@dataclass(frozen=True)
class ExpertArgs:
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
    experts: ExpertArgs | None = None
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    ffn_bias: bool = False
    qk_norm: bool = False
    norm: NormKind = "rms"
    block: Literal["serial", "sandwich", "parallel", "parallel_one_norm"] = "serial"
    activation: Activation = "silu"
    gated: bool = True
    embedding_scale: float = 1.0
    query_scale: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]

    def rope_of(self, layer: int) -> Rope:
        if self.window_rope and self.window(layer):
            return self.window_rope
        return self.rope

    def experts_of(self, layer: int) -> ExpertArgs | None:
        if self.experts and layer not in self.experts.dense_layers:
            return self.experts
        return None
