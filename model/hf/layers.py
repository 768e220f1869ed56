"""Our layers in the forms that transformers' modules call, and how they take those modules' places.

A module is taken for a copy of Llama's only if its forward has the very same code.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from model.hf.experts import HfExperts, fused_matrices, show_merged_matrices, takes_our_routing
from model.hf.findings import FOREST, Findings, pattern
from model.hf.stock import Unsupported, blocks_of, name_of
from model.kernels.log_probs import VocabularyShare
from model.layers.experts import StackedLinear
from model.layers.gate import gated
from model.layers.linear import Linear, Projection
from model.layers.norm import rms_norm
from model.layers.table import Table
from model.lora import weight_name


@dataclass(frozen=True)
class Form:
    """How transformers holds a matrix that we hold as (out, in), or (experts x out, in)."""

    name: str
    experts: int | None = None
    transposed: bool = False

    def to_ours(self, tensor: Tensor) -> Tensor:
        if self.transposed:
            tensor = tensor.mT
        return tensor.flatten(0, -2)

    def to_stock(self, tensor: Tensor) -> Tensor:
        if self.experts:
            tensor = tensor.unflatten(0, (self.experts, -1))
        return tensor.mT if self.transposed else tensor


@cache
def _subclass(name: str, *bases: type) -> type:
    """Returns the same class for the same bases, so that blocks share their compiled code."""
    return type(name, bases, {})


class BatchedLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class _Embedding(Table, nn.Embedding):  # type: ignore[misc]
    arithmetic: torch.dtype

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return Table.forward(self, tokens).to(self.arithmetic)


def make_a_table(embedding: Any, dtype: torch.dtype) -> None:
    """In place. A subclass keeps its own forward, such as Gemma's scaling, around our lookup."""
    kind: type = type(embedding)
    if kind is nn.Embedding:
        embedding.__class__ = _Embedding
    else:
        embedding.__class__ = _subclass(kind.__name__, kind, _Embedding)
    embedding.rows = None
    embedding.share = VocabularyShare(len(embedding.weight))
    embedding.arithmetic = dtype


class HeadStandIn(nn.Module):
    """Takes the head's place, and sees only the tokens that predict a target.

    Where the head is chunked, it keeps their hidden states for that and computes nothing. Whatever
    the model does before its head is then its own doing.
    """

    def __init__(self, stock: nn.Linear, tied_to: Table | None, chunked: bool) -> None:
        nn.Module.__init__(self)
        self.chunked = chunked
        self.bias = stock.bias
        self.tied_to = (tied_to,)  # in a tuple, so that it doesn't become a second child
        self.target_index: Tensor | None = None
        self.hidden: Tensor | None = None

    @property
    def table(self) -> Table:
        (table,) = self.tied_to
        assert table is not None
        return table

    def forward(self, hidden: Tensor) -> Tensor:
        assert self.target_index is not None
        hidden = hidden.index_select(-2, self.target_index)
        if self.chunked:
            self.hidden = hidden[0]
            return hidden.new_zeros(1, 1, 1)
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        return F.linear(hidden, self.table.as_head().matrix(hidden.dtype), bias)


class TiedHead(HeadStandIn):
    @property
    def weight(self) -> Tensor:
        return self.table.weight


class UntiedHead(HeadStandIn, Table):
    def __init__(self, stock: Any, chunked: bool) -> None:
        super().__init__(stock, None, chunked)
        self.weight = stock.weight
        self.rows = None
        self.share = VocabularyShare(len(stock.weight))

    @property
    def table(self) -> Table:
        return self


def _has_forward_of(module: nn.Module, original: Any) -> bool:
    def essence(kind: Any) -> tuple[Any, ...]:
        code = kind.forward.__code__
        return code.co_code, code.co_names, code.co_consts

    return hasattr(type(module).forward, "__code__") and essence(type(module)) == essence(original)


class _Norm:
    def forward(self: Any, x: Tensor) -> Tensor:
        out = rms_norm(x, self.weight.float(), self.variance_epsilon)
        return out.to(torch.promote_types(x.dtype, self.weight.dtype))


class _FeedForward:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), "silu"))


def _switches_hub_kernels(stock: Any) -> bool:
    """The `kernels` package wraps such a forward, where it is installed."""
    code = getattr(stock.forward, "__code__", None)
    return code is not None and "_kernel_funcs" in code.co_names


@cache
def _without_the_switch(stock: Any) -> type:
    """It sets a global, which a recomputed graph may not do. We load no kernel from the hub."""
    return type(stock.__name__, (stock,), {"forward": stock.forward.__wrapped__})


