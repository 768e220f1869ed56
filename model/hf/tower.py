"""A transformers model's vision tower with its projector, and how their output enters the model."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from model.hf import layers, stock
from model.images import ImageRules
from model.layers.linear import Projection
from model.lora import weight_name

FOR_THE_BLOCKS = "deepstack_features"


def image_model_in(model: nn.Module) -> Any:
    """Returns the innermost module that turns images into features."""
    found = [module for module in model.modules() if hasattr(module, "get_image_features")]
    if not found:
        raise stock.Unsupported("transformers has no way to run its tower apart")
    return found[-1]


def arguments_for(function: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a processor's outputs that the function names as its parameters."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def _rows(features: Any) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def features_of(
    model: nn.Module, inputs: dict[str, Tensor], rules: ImageRules, dtype: torch.dtype
) -> Tensor:
    """Returns one image's features as (tokens, width), with any for the blocks side by side."""
    run = image_model_in(model).get_image_features
    arguments = {
        name: value.to(dtype) if value.is_floating_point() else value
        for name, value in arguments_for(run, inputs).items()
    }
    output = run(**arguments, return_dict=True)
    parts = [output.pooler_output, *(output[FOR_THE_BLOCKS] if rules.feeds_blocks else ())]
    return torch.cat([_rows(part) for part in parts], 1).to(dtype)


def as_tower_output(features: Tensor, rules: ImageRules, dim: int) -> Any:
    """Undoes `features_of` for all of a batch's images, which the model then takes for one."""
    parts = features.split(dim, 1)
    first, *others = [(part,) if rules.form == "sequence" else part[None] for part in parts]
    output = BaseModelOutputWithPooling(pooler_output=first)
    setattr(output, FOR_THE_BLOCKS, others)
    return output


def offsets_of(model: nn.Module, inputs: dict[str, Tensor], placeholder: int) -> np.ndarray:
    """Returns what one image adds to positions, as `position_offsets` takes it.

    `inputs` are the processor's for the image with text after it. A model whose tokens have one
    position each gives no rows.
    """
    ids = inputs["input_ids"][0].numpy()
    places = np.r_[np.flatnonzero(ids == placeholder), len(ids) - 1]
    locate = getattr(image_model_in(model), "get_rope_index", None)
    if locate is None:
        return np.zeros((0, len(places)), np.int64)
    positions, _ = locate(**arguments_for(locate, inputs))
    return positions[:, 0].numpy()[:, places] - places


class HfTower(nn.Module):
    """A model without its language model, on the meta device. It has our linear layers."""

    def __init__(self, settings: stock.Settings, dtype: torch.dtype, runs: bool = True) -> None:
        super().__init__()
        self.dtype = dtype
        self.model, self.names = stock.vision_model(settings, dtype)
        self.derived_buffers = stock.derived_buffers(self.model) if runs else {}
        self.loaded_dtypes = layers.loaded_dtypes(self.model, dtype)
        self.forms = {}
        for name, module in list(self.model.named_modules()):
            if type(module) is nn.Linear:
                shape = module.in_features, module.out_features, module.bias is not None
                with torch.device("meta"):
                    linear = layers.BatchedLinear(*shape, Projection(name, quantizes=False))
                self.model.set_submodule(name, linear)
                self.forms[weight_name(name)] = layers.Form(weight_name(name))

    def allocate(self, place: torch.device) -> dict[str, Tensor]:
        """Puts a frozen tower on the device, and returns its tensors to be filled, by name."""
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(False)
            parameter.data = parameter.data.to(self.loaded_dtypes[name])
        self.to_empty(device=place)
        for name, values in self.derived_buffers.items():
            self.model.get_buffer(name).copy_(values)
        return self.model.state_dict()

    def image_features(self, inputs: dict[str, Tensor], rules: ImageRules) -> Tensor:
        return features_of(self.model, inputs, rules, self.dtype)
