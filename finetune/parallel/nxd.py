"""Tensor parallelism on torch-xla: neuronx-distributed's column and row layers, under our adapters."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.backends.neuron import XlaRuntime, instance_family, require_packages
from finetune.errors import UserError
from finetune.parallel.layout import Layout
from finetune.parallel.tensor import ROW_SPLIT
from model.layers.linear import Linear, projections
from model.native.projections import PROJECTIONS
from model.native.transformer import Transformer

Groups = list[list[int]]


def _library(name: str) -> Any:
    return import_module(f"neuronx_distributed.parallel_layers.{name}")


def groups(layout: Layout, runtime: XlaRuntime) -> tuple[Groups, Groups]:
    """The tensor and data groups. The library chooses them, since only some follow the chips' links."""
    if layout.tensor == 1:
        return [[rank] for rank in range(layout.world)], [list(range(layout.world))]
    if (
        instance_family() == "trn2"
        and layout.world >= 64
        and layout.tensor * runtime.cores_per_rank == 16
    ):
        raise UserError(
            f"neuronx-distributed has no groups for parallel.tensor: {layout.tensor} on a whole Trn2 machine. "
            f"Use {layout.tensor // 2} or {layout.tensor * 2}."
        )
    require_packages("xla", "neuronx-distributed")
    state = _library("parallel_state")
    if not state.model_parallel_is_initialized():
        state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor, lnc_size=runtime.cores_per_rank
        )
    return (
        state.get_tensor_model_parallel_replica_groups(),
        state.get_data_parallel_replica_groups(),
    )


def _forward(linear: Linear, layer: Any, across_ranks: Any, x: Tensor) -> Tensor:
    layer.__dict__["weight"] = linear.weight.to(x.dtype)
    y = layer(x)
    del layer.__dict__["weight"]
    if lora := linear.lora:
        # Crossing ranks between A and B moves few numbers, and leaves both with whole gradients.
        low = across_ranks(F.linear(F.dropout(x, lora.dropout, lora.training), lora.A.to(x.dtype)))
        y = y + F.linear(low * lora.scaling, lora.B.to(x.dtype))
    return y if linear.bias is None else y + linear.bias.to(y.dtype)


def split(model: Transformer) -> None:
    """The parameters are cut already. The library's layers stay on the meta device, and borrow them."""
    layers, mappings = _library("layers"), _library("mappings")
    options = {"bias": False, "dtype": model.dtype, "device": torch.device("meta")}
    for name, linear in projections(model, PROJECTIONS).items():
        sizes = linear.in_features, linear.out_features
        if name.endswith(ROW_SPLIT):
            layer = layers.RowParallelLinear(*sizes, input_is_parallel=True, **options)
            across_ranks = mappings.reduce_from_tensor_model_parallel_region
        else:
            # With another reduce_dtype, the library sums a converted copy of the input's gradient, and drops it.
            layer = layers.ColumnParallelLinear(
                *sizes, gather_output=False, reduce_dtype=model.dtype, **options
            )
            across_ranks = mappings.copy_to_tensor_model_parallel_region
        linear.forward = partial(_forward, linear, layer, across_ranks)  # type: ignore[method-assign]