def make_leaner(model: nn.Module) -> None:
    silu = (nn.SiLU, type(ACT2FN["silu"]))
    for module in model.modules():
        stock: type = type(module)
        if _has_forward_of(module, LlamaRMSNorm):
            module.__class__ = _subclass(stock.__name__, _Norm, stock)
        elif _has_forward_of(module, LlamaMLP) and type(module.act_fn) in silu:
            module.__class__ = _subclass(stock.__name__, _FeedForward, stock)
        elif _switches_hub_kernels(stock):
            module.__class__ = _without_the_switch(stock)


def loaded_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """What `from_pretrained` would give each tensor. It keeps some in float32."""
    kept_wide = [re.compile(glob.replace("*", ".*")) for glob in model._get_dtype_plan(dtype)]
    dtypes = {}
    for name, tensor in model.state_dict().items():
        is_wide = tensor.is_floating_point() and any(rule.search(name) for rule in kept_wide)
        dtypes[name] = torch.float32 if is_wide else tensor.dtype
    return dtypes


def _is_router(block: nn.Module, name: str) -> bool:
    steps = name.split(".")
    for depth, step in enumerate(steps):
        parent = block.get_submodule(".".join(steps[:depth]))
        has_experts = any("expert" in child for child, _ in parent.named_children())
        if "router" in step or (has_experts and step.endswith(("gate", "expert_gate"))):
            return True
    return False


def convert_blocks(
    model: nn.Module, findings: Findings, dtype: torch.dtype, static_shapes: bool
) -> dict[str, Form]:
    """Returns the form of each projection's weight, by our name for it."""
    forms = {}
    for block_name, block in blocks_of(model).items():
        for inner, module in list(block.named_modules()):
            name = f"{block_name}.{inner}"
            is_linear = isinstance(module, nn.Linear | Conv1D) and pattern(name) in findings.linears
            if is_linear and not _is_router(block, inner):
                projection = Projection(name, quantizes=pattern(name) not in findings.read)
                model.set_submodule(name, _linear_for(module, projection))
                forms[weight_name(name)] = Form(
                    weight_name(name), transposed=isinstance(module, Conv1D)
                )
            elif fused_matrices(module):
                forms |= _convert_experts(name, module, dtype, static_shapes)
    return forms


def _linear_for(stock: Any, projection: Projection) -> BatchedLinear:
    out_features, in_features = stock.weight.shape
    if isinstance(stock, Conv1D):
        in_features, out_features = stock.weight.shape
    return BatchedLinear(in_features, out_features, stock.bias is not None, projection)


def _convert_experts(
    name: str, module: Any, dtype: torch.dtype, static_shapes: bool
) -> dict[str, Form]:
    forms = {}
    transposed = takes_our_routing(module) and module.is_transposed
    for attribute, fused in fused_matrices(module).items():
        experts, out_features, in_features = (fused.mT if transposed else fused).shape
        stock_name = f"{name}.{attribute}"
        projection = Projection(stock_name, experts=experts)
        delattr(module, attribute)
        setattr(module, attribute, StackedLinear(in_features, out_features, projection))
        forms[weight_name(stock_name)] = Form(stock_name, experts, transposed)
    if takes_our_routing(module):
        module.config._experts_implementation = FOREST
        stock: type = type(module)
        module.__class__ = _subclass(stock.__name__, stock, HfExperts)
        module.set_routing(experts, static_shapes)
    else:
        show_merged_matrices(module, dtype)
    return forms


def convert_tables(model: Any, chunks_head: bool, dtype: torch.dtype) -> HeadStandIn:
    embedding = model.get_input_embeddings()
    stock = model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or type(stock) is not nn.Linear:
        raise Unsupported("its embedding or its head is not one table of tokens")
    head: HeadStandIn = UntiedHead(stock, chunks_head)
    make_a_table(embedding, dtype)
    if stock.weight is embedding.weight:
        head = TiedHead(stock, embedding, chunks_head)  # type: ignore[arg-type]
    model.set_submodule(name_of(model, stock), head)
    return head


def refuse_shared_weights(model: Any) -> None:
    """Sharding and merging each take a weight to have one place. A tied head is allowed for."""
    head = weight_name(name_of(model, model.get_output_embeddings()))
    unique = dict(model.named_parameters())
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in unique and name != head:
            raise Unsupported(f"it shares the weight {name} between layers")
