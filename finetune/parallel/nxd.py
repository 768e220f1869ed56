"""Tensor parallelism on torch-xla: neuronx-distributed's layers, under our adapters."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.parallel.views import Forward, Wrapping
from model.backbone import Network
from model.layers.linear import Linear, Split, projections


def split(network: Network, dtype: torch.dtype) -> list[Wrapping]:
    """The parameters are cut already. The library's layers have none, and borrow ours."""
    layers = import_module("neuronx_distributed.parallel_layers.layers")
    mappings = import_module("neuronx_distributed.parallel_layers.mappings")
    options = {"bias": False, "dtype": dtype, "device": torch.device("meta")}
    wrappings: list[Wrapping] = []
    for linear in projections(network).values():
        assert linear.projection
        sizes = linear.in_features, linear.out_features
        if linear.projection.split is Split.ROW:
            layer = layers.RowParallelLinear(*sizes, input_is_parallel=True, **options)
            across_ranks = mappings.reduce_from_tensor_model_parallel_region
        elif linear.projection.split is Split.COLUMN:
            # With another reduce_dtype, the library sums a converted copy of the input's
            # gradient, and drops it.
            layer = layers.ColumnParallelLinear(
                *sizes, gather_output=False, reduce_dtype=dtype, **options
            )
            across_ranks = mappings.copy_to_tensor_model_parallel_region
        else:
            continue
        wrappings.append((linear, partial(_through_library, linear, layer, across_ranks)))
    return wrappings


def _through_library(
    linear: Linear, layer: Any, across_ranks: Callable[[Tensor], Tensor], _: Forward, x: Tensor
) -> Tensor:
    layer.__dict__["weight"] = linear.weight.to(x.dtype)
    out = layer(x)
    del layer.__dict__["weight"]
    if lora := linear.lora:
        # Crossing ranks between A and B moves few numbers, and leaves both with whole gradients.
        dropped = F.dropout(x, lora.args.dropout, lora.training)
        low = across_ranks(F.linear(dropped, lora.A.to(x.dtype)))
        out = out + F.linear(low * lora.args.scaling, lora.B.to(x.dtype))
    if linear.bias is None:
        return out
    return out + linear.bias.to(out.dtype)
