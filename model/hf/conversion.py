"""Puts our layers in the places of a transformers model's."""

import re
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from model.hf.experts import fused_matrices, show_merged_matrices, takes_our_routing
from model.hf.findings import FOREST, Findings, pattern
from model.hf.layers import BatchedLinear, Form, HeadStandIn, TiedHead, UntiedHead, make_a_table
from model.hf.stock import Unsupported, blocks_of, name_of
from model.layers.linear import Projection
from model.layers.stacked import StackedLinear
from model.names import weight_name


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
        module.static_shapes = static_shapes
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
