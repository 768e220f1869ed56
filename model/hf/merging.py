"""Lets a transformers model put images' features among its tokens without waiting for the device.

Its own code reads from the device to check that each image token has a feature. Our batches are
checked for that on the host, in model/images.py.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from model.hf.layers import add_base_class
from model.hf.stock import has_same_code

_SWITCH = "TRANSFORMERS_DISABLE_TORCH_CHECK"


class _Uncounted:
    """Withholds the features, whose check reads the count for its message even if it is off."""

    def get_placeholder_mask(self, *args: Any, image_features: Any = None, **kwargs: Any) -> Any:
        return super().get_placeholder_mask(*args, **kwargs)  # type: ignore[misc]


class _Deepstack:
    """Does without a boolean index, whose size the host would wait for."""

    def _deepstack_process(self, hidden: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
        blank = torch.zeros_like(hidden)
        return hidden + blank.masked_scatter(is_image[..., None], features.to(hidden.dtype))


def merge_without_waiting(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "get_placeholder_mask"):
            find_images: Any = module.get_placeholder_mask
            features = inspect.signature(find_images).parameters.get("image_features")
            if features and features.default is None:
                add_base_class(module, _Uncounted)
        if process := getattr(type(module), "_deepstack_process", None):
            from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextModel

            if has_same_code(process, Qwen3VLTextModel._deepstack_process):
                add_base_class(module, _Deepstack)


@contextmanager
def without_checks() -> Iterator[None]:
    """Turns transformers' checks of tensors off, for our models alone."""
    is_ours = _SWITCH not in os.environ
    os.environ.setdefault(_SWITCH, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_SWITCH]
