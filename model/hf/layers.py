"""Our layers in the forms that transformers' modules call, and how they take their places."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from model.hf import routers
from model.hf.experts import HfExperts, fused_matrices, show_merged_matrices, takes_our_routing
from model.hf.findings import FOREST, Findings, pattern
from model.hf.stock import Unsupported, blocks_of, name_of
from model.kernels.log_probs import VocabularyShare
from model.layers.embedding import Embedding
from model.layers.experts import StackedLinear
from model.layers.linear import Linear, Projection
from model.lora import weight_name


@dataclass(frozen=True)
class Form:
    """How transformers holds a matrix that we hold as (out, in), or as (experts x out, in)."""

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


def set_class(module: nn.Module, kind: type) -> None:
    """Gives a module other methods, and keeps its parameters, children and name."""
    module.__class__ = kind


def add_base_class(module: nn.Module, first: type) -> None:
    """Puts the methods of `first` in front of the module's own."""
    stock: type = type(module)
    set_class(module, _subclass(stock.__name__, first, stock))


class BatchedLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class _Embedding(Embedding, nn.Embedding):  # type: ignore[misc]
    arithmetic: torch.dtype

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return Embedding.forward(self, tokens).to(self.arithmetic)


def _convert_embedding(embedding: Any, dtype: torch.dtype) -> None:
    """Converts it in place. A subclass keeps its forward, such as Gemma's scaling, around ours."""
    kind: type = type(embedding)
    if kind is nn.Embedding:
        embedding.__class__ = _Embedding
    else:
        embedding.__class__ = _subclass(kind.__name__, kind, _Embedding)
    embedding.rows = None
    embedding.share = VocabularyShare(len(embedding.weight))
    embedding.arithmetic = dtype


class HeadPlaceholder(nn.Module):
    """Takes the head's place, and sees only the tokens that predict a target.

    Where the head is chunked, it only keeps their hidden states. So the model's own code still does
    whatever comes before its head.
    """

    def __init__(self, stock: nn.Linear, tied_to: Embedding | None, chunked: bool) -> None:
        nn.Module.__init__(self)
        self.chunked = chunked
        self.bias = stock.bias
        self.tied_to = (tied_to,)  # in a tuple, so that it doesn't become a second child
        self.target_index: Tensor | None = None
        self.hidden: Tensor | None = None

    @property
    def output_embedding(self) -> Embedding:
        (embedding,) = self.tied_to
        assert embedding is not None
        return embedding

    def forward(self, hidden: Tensor) -> Tensor:
        assert self.target_index is not None
        hidden = hidden.index_select(-2, self.target_index)
        if self.chunked:
            self.hidden = hidden[0]
            return hidden.new_zeros(1, 1, 1)
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        return F.linear(hidden, self.output_embedding.as_head().matrix(hidden.dtype), bias)


class TiedHead(HeadPlaceholder):
    @property
    def weight(self) -> Tensor:
        return self.output_embedding.weight


class UntiedHead(HeadPlaceholder, Embedding):
    def __init__(self, stock: Any, chunked: bool) -> None:
        super().__init__(stock, None, chunked)
        self.weight = stock.weight
        self.rows = None
        self.share = VocabularyShare(len(stock.weight))

    @property
    def output_embedding(self) -> Embedding:
        return self


def loaded_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Returns the dtype that `from_pretrained` gives each tensor. It keeps some in float32."""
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
    """Puts our layers in the projections' places, and returns each weight's form by our name."""
    forms = {}
    for block_name, block in blocks_of(model).items():
        for inner, module in list(block.named_modules()):
            name = f"{block_name}.{inner}"
            is_linear = isinstance(module, nn.Linear | Conv1D) and pattern(name) in findings.linears
            if is_linear and not _is_router(block, inner):
                projection = Projection(name, quantizes=pattern(name) not in findings.read)
                form = Form(weight_name(name), transposed=isinstance(module, Conv1D))
                out_features, in_features = form.to_ours(module.weight).shape
                has_bias = module.bias is not None
                linear = BatchedLinear(in_features, out_features, has_bias, projection)
                model.set_submodule(name, linear)
                forms[form.name] = form
            elif fused_matrices(module):
                forms |= _convert_experts(name, module, dtype, static_shapes)
    _convert_routers(model)
    return forms


def _convert_routers(model: nn.Module) -> None:
    for module in model.modules():  # or it would compute the loss too, over a micro-batch's padding
        config: Any = getattr(module, "config", None)
        if getattr(config, "output_router_logits", False):
            config.output_router_logits = False
    has_loss = routers.own_loss_function(model) is not None
    router: Any
    for router, index in routers.recorded_routers(model).items():
        if routers.chooses_by_logits(router):
            add_base_class(router, routers.CountingRouter)
            router.expert_count, router.per_token = routers.expert_choices(model)
        elif has_loss:
            add_base_class(router, routers.Router)
        else:
            continue
        router.logits_index = index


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


def convert_embedding_and_head(
    model: Any, chunks_head: bool, dtype: torch.dtype
) -> HeadPlaceholder:
    embedding = model.get_input_embeddings()
    stock = model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or type(stock) is not nn.Linear:
        raise Unsupported("its embedding is not an nn.Embedding, or its head not an nn.Linear")
    head: HeadPlaceholder = UntiedHead(stock, chunks_head)
    _convert_embedding(embedding, dtype)
    if stock.weight is embedding.weight:
        head = TiedHead(stock, embedding, chunks_head)  # type: ignore[arg-type]
    model.set_submodule(name_of(model, stock), head)
    return head


def refuse_shared_weights(model: Any) -> None:
    """Raises if layers share a weight, which sharding and merging allow only a tied head to do."""
    head = weight_name(name_of(model, model.get_output_embeddings()))
    unique = dict(model.named_parameters())
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in unique and name != head:
            raise Unsupported(f"it shares the weight {name} between layers")
